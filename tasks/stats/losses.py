"""The trajectories' losses, and what they show without the simulator's code."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from .covariance import Array
from .errors import skew_factor
from .jumps import FEWEST_CROSSINGS

# A normal law's standard deviation over its median deviation.
NORMAL_SPREAD = 1.4826
# So many standard deviations out, a smooth problem has an outlier in about 1 batch of 100.
FAR_OUT = 5.0


@dataclass(frozen=True)
class Losses:
    values: Array
    slopes: Array
    """The norm of each one's derivative in its actions. NaN where that was not taken."""

    @classmethod
    def without_slopes(cls, values: Array) -> Self:
        return cls(values, np.full_like(values, np.nan))

    @property
    def count(self) -> int:
        return len(self.values)

    @cached_property
    def mean(self) -> float:
        return float(self.values.mean()) if self.count else math.nan

    @cached_property
    def variance(self) -> float:
        return float(self.values.var(ddof=1)) if self.count > 1 else math.nan

    @property
    @np.errstate(all="ignore")
    def se(self) -> float:
        """Of the mean, widened for its skew."""
        centred = self.values - self.mean
        skew = np.power(centred / np.linalg.norm(centred), 3).sum() if centred.any() else 0.0
        return float(np.sqrt(np.divide(self.variance, self.count)) * skew_factor(abs(skew)))

    @cached_property
    def outliers(self) -> NDArray[np.bool_]:
        """Those that lie far from the rest although their slopes do not, as after a jump.

        A smooth loss has a long tail only where it is steep.
        """
        steepness = np.fmax(self.slopes / np.median(self.slopes), 1.0)
        return self._gaps > FAR_OUT * NORMAL_SPREAD * np.median(self._gaps) * steepness

    @property
    def outlier_weight(self) -> float:
        """How many trajectories' variance equals that of a jump twice the furthest outlier's size.

        It is 0 without outliers, and with so many that they show the jump's size.
        """
        far = self.outliers
        if not 0 < far.sum() < FEWEST_CROSSINGS:
            return 0.0
        return float((2 * self._gaps[far].max()) ** 2 / self.variance)

    @cached_property
    def _gaps(self) -> Array:
        return np.abs(self.values - np.median(self.values))

    def merge(self, other: Self) -> Self:
        return type(self)(np.r_[self.values, other.values], np.r_[self.slopes, other.slopes])
