"""Compare each trajectory's derivative with central differences, which need a check of their own.

A derivative *agrees* if some step size confirms it. It is *contradicted* only if the two smallest
steps that rounding allows agree with each other and not with it, and no other step comes much
nearer to it. A kink or chaos within one step gives neither, so it is never reported as a wrong
derivative.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

TOLERANCE = 0.01
STEPS = (1e-2, 1e-3, 1e-1, 1e-4, 1e-5, 1e-6)  # In stds, the most useful first.
WIDEST = 1.0  # Too wide to confirm a derivative, but it can cast doubt on a narrow difference.
GROSS = 0.2
OUTLIERS = 0.1  # A trajectory that starts on a kink is contradicted by bad luck.


@dataclass(frozen=True)
class Comparison:
    total: int
    agreeing: int
    contradicted: int
    error: float
    """The median relative error of the contradicted, or of the agreeing if the comparison holds."""
    gross: bool = False
    """Whether most are far off, which neither a kink nor rounding explains."""

    @property
    def wrong(self) -> bool:
        return self.contradicted > OUTLIERS * self.total and self.contradicted >= min(2, self.total)

    @property
    def right(self) -> bool:
        return not self.wrong and self.agreeing >= 0.75 * self.total > 0


def compare(
    derivative: Tensor, function: Callable[[float], Tensor], rounding: Tensor
) -> Comparison:
    """`function(s)` is each trajectory's value at shift s, known to about `rounding`."""
    usable = derivative.isfinite() & rounding.isfinite()
    derivative, rounding, total = derivative[usable], rounding[usable], int(usable.sum())
    if not total:
        return Comparison(0, 0, 0, float("nan"))

    def difference(step: float) -> Tensor:
        return (function(step) - function(-step))[usable] / (2 * step)

    best = torch.full_like(derivative, torch.inf)
    estimates: dict[float, Tensor] = {}
    size = derivative.abs()
    for step in STEPS:
        if estimates and step < min(estimates) and (rounding / step > TOLERANCE * size).all():
            continue
        estimates[step] = difference(step)
        size = _size(derivative, estimates[step])
        best = torch.fmin(best, _relative(estimates[step] - derivative, size))
        if (best > TOLERANCE).sum() <= OUTLIERS * total:  # No other step could make it fail.
            break

    agreeing = best <= TOLERANCE
    contradicted = torch.zeros_like(agreeing)
    error, miss = torch.zeros_like(best), torch.zeros_like(best)
    steps = sorted(estimates, reverse=True)
    for large, small in pairwise(steps):
        size = _size(derivative, estimates[small])
        gap = (estimates[small] - derivative).abs()
        # Each finer pair that rounding allows overrules the one before.
        trusted = rounding / small < gap / 4
        settled = (estimates[small] - estimates[large]).abs() < gap / 4
        contradicted = torch.where(trusted, settled & ~agreeing, contradicted)
        error = torch.where(trusted, _relative(gap, size), error)
        miss = torch.where(trusted, gap, miss)

    if contradicted.sum() > OUTLIERS * total:
        # A term that cancels, as 1 + cos(x) near pi, rounds far more coarsely than its value shows.
        # Narrow differences then agree with each other only because they all lose that term.
        for estimate in (*estimates.values(), difference(WIDEST)):
            contradicted &= ~((estimate - derivative).abs() < miss / 4)

    errors = error[contradicted] if contradicted.sum() > OUTLIERS * total else best[agreeing]
    # A loss that does not move at all has a deliberate surrogate gradient, or has lost its digits.
    far = contradicted & (error > GROSS) & (estimates[STEPS[0]] != 0)
    counts = int(agreeing.sum()), int(contradicted.sum())
    return Comparison(total, *counts, errors.median().item(), bool(far.sum() >= total / 2))


def _size(derivative: Tensor, estimate: Tensor) -> Tensor:
    """A trajectory whose derivative happens to be near 0 is judged on the batch's scale."""
    size = torch.fmax(derivative.abs(), estimate.abs())
    return torch.fmax(size, size.nanmedian())


def _relative(gap: Tensor, size: Tensor) -> Tensor:
    return torch.where(gap == 0, 0.0, gap.abs() / size)
