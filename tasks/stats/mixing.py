"""Apply a rule to the whole batch, and again with each group of trajectories left out."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray

from .covariance import Array
from .gradient_stats import GradientStats
from .moments import Moments
from .weights import Pair

# A small batch's variance is skewed: one batch in twenty may show this many times another's.
NOISIER = 4.0


class Jackknife:
    """An unbiased estimator and pathwise, on the trajectories where both are finite."""

    def __init__(
        self, stats: GradientStats, moments: Moments, base: Array, gamma: float | None, bias: float
    ) -> None:
        """`base` are the weights of the estimators that make the unbiased one."""
        self.moments, self.gamma, self.stats, self.bias = moments, gamma, stats, bias
        self.both = np.array([base, np.arange(len(base)) == stats.estimators.index("pathwise")])
        running, both = moments.running, self.both
        self.deviations = both @ moments.deviations @ both.T
        self.reach = math.sqrt(max(self.deviations[:, 0, 0].max(), 0.0))
        covariance, mean = both @ running.covariance @ both.T, both @ running.mean
        [self.whole] = self._pairs(np.array([running.count]), covariance[None], mean[None])

    def weight(self, rule: Callable[[Pair], float]) -> tuple[float, float]:
        """And its standard error. Sketches give that, but the weight itself is exact."""
        if (groups := len(self._left_out)) < 3:
            return rule(self.whole), math.nan
        return rule(self.whole), math.sqrt((groups - 1) * np.var(list(map(rule, self._left_out))))

    def boldest(self, rule: Callable[[Pair], float]) -> float:
        """The weight in a batch that shows no bias, and whose unbiased part is unusually noisy."""
        return rule(replace(self.whole, bias=0.0, v0=NOISIER * self.whole.v0))

    @cached_property
    def _left_out(self) -> list[Pair]:
        """The batch without each group."""
        moments, present = self.moments, np.flatnonzero(self.moments.group_sizes)
        sizes = moments.running.count - moments.group_sizes[present]
        shares = (moments.groups != present[:, None]) / sizes[:, None]
        covariances = np.tensordot(shares, self.deviations, 1)
        sums = self.both @ moments.group_sums[present]
        means = np.tensordot((1 - np.eye(len(sums))) / sizes[:, None], sums, 1)
        return self._pairs(sizes, covariances, means)

    def _pairs(self, sizes: NDArray[np.int64], covariances: Array, means: Array) -> list[Pair]:
        """From [pair], [pair, 2, 2] and [pair, 2, parameter]."""
        variances = covariances.diagonal(0, 1, 2).clip(0)
        squares, gaps = np.square(means).sum(2), np.square(means[:, 1] - means[:, 0]).sum(1)
        columns = sizes, *variances.T, covariances[:, 0, 1], *squares.T, gaps
        pair = partial(
            Pair,
            reach=self.reach,
            parameters=self.moments.running.mean.shape[1],
            loss_variance=self.stats.loss.variance,
            sigma=self.stats.capabilities.parameter_noise,
            gamma=self.gamma,
            bias=self.bias,
        )
        return list(map(pair, *(column.tolist() for column in columns)))
