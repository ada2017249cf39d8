"""The summary that the rollout stage makes of one block, or of several."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray

from ..spec.capabilities import Capabilities
from ..spec.results import Result
from ..spec.usage import Usage
from .covariance import Array
from .jumps import Jump
from .losses import Losses
from .moments import FiniteMask, Moments

UNLIKE_LADDERS = "workers chose different norms, because the simulator does not replay exactly"


@dataclass(frozen=True)
class GradientStats:
    estimators: tuple[str, ...]
    """Those with a cotangent of their own. With `clip`, the moments hold them twice: as they are,
    and then clipped."""
    moments: Mapping[FiniteMask, Moments]
    loss: Losses
    """The finite ones."""
    alphas: Mapping[str, tuple[float, ...]]
    """Each block's mean weight on pathwise, for the estimators that mix step by step."""
    declined: Mapping[str, str]
    """Why an estimator could not be computed in some block."""
    kept: tuple[Result, ...]
    """With `keep_gradients`, each block's losses and gradients."""
    capabilities: Capabilities
    usage: Usage
    warnings: tuple[str, ...] = ()
    jumps: tuple[Jump, ...] | None = None
    """None unless the simulator's code was searched for them."""
    lengths: NDArray[np.int64] = field(default_factory=lambda: np.zeros(1, np.int64))
    """[steps]: how many trajectories lasted so long."""
    slope_sums: Array = field(kw_only=True)
    """[3, column]: how many trajectories have a value above 0, its sum, and its sum of squares.

    The values are each step's squared pathwise slope, and then that over the sum of the later ones.
    """

    @property
    def compares_pathwise(self) -> bool:
        return not self.capabilities.no_pathwise and {"score", "pathwise"} <= {*self.estimators}

    @property
    def count(self) -> int:
        return sum(part.running.count for part in self.moments.values())

    @property
    def unevenness(self) -> float:
        """The mean over the columns of `slope_sums` of the standard deviation over the mean.

        A batch may have no trajectory that explodes as a whole, but it rarely lacks such steps.
        Wide starts spread the slopes too, but not their growth from step to step.
        """
        count, first, second = self.slope_sums[:, self.slope_sums[0] > 0]
        ratios = np.sqrt(np.maximum(count * (second / first) / first - 1, 0.0))
        return float(ratios.mean()) if len(ratios) else math.nan

    def merge(self, other: Self) -> Self:
        both = self.moments.keys() & other.moments.keys()
        merged = {mask: self.moments[mask].merge(other.moments[mask]) for mask in both}
        pairs = zip(self.estimators, other.estimators, strict=True)
        unlike = {mine: UNLIKE_LADDERS for mine, theirs in pairs if mine != theirs}
        return type(self)(
            self.estimators,
            {**self.moments, **other.moments, **merged},
            self.loss.merge(other.loss),
            {name: mine + other.alphas.get(name, ()) for name, mine in self.alphas.items()},
            {**unlike, **other.declined, **self.declined},
            self.kept + other.kept,
            self.capabilities.merge(other.capabilities),
            self.usage.merge(other.usage),
            self.warnings + other.warnings,
            self.jumps,
            self.lengths + other.lengths,
            slope_sums=self.slope_sums + other.slope_sums,
        )
