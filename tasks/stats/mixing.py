"""Apply a rule to the whole batch, and again with each group of trajectories left out."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .covariance import Array
from .gradient_stats import GradientStats
from .moments import GROUPS, Moments
from .weights import Pair


@dataclass(frozen=True)
class Weight:
    value: float
    se: float
    left_out: Array
    """[group]: the weight that the other groups choose."""


class Jackknife:
    """An unbiased estimator and pathwise, on the trajectories where both are finite."""

    def __init__(
        self, stats: GradientStats, moments: Moments, base: int, gamma: float | None
    ) -> None:
        self.moments, self.gamma, self.stats = moments, gamma, stats
        self.both = [base, stats.estimators.index("pathwise")]
        self.score = stats.estimators.index("score")
        counts = np.bincount(moments.groups, minlength=GROUPS)
        self.present = np.flatnonzero(counts)
        self.counts = counts[self.present]
        self.n = moments.running.count
        self.reach = math.sqrt(moments.deviations[:, base, base].max())
        self.loss_variance = float(stats.loss.covariance[0, 0])

    def weight(self, rule: Callable[[Pair], float]) -> Weight:
        value, groups = rule(self._whole), len(self.present)
        if groups < 3:
            return Weight(value, math.nan, np.full(groups, value))
        # Sketches give the change that a group makes. The weight itself is exact.
        sketched, *others = map(rule, self._sketched)
        left_out = value + np.array(others) - sketched
        return Weight(value, math.sqrt((groups - 1) * left_out.var()), left_out)

    def optimism(self, weight: Weight, reference: int) -> float:
        """How much worse the mix does on groups that did not choose its weight.

        A group's mean in the unbiased `reference` estimator stands in for the true gradient.
        """
        if len(self.present) < 3:
            return 0.0
        base, pathwise = (self._means_without[:, k] for k in self.both)
        target = self.moments.group_sums[self.present, reference] / self.counts[:, None]
        step, change = pathwise - base, (weight.left_out - weight.value)[:, None]
        error = base + weight.value * step - target
        rise = np.sum(change * step * (2 * error + change * step), axis=1)
        return float(np.average(rise, weights=self.counts))

    @cached_property
    def _whole(self) -> Pair:
        return self._pair(self.n, self.moments.running.covariance, self.moments.running.mean)

    @cached_property
    def _means_without(self) -> Array:
        """[group, estimator, sketch]"""
        sums = self.moments.group_sums[self.present]
        others = 1 - np.eye(len(sums))
        means: Array = np.tensordot(others / (self.n - self.counts)[:, None], sums, 1)
        return means

    @cached_property
    def _sketched(self) -> list[Pair]:
        """The whole batch, and then the batch without each group."""
        moments = self.moments
        included = np.vstack([moments.groups >= 0, moments.groups != self.present[:, None]])
        sizes = included.sum(1)
        covariances = np.tensordot(included / sizes[:, None], moments.deviations, 1)
        means = [moments.group_sums.sum(0) / self.n, *self._means_without]
        return [self._pair(*x) for x in zip(sizes, covariances, means, strict=True)]

    def _pair(self, n: int, covariance: Array, mean: Array) -> Pair:
        i, j = self.both
        gap = mean[j] - mean[i]
        return Pair(
            n=int(n),
            v0=max(float(covariance[i, i]), 0.0),
            v1=max(float(covariance[j, j]), 0.0),
            covariance=float(covariance[i, j]),
            score_variance=float(covariance[self.score, self.score]),
            square0=float(mean[i] @ mean[i]),
            square1=float(mean[j] @ mean[j]),
            gap=float(gap @ gap),
            reach=self.reach,
            parameters=self.moments.running.mean.shape[1],
            loss_variance=self.loss_variance,
            sigma=self.stats.capabilities.parameter_noise,
            gamma=self.gamma,
        )
