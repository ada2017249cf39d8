"""Compare autograd with finite differences in many places at once, where either may be unsound.

A place is *contradicted* only if the differences to both sides, at two neighbouring sizes, agree
with each other and not with autograd, by more than rounding explains, and no other size sides with
autograd. A kink, a jump or chaos within the difference unsettles it, and so is never blamed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..signals import finite

TOLERANCE = 0.01
FAINTEST = 0.001
"""A relative error from here on is noted, since errors add up over steps."""
_SIZES = tuple(4.0**-k for k in range(1, 7))  # In spreads of the actions.
_FINER_SIZES = (4.0**-8, 4.0**-9)


class Change(NamedTuple):
    """The change in a weighted sum of outputs, when the inputs move."""

    predicted: Tensor
    measured: Tensor
    predicted_size: Tensor
    measured_size: Tensor
    """The root of the sum of its terms' squares, which does not cancel."""

    @classmethod
    def of(cls, predicted: Tensor, measured: Tensor, valid: Tensor | None = None) -> "Change":
        """From the terms of each, in the last dimension."""
        total = measured.sum(-1) if valid is None else measured.sum(-1).where(valid, torch.nan)
        return cls(predicted.sum(-1), total, predicted.norm(dim=-1), measured.norm(dim=-1))


@dataclass(frozen=True)
class Comparison:
    """Each tensor has one number for each place. Slopes are for a move of size 1."""

    agrees: Tensor
    contradicted: Tensor
    predicted: Tensor
    measured: Tensor
    error: Tensor
    """The gap between the two, over the size of their terms. It is 0 unless contradicted."""
    size: Tensor
    """Of the move at which they were measured."""


def compare(
    change: Callable[[float], Change], rounding: Tensor, epsilon: float, *, glance: bool = False
) -> Comparison:
    """`change(h)` moves the inputs by h. The measured change is known to about `rounding`.

    A `glance` takes one size, and so can agree but never contradict.
    """
    sizes: list[float] = []
    levels: list[_Central] = []
    agrees = torch.zeros_like(rounding, dtype=torch.bool)
    for size in _SIZES[2:3] if glance else _SIZES + _FINER_SIZES * (epsilon < 1e-10):
        sizes.append(size)
        levels.append(level := _level(change(size), change(-size), size, rounding))
        agrees |= level.gap.abs() <= TOLERANCE * level.scale
        if len(levels) > 1 and not _in_doubt(levels).any():
            break

    closest = _closest(levels)
    contradicted = torch.zeros_like(agrees)
    found = rounding.new_zeros(4, *rounding.shape)
    for k in range(1, len(levels)):
        coarse, fine = levels[k - 1 : k + 1]
        gap = fine.gap.abs()
        settled = (
            ((coarse.gap - fine.gap).abs() < gap / 4)
            & (fine.asymmetry < gap / 2)
            & (fine.noise < gap / 2)
            # Under chaos the differences saturate, and the gap is then steady but they are not.
            & ((coarse.measured - fine.measured).abs() <= 0.1 * fine.measured_size + fine.noise)
            & (gap > FAINTEST * fine.scale)
            & (closest > gap / 4)
        )
        # Where large moves go astray and small ones are rounded away, no size is left to trust.
        settled &= levels[0].gap.isfinite() | (fine.measured_size > fine.noise)
        for finer in levels[k + 1 : k + 2]:
            settled &= (finer.gap - fine.gap).abs() < gap / 2 + finer.noise
        size_here = torch.full_like(gap, sizes[k])
        here = torch.stack([fine.measured + fine.gap, fine.measured, gap / fine.scale, size_here])
        found = torch.where(settled & ~contradicted, here, found)
        contradicted |= settled
    return Comparison(agrees & ~contradicted, contradicted, *found)


class _Central(NamedTuple):
    """The central difference at one size."""

    gap: Tensor
    asymmetry: Tensor
    measured: Tensor
    measured_size: Tensor
    scale: Tensor
    noise: Tensor


def _level(up: Change, down: Change, size: float, rounding: Tensor) -> _Central:
    above, below = up.predicted - up.measured, down.measured - down.predicted
    measured_size = (up.measured_size + down.measured_size) / 2
    scale = torch.maximum(measured_size, (up.predicted_size + down.predicted_size) / 2)
    measured = (up.measured - down.measured) / 2
    parts = (above + below) / 2, (above - below).abs(), measured, measured_size, scale, rounding
    return _Central(*(part / size for part in parts))


def _closest(levels: Sequence[_Central]) -> Tensor:
    return torch.stack([level.gap.abs().nan_to_num(torch.inf) for level in levels]).amin(0)


def _in_doubt(levels: Sequence[_Central]) -> Tensor:
    """Where a finer difference could still tell something."""
    last = levels[-1]
    confirmed = _closest(levels) <= FAINTEST * last.scale
    return ~confirmed & last.scale.isfinite() & (last.noise < last.scale)


def terms(weights: Tensor, now: Tensor, then: Tensor | float) -> Tensor:
    """Each entry's weighted change. An entry with no weight does not count, even if it is NaN."""
    return (weights * (now - then)).where((weights != 0) & (now != then), 0.0)


def rounding_of(weights: Tensor, values: Tensor, epsilon: float) -> Tensor:
    """In the weighted sum over the last dimension."""
    size: Tensor = finite(terms(weights, values, 0.0)).norm(dim=-1)
    return 2 * epsilon * size
