"""Central differences of each trajectory's loss, with the same noise on both sides."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from ..core.actor import Actor
from ..stats.covariance import Array
from ..stats.line import Losses, ratio, stencil
from ..stats.mean import Mean
from .samples import Samples

# In natural steps. The third width is narrow if the loss is smooth, and else wide, for less noise.
WIDTHS, NARROW, WIDE = (0.9, 0.3), 0.1, 2.7


def representable(actor: Actor, offset: Tensor) -> Tensor:
    """The nearest offset that the parameters' precision can hold."""
    here = actor.flatten(list(actor.weights.values()))
    return (here + offset.to(here)) - here


@dataclass(frozen=True)
class Stencils:
    """The distances at which the loss was measured on both sides, the widest first."""

    widths: tuple[float, ...] = ()
    exact: tuple[float, ...] = ()
    """The same, as the parameters' precision rounds them."""
    largest_weight: float = 0.0
    dtype: torch.dtype = torch.float64

    @classmethod
    def of(cls, actor: Actor, direction: Tensor, widths: Sequence[float] = ()) -> "Stencils":
        widths = sorted(widths, reverse=True)
        lengths = [representable(actor, x * direction).to(direction) @ direction for x in widths]
        largest = actor.flatten(list(actor.weights.values())).abs().max().to(direction)
        *exact, weight = torch.stack([*lengths, largest]).tolist()
        return cls(tuple(widths), tuple(exact), weight, actor.dtype)

    def shared_rounding(self, samples: Samples, slope: Array, width: float) -> float:
        """How far a difference may be off if the policy rounds its parameters to a coarser type.

        All trajectories share that error, so their standard error does not show it.
        """
        if samples.precision.policy == self.dtype:
            return 0.0
        change = torch.finfo(samples.precision.policy).eps * self.largest_weight
        return 2 * change * abs(Mean.of(slope).value) / width**2


@dataclass(frozen=True)
class Level:
    """One estimate of each trajectory's derivatives along the direction."""

    curvature: Array
    slope: Array
    rounding: Array
    """The size of the curvature's rounding error."""
    shared_rounding: float
    truncation: float
    """The likely error of the mean curvature that comes from the differences' width."""

    @property
    def mean(self) -> Mean:
        mean = Mean.of(self.curvature)
        return Mean(mean.value, math.hypot(mean.se, self.truncation))

    @property
    def rounding_se(self) -> float:
        return Mean.of(self.rounding).value / math.sqrt(len(self.rounding) or 1)


@np.errstate(all="ignore")
def is_smooth(losses: Losses, long: float, short: float) -> bool:
    """Whether most of each trajectory's second difference is the same at both widths."""
    far, near = (_derivative(losses, 2, [-x, 0.0, x]) for x in (long, short))
    gap, typical = Mean.of(near - far), Mean.of(far)
    return gap.se <= typical.se / 2 + abs(typical.value) / (10 * math.sqrt(len(far)))


@np.errstate(all="ignore")
def levels(samples: Samples, stencils: Stencils) -> list[Level]:
    """One for each neighbouring pair of widths, the widest first, or one for a lone width."""
    exact = dict(zip(stencils.widths, stencils.exact, strict=True))
    if not exact or not all(a > b for a, b in pairwise([*stencils.exact, 0])):
        return []
    losses = {math.copysign(exact.get(abs(x), x), x): y for x, y in samples.losses.items()}

    def level(width: float, further: list[float], share: float, doubt: float = 0.0) -> Level:
        # More points cancel the error that goes with the width's square, as Richardson's rule does.
        nearest = [-width, 0.0, width]
        plain, curvature = (_derivative(losses, 2, x) for x in (nearest, nearest + further))
        slope = -_derivative(losses, 1, nearest + further)
        rounding = 4 * torch.finfo(samples.precision.loss).eps * samples["magnitude"] / width**2
        truncation = math.hypot(share * Mean.of(curvature - plain).value, doubt)
        shared = stencils.shared_rounding(samples, slope, width)
        return Level(curvature, slope, rounding, shared, truncation)

    if len(exact) > 1:
        return [
            level(short, [-long, long], (long / (WIDE * samples.scale)) ** 2)
            for long, short in pairwise(stencils.exact)
        ]
    # The steps of the search stand in for a second width, if they are near enough.
    (width,) = stencils.exact
    near = [x for x in sorted(losses) if ratio(1, 3) < ratio(x, width) < 8 and x != width]
    # The noise moves the actions about as far as the width does. So a second difference that
    # hardly varies with the noise hardly varies with the width.
    plain = Mean.of(_derivative(losses, 2, [-width, 0.0, width]))
    spread = min(plain.se * math.sqrt(samples.count), abs(plain.value))
    return [level(width, near[:2], 0.5, WIDTHS[0] ** 2 / 12 * spread)]


def _derivative(losses: Losses, order: int, through: Sequence[float]) -> Array:
    changes = np.array([losses[x] - losses[0.0] for x in through])
    return (stencil(order, through)[:, None] * changes).sum(0)  # type: ignore[no-any-return]
