"""Run a traced step, and also give the operands of every operation at which it can jump."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from .interpreter import Interpreter, bound, line_of, place_of
from .jaxprs import equations, moving
from .runtime import Array

_SWITCHES = ("lt", "le", "gt", "ge", "sign", "atan2", "floor", "ceil", "round")
_SHORT_VECTORS = [(size,) for size in range(2, 17)]


class SwitchReader(Interpreter):
    """`sites` have the line and torch's name for each switch of its last call."""

    def __init__(self, traced: ClosedJaxpr) -> None:
        self.traced, self._moving = traced, moving(traced)
        self.can_switch = any(map(self._operation, equations(traced.jaxpr)))
        self.sites: list[tuple[str, str]] = []

    def __call__(self, *arguments: Array) -> tuple[Sequence[Array], list[Array]]:
        """The results, and each switch's operands along a last axis."""
        self.sites, self._operands = [], list[Array]()
        return self.run(self.traced, arguments), self._operands

    def equation(self, equation: JaxprEqn, given: list[Array], caller: str) -> Sequence[Array]:
        kind, params = equation.primitive.name, equation.params
        if operation := self._operation(equation):
            self.sites.append((line_of(caller or place_of(equation)), operation))
            self._operands.append(jnp.stack(jnp.broadcast_arrays(*given), -1))
        elif kind == "stop_gradient":  # A comparison of such a value jumps all the same.
            return given
        elif kind == "cond":
            for k, branch in enumerate(params["branches"]):
                known = len(self._operands)
                self.run(branch, given[1:], caller)
                inside = self._operands[known:]
                self._operands[known:] = [jnp.where(given[0] == k, x, jnp.nan) for x in inside]
        elif kind == "scan":
            found = self.scan(params, given, caller)
            self._operands += found[len(equation.outvars) :]
            return found[: len(equation.outvars)]
        elif kind != "custom_linear_solve":
            return super().equation(equation, given, caller)
        return bound(equation, given, params)

    def turn(self, body: Any, arguments: list[Array], caller: str) -> list[Array]:
        known = len(self._operands)
        del self.sites[known:]  # JAX may trace this twice.
        results, inside = self.run(body, arguments, caller), self._operands[known:]
        del self._operands[known:]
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
        if name in ("argmax", "argmin"):
            vector: Any = equation.invars[0].aval
            return name if vector.shape in _SHORT_VECTORS else ""
        return "fmod" if name == "rem" else name if name in _SWITCHES else ""
