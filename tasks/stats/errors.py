"""An estimator's variance and error over one or more batches, with skewed intervals."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from .bias import SquaredMean, pooled_mean
from .pool import Series

Z = 1.96
# A batch that drew few of the largest gradients understates the variance and its scatter alike.
# So the interval is taken on a log scale, and its upper end allows for the tail that was not seen.
BELOW, ABOVE, UNSEEN_TAIL, UNSEEN_CHAOS = 1.3, 1.1, 1.8, 5.0
# A variance has no upper bound where its tail index times its relative scatter exceeds these. The
# tail of a product of Jacobians goes on further than its start suggests, and a score's does not.
WILD_PATHWISE, WILD_SCORE = 0.6, 1.1
# The same, where it is noisier than score too, which the gradient of a gentle function never is.
WILD_IF_LOUD = 0.12


@dataclass(frozen=True)
class Interval:
    """`high` is infinite where the batches set no bound."""

    value: float
    low: float
    high: float

    @property
    def se(self) -> float:
        """So that the value, give or take 1.96 of these, contains the interval."""
        return max(self.high - self.value, self.value - self.low) / Z

    def over(self, other: Self) -> "Interval":
        """The ratio of two independent quantities."""
        value = np.divide(self.value, other.value)
        below = np.log([np.divide(self.value, self.low), np.divide(other.high, other.value)])
        above = np.log([np.divide(self.high, self.value), np.divide(other.value, other.low)])
        down, up = (math.hypot(*np.where(np.isnan(x), 0.0, x)) for x in (below, above))
        return Interval(value, value * np.exp(-down), value * np.exp(up))


@dataclass(frozen=True)
class Errors:
    """Of one estimator, for a batch of `batch_size`."""

    variance: Interval
    bias: Interval
    """Squared."""
    signal: SquaredMean
    """Of its own mean."""
    alpha: float
    nonfinite: int
    batch_size: float

    @property
    def mse(self) -> Interval:
        parts = zip(vars(self.variance).values(), vars(self.bias).values(), strict=True)
        return Interval(*(variance / self.batch_size + bias for variance, bias in parts))

    @property
    def heavy(self) -> bool:
        return self.variance.high == math.inf


def errors_of(series: Series, name: str, batch_size: int, biased: bool, z: float = Z) -> Errors:
    """`biased` says whether pathwise is known to be. Else only a bias that stands out counts."""
    chaos = "pathwise" in series.rows[-1]["variance"] and is_wild(series, "pathwise")
    series = series.measuring(name)
    variance, scatter, index, counts = _pooled(series, name)
    unseen = (UNSEEN_TAIL * index + UNSEEN_CHAOS * chaos) / math.sqrt(counts.sum())
    high = variance * np.exp(z * (ABOVE * scatter + unseen))
    high = math.inf if is_wild(series, name) or math.isnan(high) else high

    bias = pooled_mean(
        series("bias_squared_by_estimator", name), series("bias_detectable_by_estimator", name)
    )
    alpha = series("alpha", name)[-1]
    counted = biased or math.isnan(alpha) or bias.low(z) > 0 or math.isnan(bias.squared)
    squares = series("gradient_norm", name) ** 2 - series("variance", name) / counts
    return Errors(
        Interval(variance, variance * np.exp(-z * BELOW * scatter), high),
        Interval(max(bias.squared, 0.0) if counted else 0.0, bias.low(z), bias.high(z)),
        pooled_mean(squares, series("gradient_detectable", name)),
        alpha,
        int(series("nonfinite", name).sum()),
        batch_size * counts.sum() / series("trajectory_count").sum(),
    )


def is_wild(series: Series, name: str) -> bool:
    """Whether so few trajectories carry the variance that it may be far larger."""
    if not (series := series.measuring(name)).rows:
        return False
    variance, scatter, index, _ = _pooled(series, name)
    if series("alpha", name)[-1] == 0:
        return scatter * index > WILD_SCORE
    loud = variance > 1.5 * series("variance", "score").mean()
    return scatter * index > (WILD_IF_LOUD if loud else WILD_PATHWISE)


def _pooled(series: Series, name: str) -> tuple[float, float, float, np.ndarray]:
    """The variance, its plain relative standard error, its tail index, and each batch's rows."""
    counts = series("trajectory_count") - series("nonfinite", name)
    shares, variances = counts / counts.sum(), series("variance", name)
    variance = float(shares @ variances)
    parts = shares * variances / (variance or 1.0)
    within = np.square(parts * series("variance_scatter", name)).sum()
    between = np.square(parts - shares).sum() if variance else 0.0
    scatter = math.sqrt(max(within + between / counts.mean(), between))
    return variance, scatter, float(series("tail_index", name).mean()), counts
