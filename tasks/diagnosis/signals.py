"""What passes from step to step, as one row of numbers for each trajectory."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.torch_private import pytree_paths
from ..core.trees import Tree, tensors, tree_map


class Handover(NamedTuple):
    """Three trees, or their entries as [..., trajectory, entry] in float64.

    A state that is hidden has no entries.
    """

    state: Tree
    observation: Tree
    memory: Tree


class Entry(NamedTuple):
    """A column of the signals. `number` is its place in the state or in the observation."""

    name: str
    number: int | None = None


def has_entries(x: Tensor, rows: int) -> bool:
    return x.is_floating_point() and x.shape[:1] == (rows,)


def flat(tree: Tree, rows: int, device: torch.device | str = "cpu") -> Tensor:
    """A copy of the tree's entries."""
    kind: Any = {"device": device, "dtype": torch.float64}
    parts = [x.reshape(rows, -1).to(**kind) for x in tensors(tree) if has_entries(x, rows)]
    return torch.cat(parts, 1) if parts else torch.zeros(rows, 0, **kind)


def with_entries(tree: Tree, entries: Tensor) -> Tree:
    """The inverse of `flat`: a copy of the tree, with these entries."""
    rows = len(entries)
    parts = iter(entries.split([x[0].numel() for x in tensors(tree) if has_entries(x, rows)], 1))
    return tree_map(
        lambda x: (next(parts).reshape(x.shape).to(x) if has_entries(x, rows) else x).clone(), tree
    )


def named_entries(name: str, tree: Tree, rows: int) -> list[Entry]:
    """Such as `state[2]` or `state['velocity'][0]`, in the order of `flat`."""
    names = [
        f"{name}{path}" + (f"[{k}]" if x.ndim > 1 else "")
        for path, x in pytree_paths(tree)
        if isinstance(x, Tensor) and has_entries(x, rows)
        for k in range(math.prod(x.shape[1:]))
    ]
    return [Entry(name, number) for number, name in enumerate(names)]


def numbers(count: int) -> Tensor:
    """From 0, on the host whatever the default device."""
    return torch.arange(count, device="cpu")


def finite(x: Tensor) -> Tensor:
    return x.nan_to_num(0, 0, 0)


def differs(
    x: Tensor, y: Tensor, epsilon: float, dim: int, allowed: Tensor | float = 0.0
) -> Tensor:
    """Where the gap exceeds `allowed` plus the rounding of the largest entry along `dim`."""
    allowed = allowed + 16 * epsilon * finite(x).abs().amax(dim, keepdim=True)
    return ~((x == y) | (x.isnan() & y.isnan()) | ((x - y).abs() <= allowed))


def spread(x: Tensor, alive: Tensor) -> Tensor:
    """Of [step, trajectory, entry] over the living trajectories, as [step, 1, entry]."""
    x = x.where(alive[..., None] & x.isfinite(), torch.nan)
    return finite((x - x.nanmedian(1, keepdim=True).values).abs().nanmean(1, keepdim=True))


def largest(x: Tensor) -> Tensor:
    """The largest magnitude in the last dimension, which may be empty."""
    return x.abs().amax(-1) if x.shape[-1] else x.sum(-1)


def first(mask: Tensor) -> Tensor:
    """The first true index along dimension 0, or its length."""
    return (mask.cumsum(0) == 0).sum(0)
