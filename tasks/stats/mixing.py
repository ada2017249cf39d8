"""Apply a rule to the whole batch, and again with each group of trajectories left out."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np

from .covariance import Array
from .gradient_stats import GradientStats
from .moments import GROUPS, Moments
from .weights import Pair


class Jackknife:
    """An unbiased estimator and pathwise, on the trajectories where both are finite."""

    def __init__(
        self, stats: GradientStats, moments: Moments, base: int, gamma: float | None, bias: float
    ) -> None:
        self.moments, self.gamma, self.stats, self.bias = moments, gamma, stats, bias
        self.both = [base, stats.estimators.index("pathwise")]
        counts = np.bincount(moments.groups, minlength=GROUPS)
        self.present = np.flatnonzero(counts)
        self.counts = counts[self.present]
        self.n = moments.running.count
        self.reach = math.sqrt(moments.deviations[:, base, base].max())
        self.loss_variance = float(stats.loss.covariance[0, 0])

    def weight(self, rule: Callable[[Pair], float]) -> tuple[float, float]:
        """And its standard error. Sketches give that, but the weight itself is exact."""
        running, groups = self.moments.running, len(self.present)
        value = rule(self._pair(self.n, running.covariance, running.mean))
        if groups < 3:
            return value, math.nan
        return value, math.sqrt((groups - 1) * np.var(list(map(rule, self._left_out))))

    def boldest(self, rule: Callable[[Pair], float]) -> float:
        """The weight in a batch that shows no bias."""
        running = self.moments.running
        return rule(replace(self._pair(self.n, running.covariance, running.mean), bias=0.0))

    @cached_property
    def _left_out(self) -> list[Pair]:
        """The batch without each group."""
        moments, sums = self.moments, self.moments.group_sums[self.present]
        included, sizes = moments.groups != self.present[:, None], self.n - self.counts
        covariances = np.tensordot(included / sizes[:, None], moments.deviations, 1)
        means = np.tensordot((1 - np.eye(len(sums))) / sizes[:, None], sums, 1)
        return [self._pair(*x) for x in zip(sizes, covariances, means, strict=True)]

    def _pair(self, n: int, covariance: Array, mean: Array) -> Pair:
        i, j = self.both
        gap = mean[j] - mean[i]
        return Pair(
            n=int(n),
            v0=max(float(covariance[i, i]), 0.0),
            v1=max(float(covariance[j, j]), 0.0),
            covariance=float(covariance[i, j]),
            square0=float(mean[i] @ mean[i]),
            square1=float(mean[j] @ mean[j]),
            gap=float(gap @ gap),
            reach=self.reach,
            parameters=self.moments.running.mean.shape[1],
            loss_variance=self.loss_variance,
            sigma=self.stats.capabilities.parameter_noise,
            gamma=self.gamma,
            bias=self.bias,
        )
