"""What passes from step to step, as one row of numbers for each trajectory."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.torch_private import pytree_paths
from ..core.trees import Tree, tensors


class Handover(NamedTuple):
    """Three trees, or their entries as [..., trajectory, entry] in float64.

    A state that is hidden has no entries.
    """

    state: Tree
    observation: Tree
    memory: Tree


def has_entries(x: Tensor, rows: int) -> bool:
    return x.is_floating_point() and x.shape[:1] == (rows,)


def flat(tree: Tree, like: Tensor) -> Tensor:
    """A copy of the tree's entries. `like` is one number for each trajectory."""
    rows = len(like)
    parts = [x.reshape(rows, -1) for x in tensors(tree) if has_entries(x, rows)]
    if len(parts) == 1:
        return parts[0].to(like.device, torch.float64, copy=True)
    empty = like.new_zeros(rows, 0, dtype=torch.float64)
    return torch.cat([empty, *(x.to(empty) for x in parts)], 1)


def entry_names(name: str, tree: Tree, rows: int) -> list[str]:
    """Such as `state[2]` or `state['velocity'][0]`, in the order of `flat`."""
    return [
        f"{name}{path}" + (f"[{k}]" if x.ndim > 1 else "")
        for path, x in pytree_paths(tree)
        if isinstance(x, Tensor) and has_entries(x, rows)
        for k in range(math.prod(x.shape[1:]))
    ]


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


def by_row(numbers: Tensor, like: Tensor) -> Tensor:
    """One number for each trajectory, ready to multiply `like`."""
    return numbers.reshape(-1, *[1] * (like.ndim - 1)).to(like)
