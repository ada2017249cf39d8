"""A pytree of parameters, split into its arrays and all that stays constant."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Number
from typing import Any

import jax
import numpy as np

from .runtime import Array


@dataclass(frozen=True)
class PytreeSkeleton:
    structure: Any
    constants: tuple[Any, ...]
    """One for each leaf, with None where an array goes."""

    def filled(self, arrays: Sequence[Array], constants: bool = True) -> Any:
        """Without `constants` those are None, as in the gradients that Equinox gives."""
        rest = iter(arrays)
        leaves = [next(rest) if x is None else x if constants else None for x in self.constants]
        return jax.tree.unflatten(self.structure, leaves)


def split(tree: Any) -> tuple[PytreeSkeleton, dict[str, Array]]:
    """The arrays are by their paths. Plain numbers count among them where `jax.grad` would take
    the tree as it is, and not where it needs Equinox's filters."""
    leaves, structure = jax.tree.flatten_with_path(tree)
    plain = all(isinstance(x, Number) or _is_array(x) for x in jax.tree.leaves(tree, _is_equinox))
    constants = tuple(None if plain or _is_array(x) else x for _, x in leaves)
    arrays = {
        jax.tree_util.keystr(path, simple=True, separator="/"): leaf
        for (path, leaf), constant in zip(leaves, constants, strict=True)
        if constant is None
    }
    return PytreeSkeleton(structure, constants), arrays


def _is_array(x: Any) -> bool:
    return isinstance(x, np.generic) or hasattr(x, "__array__")


def _is_equinox(x: Any) -> bool:
    return any(kind.__module__.startswith("equinox.") for kind in type(x).__mro__)
