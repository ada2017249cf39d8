"""Run a traced function one primitive at a time, at any depth, knowing the user's line."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Literal
from jax.extend.source_info_util import summarize

from .runtime import Array

_CALLS = ("jit", "closed_call", "remat2", "custom_jvp_call", "custom_vjp_call")
_JAX, _OURS = str(Path(jax.__file__).parent), str(Path(__file__).parents[2])


class Interpreter:
    """Hand-written derivatives are lost, so trace a derivative first and run that.

    A `place` is "path:line:column". Inside one of JAX's own functions it is that of the caller,
    since JAX traces those once for all their callers.
    """

    def run(self, closed: Any, arguments: Sequence[Array], caller: str = "") -> list[Array]:
        jaxpr, constants = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
        given = zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True)
        values = {x: self.typed(value, x.aval) for x, value in given}

        def read(x: Any) -> Array:
            return self.typed(x.val, x.aval) if isinstance(x, Literal) else values[x]

        for equation in jaxpr.eqns:
            results = self.equation(equation, list(map(read, equation.invars)), caller)
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def typed(self, x: Array, like: Any) -> Array:
        return x

    def equation(self, equation: JaxprEqn, given: list[Array], caller: str) -> Sequence[Array]:
        kind, params = equation.primitive.name, equation.params
        if kind in _CALLS:
            inner = params.get("jaxpr") or params["call_jaxpr"]
            return self.run(inner, given, caller or (place_of(equation) if in_jax(inner) else ""))
        if kind == "scan":
            return self.scan(params, given, caller)
        if kind == "cond":
            branches = [partial(self.run, x, caller=caller) for x in params["branches"]]
            return list(jax.lax.switch(given[0], branches, given[1:]))
        if kind == "while":
            tested, fixed = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
            return jax.lax.while_loop(
                lambda xs: self.run(params["cond_jaxpr"], given[:tested] + xs, caller)[0],
                lambda xs: self.run(params["body_jaxpr"], given[tested:fixed] + xs, caller),
                given[fixed:],
            )
        if kind == "custom_linear_solve":
            counts = params["const_lengths"]
            own = given[counts.matvec + counts.vecmat :][: counts.solve]
            return self.run(params["jaxprs"].solve, own + given[sum(counts) :], caller)
        return self.primitive(equation, given, caller)

    def scan(self, params: Any, given: list[Array], caller: str) -> list[Array]:
        fixed, carried = params["num_consts"], params["num_carry"]

        def step(carry: list[Array], row: list[Array]) -> tuple[Any, Any]:
            results = self.turn(params["jaxpr"], [*given[:fixed], *carry, *row], caller)
            return results[:carried], results[carried:]

        first, rows = given[fixed : fixed + carried], given[fixed + carried :]
        last, stacked = jax.lax.scan(step, first, rows, params["length"], params["reverse"])
        return [*last, *stacked]

    def turn(self, body: Any, arguments: list[Array], caller: str) -> list[Array]:
        """Of a scan, which stacks whatever else this returns too."""
        return self.run(body, arguments, caller)

    def primitive(self, equation: JaxprEqn, given: list[Array], caller: str) -> Sequence[Array]:
        return bound(equation, given, equation.params)


def bound(equation: JaxprEqn, given: Sequence[Array], params: Any) -> Sequence[Array]:
    results: Any = equation.primitive.bind(*given, **equation.primitive.get_bind_params(params))
    return list(results) if equation.primitive.multiple_results else [results]


def in_jax(closed: Any) -> bool:
    return _JAX in (getattr(closed, "jaxpr", closed).debug_info.func_src_info or "")


def place_of(equation: JaxprEqn) -> str:
    place = summarize(equation.source_info).rpartition(" (")[0]
    return "" if place.startswith(_OURS) else place


def line_of(place: str) -> str:
    found = re.fullmatch(r"(.+?):(\d+)(:\d+)?", place)
    return f"{Path(found[1]).name}:{found[2]}" if found else ""
