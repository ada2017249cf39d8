"""States and observations are tensors, or nests of them with trajectories first."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from .torch_private import pytree_leaves, pytree_map

Tree = Any


def tree_map(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """Apply `function` to every tensor, and leave other leaves alone."""
    if isinstance(tree, Tensor):
        return function(tree, *others)
    # Tuples come up at every step, where torch's general walk would cost as much as a layer.
    if isinstance(tree, tuple) and (type(tree) is tuple or hasattr(tree, "_make")):
        parts = [tree_map(function, *row) for row in zip(tree, *others, strict=True)]
        return getattr(tree, "_make", tuple)(parts)
    return pytree_map(
        lambda x, *ys: function(x, *ys) if isinstance(x, Tensor) else x, tree, *others
    )


def tensors(tree: Tree) -> list[Tensor]:
    if isinstance(tree, Tensor):
        return [tree]
    if isinstance(tree, tuple):
        return [x for part in tree for x in tensors(part)]
    return [leaf for leaf in pytree_leaves(tree) if isinstance(leaf, Tensor)]


def refilled(tree: Tree, values: Iterable[Tensor]) -> Tree:
    """The inverse of `tensors`: the same nest around other tensors."""
    rest = iter(values)
    return tree_map(lambda _: next(rest), tree)


def floats(tree: Tree) -> list[Tensor]:
    """The tensors that can have a cotangent for each trajectory."""
    return [x for x in tensors(tree) if x.is_floating_point() and x.ndim]


def with_floats(tree: Tree, values: Iterable[Tensor]) -> Tree:
    """The same tree, with `values` in place of its `floats`."""
    rest = iter(values)
    return tree_map(lambda x: next(rest) if x.is_floating_point() and x.ndim else x, tree)


def choose(mask: Tensor, chosen: Tensor, other: Tensor | float) -> Tensor:
    """`torch.where` with the mask on the leading dimensions."""
    return torch.where(mask.reshape(mask.shape + (1,) * (chosen.ndim - mask.ndim)), chosen, other)


def detach_where(alive: Tensor, x: Tensor) -> Tensor:
    """The same values, with no gradient for ended trajectories, not even a NaN."""
    return choose(alive, x, x.detach()) if x.is_floating_point() and x.ndim else x
