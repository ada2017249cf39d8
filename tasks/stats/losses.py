"""The trajectories' losses, and what they show without the simulator's code."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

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

    @property
    def outlier_weight(self) -> float:
        """How many others' variance equals that of a jump twice as large as the furthest outlier.

        An outlier lies far from the rest although its slope does not, as it does after a jump. A
        smooth loss has a long tail only where it is steep. The weight is 0 without outliers, and
        with so many that they show the jump's size.
        """
        gaps = np.abs(self.values - np.median(self.values))
        steepness = np.fmax(self.slopes / np.median(self.slopes), 1.0)
        far = gaps > FAR_OUT * NORMAL_SPREAD * np.median(gaps) * steepness
        if not 0 < far.sum() < FEWEST_CROSSINGS:
            return 0.0
        return float((2 * gaps[far].max()) ** 2 / max(self.values[~far].var(), 1e-30))

    def merge(self, other: Self) -> Self:
        return type(self)(np.r_[self.values, other.values], np.r_[self.slopes, other.slopes])
