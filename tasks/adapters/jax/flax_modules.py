"""Flax modules as a function and a pytree."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from flax import linen, nnx


def parts_of(module: Any, variables: Any) -> tuple[Callable[..., Any], Any, list[str]]:
    """The arguments of `JaxPolicy`: apply, params and frozen."""
    if isinstance(module, nnx.Module):
        parts: Any = nnx.split(module, nnx.Param, nnx.RngState, ...)
        graph, params, generators, rest = parts
        variables = {"params": params} | ({"state": rest} if jax.tree.leaves(rest) else {})
        apply: Callable[..., Any] = partial(_apply_nnx, graph, generators)
    elif not isinstance(module, linen.Module):
        raise TypeError(f"from_flax needs a Flax module, found {type(module).__name__}")
    elif variables is None:
        raise TypeError("a Linen module needs its variables, as module.init(key, obs) gives them")
    else:
        variables = variables if "params" in variables else {"params": variables}
        apply = module.apply
    frozen = [name for name in variables if name != "params" and jax.tree.leaves(variables[name])]
    return apply, variables, frozen


def _apply_nnx(graph: Any, generators: Any, variables: Any, *inputs: Any) -> Any:
    return nnx.merge(graph, generators, *variables.values(), copy=True)(*inputs)


def initialised(module: Any, observation: Any, seed: int) -> Any:
    """A Linen module's first variables, for a batch of torch's observations. NNX has its own."""
    if isinstance(module, nnx.Module):
        return None
    batch = jax.tree.map(lambda x: x.detach().cpu().numpy(), observation)
    return module.init(jax.random.PRNGKey(seed % 2**31), batch)
