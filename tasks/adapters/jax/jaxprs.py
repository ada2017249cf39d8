"""What can be read from a traced JAX function."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import torch
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr

from .runtime import torch_dtype

FEW_EQUATIONS = 1500


def inputs_read(traced: ClosedJaxpr, outputs: Sequence[bool]) -> list[bool]:
    """Which inputs the flagged outputs depend on."""
    return list(dce_jaxpr(traced.jaxpr, list(outputs))[1])


def pruned(traced: ClosedJaxpr, outputs: Sequence[bool], inputs: Sequence[bool]) -> ClosedJaxpr:
    """With only the flagged outputs and inputs, which must include all that those read."""
    return ClosedJaxpr(dce_jaxpr(traced.jaxpr, list(outputs), list(inputs))[0], traced.consts)


def moving(traced: ClosedJaxpr) -> set[Any]:
    """The floating-point variables, at any depth, that move with the inputs."""
    return _moving(traced.jaxpr, traced.jaxpr.invars)


def coarsest_dtype(traced: ClosedJaxpr) -> torch.dtype:
    """The coarsest floating-point type of a value that moves with the inputs."""
    types = {torch_dtype(x.aval.dtype) for x in moving(traced)}
    return max(types, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float64)


def is_small(traced: ClosedJaxpr) -> bool:
    """Whether it compiles in seconds, as a hand-written step does and a physics engine does not."""
    return sum(1 for _ in equations(traced.jaxpr)) <= FEW_EQUATIONS


def has_while_loop(traced: ClosedJaxpr) -> bool:
    return any(x.primitive.name == "while" for x in equations(traced.jaxpr))


def has_custom_vjp(traced: ClosedJaxpr) -> bool:
    return any(x.primitive.name.startswith("custom_vjp") for x in equations(traced.jaxpr))


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def _moving(jaxpr: Jaxpr, sources: Iterable[Any]) -> set[Any]:
    found = set(filter(_is_float, sources))
    for equation in jaxpr.eqns:
        moves = [not isinstance(x, Literal) and x in found for x in equation.invars]
        if not any(moves):
            continue
        results = list(equation.outvars)
        for inner in jaxprs_in_params(equation.params):
            # Calls, loops and branches all pass their last operands on.
            pairs = zip(reversed(inner.invars), reversed(moves), strict=False)
            inside = _moving(inner, [x for x, flag in pairs if flag])
            found |= inside
            if len(inner.outvars) == len(equation.outvars):
                # Only a coarser type matters, and one that is made inside has been seen there.
                results = [x for x in results if _is_float(x) and _type_in(x, inside)]
        found.update(filter(_is_float, results))
    return found


def _type_in(variable: Any, others: Iterable[Any]) -> bool:
    return any(x.aval.dtype == variable.aval.dtype for x in others)


def _is_float(variable: Any) -> bool:
    return hasattr(variable.aval, "dtype") and jnp.issubdtype(variable.aval.dtype, jnp.floating)
