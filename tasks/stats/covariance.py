"""Means and centred second moments that merge without losing precision."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Self

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]


@dataclass(frozen=True)
class RunningCovariance:
    """Of `count` samples, each K vectors of length P. The P entries fall into segments."""

    count: int
    mean: Array
    """[K, P]"""
    comoment: Array
    """[segment, K, K]: sums of the inner products of deviations from the mean."""
    edges: tuple[int, ...]

    def merge(self, other: Self) -> Self:
        """The pairwise update of Chan, Golub and LeVeque."""
        if not self.count or not other.count:
            return self if self.count else other
        count = self.count + other.count
        delta = other.mean - self.mean
        between = np.stack([delta[:, a:b] @ delta[:, a:b].T for a, b in pairwise(self.edges)])
        comoment = self.comoment + other.comoment + between * (self.count * other.count / count)
        delta *= other.count / count
        delta += self.mean
        return type(self)(count, delta, comoment, self.edges)

    @cached_property
    def covariance(self) -> Array:
        """[K, K], with ddof 1."""
        total: Array = self.comoment.sum(0)
        return total / (self.count - 1) if self.count > 1 else total * np.nan
