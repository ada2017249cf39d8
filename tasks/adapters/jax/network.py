"""A policy's `apply` as a function of flat arrays, shared by all policies that compute the same."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from cachetools import LRUCache
from torch import Tensor

from ...compiler.identity import identity
from ...core.trees import Tree
from .bridge import JaxFunction
from .environment import LIBRARIES
from .pytrees import PytreeSkeleton
from .runtime import Array, is_float

NETWORKS = LRUCache[Hashable, "Network"](16)


def network_of(apply: Callable[..., Any], skeleton: PytreeSkeleton) -> "Network":
    code = identity([apply, skeleton.constants], ("__call__", "apply", "setup"), LIBRARIES)
    return NETWORKS.setdefault((code, skeleton.structure), Network(apply, skeleton))


class Network:
    """`skeleton` is that of the parameters. `inputs` are (observation,) or (observation, memory).

    The results are the mean, perhaps a std, and then the arrays of the next memory.
    """

    def __init__(self, apply: Callable[..., Any], skeleton: PytreeSkeleton) -> None:
        self.apply, self.skeleton = apply, skeleton
        self._bridges: dict[Any, JaxFunction] = {}
        self.traces: dict[Hashable, Any] = {}
        """By the shapes of its arguments."""

    def __deepcopy__(self, memo: Any) -> "Network":
        return self  # Copies of a policy share what it has compiled.

    def __reduce__(self) -> tuple[Any, ...]:
        return network_of, (self.apply, self.skeleton)

    def on_arrays(self, params: Sequence[Array], inputs: Tree) -> list[Array]:
        output, memory = self.apply(self.skeleton.filled(params), *inputs), ()
        if len(inputs) == 2:
            if not isinstance(output, tuple) or len(output) != 2:
                raise TypeError("with initial_state, apply must return (output, next state)")
            output, memory = output
        parts = output if isinstance(output, tuple | list) else (output,)
        if len(parts) not in (1, 2) or not all(isinstance(x, jax.Array | float) for x in parts):
            found = ", ".join(type(part).__name__ for part in parts)
            raise TypeError(f"apply must return a mean or (mean, std), found {found}")
        # In the parameters' type, which torch expects, and not in a wider one of a constant.
        dtype = next(filter(is_float, [*params, *jax.tree.leaves(inputs), *parts])).dtype
        pairs = zip(jax.tree.leaves(memory), jax.tree.leaves(inputs[1:]), strict=True)
        return [*(jnp.asarray(x, dtype) for x in parts), *(x.astype(y.dtype) for x, y in pairs)]

    def on_tensors(self, params: Sequence[Tensor], inputs: Tree) -> tuple[Tensor, ...]:
        leaves, nest = jax.tree.flatten(inputs)
        if nest not in self._bridges:
            count = len(params)
            self._bridges[nest] = JaxFunction(
                lambda *arrays: self.on_arrays(
                    arrays[:count], jax.tree.unflatten(nest, arrays[count:])
                ),
                "a network",
            )
        return self._bridges[nest](*params, *leaves)
