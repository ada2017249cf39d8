"""The arrays that a pass binds to its kernels.

A history is [step, entry, trajectory], with trajectories padded to whole tiles. An array that is
carried from step to step and not kept has no step dimension, and each step overwrites it.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...compiler.kernel import Group
from ...compiler.native.kernel import Target
from ...compiler.native.probe import by_entry
from ...compiler.program import TensorType

Ports = dict[str, Tensor]


def named(prefix: str, inputs: Group, outputs: Group = ()) -> Ports:
    """By the names that `Function` gives its ports."""
    groups = (f"{prefix}x", inputs), (f"{prefix}y", outputs)
    return {f"{name}{k}": x for name, group in groups for k, x in enumerate(group) if x is not None}


def history(like: TensorType, steps: int, target: Target) -> Tensor:
    rows, size = like.shape[0], like.shape[1:].numel()
    return torch.empty(steps, size, target.padded(rows), dtype=like.dtype, device=target.device)


def history_from(first: Tensor, rows: int, steps: int, target: Target) -> Tensor:
    """With room for the value after the last step."""
    entries, width = by_entry(first.detach(), rows), target.padded(rows)
    found = first.new_empty(steps + 1, len(entries), width)
    found[0, :, :rows] = entries
    if width > rows:
        found[0, :, rows:] = entries[:, -1:]
    return found


def by_trajectory(x: Tensor, like: TensorType, rows: int, steps: int) -> Tensor:
    """A view [trajectory, step, ...] of a history."""
    shape = like.shape[like.shape[:1] == (rows,) :]
    return x[:steps, :, :rows].permute(2, 0, 1).view(rows, steps, *shape)


def carried(histories: Sequence[Tensor]) -> list[Tensor]:
    return [x.new_zeros(x.shape[1:]) for x in histories]


def flags(histories: Sequence[Tensor]) -> list[Tensor]:
    """For each, whether it has a cotangent."""
    return [x.new_zeros(1, x.shape[2], dtype=torch.bool) for x in histories]
