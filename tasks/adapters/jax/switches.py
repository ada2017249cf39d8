"""Run a traced step, and also give the level of every operation at which it can jump."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from .interpreter import Interpreter, bound, line_of, place_of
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


class SwitchSite(NamedTuple):
    source: str
    operation: str
    periodic: bool


class SwitchReader(Interpreter):
    """`sites` belong to the levels of its last call."""

    def __init__(self, traced: ClosedJaxpr) -> None:
        self.traced, self._moving = traced, moving(traced)
        self.can_switch = any(map(self._operation, equations(traced.jaxpr)))
        self.sites: list[SwitchSite] = []

    def __call__(self, *arguments: Array) -> tuple[Sequence[Array], list[Array]]:
        """The results and the levels."""
        self.sites, self._levels = [], list[Array]()
        return self.run(self.traced, arguments), self._levels

    def equation(self, equation: JaxprEqn, given: list[Array], caller: str) -> Sequence[Array]:
        kind, params = equation.primitive.name, equation.params
        if operation := self._operation(equation):
            line = line_of(caller or place_of(equation))
            self.sites.append(SwitchSite(line, operation, operation in _AT_INTEGERS))
            self._levels.append((_AT_ZERO | _AT_INTEGERS)[operation](*given))
        elif kind == "stop_gradient":  # A comparison of such a value jumps all the same.
            return given
        elif kind == "cond":
            for k, branch in enumerate(params["branches"]):
                known = len(self._levels)
                self.run(branch, given[1:], caller)
                inside = self._levels[known:]
                self._levels[known:] = [jnp.where(given[0] == k, x, jnp.nan) for x in inside]
        elif kind == "scan":
            found = self.scan(params, given, caller)
            self._levels += found[len(equation.outvars) :]
            return found[: len(equation.outvars)]
        elif kind != "custom_linear_solve":
            return super().equation(equation, given, caller)
        return bound(equation, given, params)

    def turn(self, body: Any, arguments: list[Array], caller: str) -> list[Array]:
        known = len(self._levels)
        del self.sites[known:]  # JAX may trace this twice.
        results, inside = self.run(body, arguments, caller), self._levels[known:]
        del self._levels[known:]
        return results + inside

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
