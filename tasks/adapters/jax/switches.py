"""Run a traced step, and also give the level of every operation at which it can jump."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal
from jax.extend.source_info_util import summarize

from .jaxprs import equations, moving
from .runtime import Array

# From an operation's arguments to a level. These switch where it is 0,
_AT_ZERO: dict[str, Callable[..., Array]] = {
    **dict.fromkeys(("lt", "le", "gt", "ge"), lambda a, b: a - b),
    "sign": lambda x: x,
    "atan2": lambda y, x: y / jnp.where(x < 0, -x, jnp.nan),
    **dict.fromkeys(("argmax", "argmin"), lambda x: x[..., None] - x[..., None, :]),
}
# and these at every whole number.
_AT_INTEGERS: dict[str, Callable[..., Array]] = {
    **{name: lambda x: x for name in ("floor", "ceil", "trunc")},
    **{name: lambda a, b: a / b for name in ("remainder", "fmod", "floor_divide")},
    "round": lambda x: x + 0.5,
}
_CALLS = ("jit", "closed_call", "remat2", "custom_jvp_call", "custom_vjp_call")
_JAX = str(Path(jax.__file__).parent)


class SwitchSite(NamedTuple):
    source: str
    operation: str
    periodic: bool


class SwitchReader:
    """`sites` belong to the levels of its last call."""

    def __init__(self, traced: ClosedJaxpr) -> None:
        self.traced, self._moving = traced, moving(traced)
        self.can_switch = any(map(self._operation, equations(traced.jaxpr)))
        self.sites: list[SwitchSite] = []

    def __call__(self, *arguments: Array) -> tuple[Sequence[Array], list[Array]]:
        """The results and the levels."""
        self.sites = []
        return self._run(self.traced, arguments, "")

    def _run(self, closed: Any, arguments: Sequence[Array], caller: str) -> tuple[Any, list[Array]]:
        """Inside one of JAX's own functions, `caller` is the user's line that called it."""
        jaxpr, constants = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))
        levels: list[Array] = []

        def read(x: Any) -> Array:
            return x.val if isinstance(x, Literal) else values[x]

        for equation in jaxpr.eqns:
            results, more = self._one(equation, list(map(read, equation.invars)), caller)
            values.update(zip(equation.outvars, results, strict=True))
            levels += more
        return list(map(read, jaxpr.outvars)), levels

    def _one(self, equation: JaxprEqn, given: list[Array], caller: str) -> tuple[Any, list[Array]]:
        kind, params, levels = equation.primitive.name, equation.params, []
        if operation := self._operation(equation):
            periodic = operation in _AT_INTEGERS
            self.sites.append(SwitchSite(caller or _line(equation), operation, periodic))
            levels.append((_AT_ZERO | _AT_INTEGERS)[operation](*given))
        elif kind == "stop_gradient":  # A comparison of such a value jumps all the same.
            return given, []
        elif kind in _CALLS:
            inner = params.get("jaxpr") or params["call_jaxpr"]
            in_jax = _JAX in getattr(inner, "jaxpr", inner).debug_info.func_src_info
            return self._run(inner, given, caller or (_line(equation) if in_jax else ""))
        elif kind == "scan":
            return self._scan(params, given, caller)
        elif kind == "cond":
            for k, branch in enumerate(params["branches"]):
                inside = self._run(branch, given[1:], caller)[1]
                levels += [jnp.where(given[0] == k, x, jnp.nan) for x in inside]
        results = equation.primitive.bind(*given, **equation.primitive.get_bind_params(params))
        return results if equation.primitive.multiple_results else [results], levels

    def _scan(self, params: Any, given: list[Array], caller: str) -> tuple[Any, list[Array]]:
        fixed, carried, known = params["num_consts"], params["num_carry"], len(self.sites)

        def step(carry: list[Array], row: list[Array]) -> tuple[Any, Any]:
            del self.sites[known:]  # JAX may trace this twice.
            results, levels = self._run(params["jaxpr"], [*given[:fixed], *carry, *row], caller)
            return results[:carried], (results[carried:], levels)

        first, rows = given[fixed : fixed + carried], given[fixed + carried :]
        last, (stacked, levels) = jax.lax.scan(
            step, first, rows, params["length"], params["reverse"]
        )
        return [*last, *stacked], levels

    def _operation(self, equation: JaxprEqn) -> str:
        """Its name, if it can jump in a value that moves with the state or the action."""
        if not any(not isinstance(x, Literal) and x in self._moving for x in equation.invars):
            return ""
        name = equation.primitive.name
        if name == "convert_element_type":
            return "trunc" if jnp.issubdtype(equation.params["new_dtype"], jnp.integer) else ""
        if name == "jit":  # JAX builds these from several switches.
            name = equation.params["name"]
            return name if name in ("remainder", "floor_divide") else ""
        if name.startswith("argm"):
            vector: Any = equation.invars[0].aval
            if vector.shape not in _SHORT_VECTORS:
                return ""
        name = "fmod" if name == "rem" else name
        return name if name in _AT_ZERO or name in _AT_INTEGERS else ""


_SHORT_VECTORS = [(size,) for size in range(2, 17)]


def _line(equation: JaxprEqn) -> str:
    found = re.match(r"(.+?):(\d+)(:\d+)? \(", summarize(equation.source_info))
    return f"{Path(found[1]).name}:{found[2]}" if found else ""
