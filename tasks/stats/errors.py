"""An estimator's variance and error over one or more batches, with skewed intervals."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from .bias import DETECTABLE, SquaredMean, pooled_mean
from .jumps import FEWEST_CROSSINGS
from .pool import Series

Z = 1.96
# A batch that drew few of the largest gradients understates the variance and its scatter alike.
# So the interval is taken on a log scale, and its upper end allows for the tail that was not seen.
BELOW, ABOVE, UNSEEN_CHAOS = 1.3, 1.1, 5.0
# On stiff ground, the batches whose pathwise gradients look tame are those that missed the tail.
UNSEEN_SCORE, UNSEEN_PATHWISE = 1.8, 3.6
# A variance has no upper bound where its tail index times its relative scatter exceeds these. The
# tail of a product of Jacobians goes on further than its start suggests, and a score's does not.
WILD_PATHWISE, WILD_SCORE = 0.6, 1.1
# The same, where it is noisier than score too, which the gradient of a gentle function never is.
WILD_IF_LOUD = 0.12
# A mix has the tail of score where its pathwise part has less than this share of its variance.
MOSTLY_SCORE = 0.05
# A batch misses an event 1 time in 20, if it would meet this many on average.
MISSED = 3.0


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
        tops = [[self.value, self.high], [other.high, other.value]]
        logs = np.log(np.divide(tops, [[self.low, self.value], [other.value, other.low]]))
        down, up = np.hypot(*np.where(np.isnan(logs), 0.0, logs))
        value = np.divide(self.value, other.value)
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

    @cached_property
    def mse(self) -> Interval:
        parts = zip(vars(self.variance).values(), vars(self.bias).values(), strict=True)
        return Interval(*(variance / self.batch_size + bias for variance, bias in parts))

    @property
    def heavy(self) -> bool:
        return self.variance.high == math.inf


def errors_of(series: Series, batch_size: int, biased: bool, z: float = Z) -> dict[str, Errors]:
    """Of each estimator that the latest update measured.

    `biased` says whether pathwise is known to be. Else only a bias that stands out counts.
    """
    found, unseen = {}, unseen_bias(series)
    for name, variance in variances_of(series, z).items():
        own = series.measuring(name)
        counts, lost = own("trajectory_count"), own("nonfinite", name)
        squares = own("gradient_norm", name) ** 2 - own("variance", name) / (counts - lost)
        bias = pooled_mean(
            own("bias_squared_by_estimator", name), own("bias_detectable_by_estimator", name)
        )
        alpha = own.rows[-1]["alpha"][name]
        counted = biased or math.isnan(alpha) or bias.low(z) > 0 or math.isnan(bias.squared)
        most = bias.high(z) + (unseen if math.isnan(alpha) else alpha and alpha**2 * unseen)
        found[name] = Errors(
            variance,
            Interval(max(bias.squared, 0.0) if counted else 0.0, bias.low(z), most),
            pooled_mean(squares, own("gradient_detectable", name)),
            alpha,
            int(lost.sum()),
            batch_size * (1 - lost.sum() / counts.sum()),
        )
    return found


def variances_of(series: Series, z: float = Z) -> dict[str, Interval]:
    """Of each estimator that the latest update measured."""
    latest = series.rows[-1]
    names = [name for name, variance in latest["variance"].items() if math.isfinite(variance)]
    pooled = {name: _pooled(series.measuring(name), name) for name in names}
    score, pathwise = (pooled[x][0] if x in pooled else math.nan for x in ("score", "pathwise"))
    wild, tails = {}, {}
    for name, (variance, scatter, index, _) in pooled.items():
        alpha = latest["alpha"][name]
        like_score = alpha == 0 or alpha**2 * pathwise < MOSTLY_SCORE * variance
        wild[name] = is_wild(scatter * index, like_score, np.divide(variance, score))
        tails[name] = index * (UNSEEN_SCORE if like_score else UNSEEN_PATHWISE)

    # A batch that has just enough crossings for an interval often has more than is usual.
    crossings = np.nansum(series("jump_crossings"))
    lucky = 1 + (FEWEST_CROSSINGS / max(crossings, FEWEST_CROSSINGS)) ** 2 * (crossings > 0)
    found, chaos, unseen = {}, UNSEEN_CHAOS * wild.get("pathwise", False), unseen_factor(series)
    for name, (variance, scatter, _, count) in pooled.items():
        reach = ABOVE * scatter + (tails[name] + chaos) / math.sqrt(count)
        low = variance * np.exp(-z * BELOW * scatter) / lucky
        high = variance * np.exp(z * reach) * unseen
        found[name] = Interval(variance, low, math.inf if wild[name] or math.isnan(high) else high)
    return found


def unseen_factor(series: Series) -> float:
    """By how much a jump that every trajectory missed could raise a variance."""
    weights, count = series("unseen_weight"), series("trajectory_count").sum()
    return float(1 + MISSED * weights.mean() / count) if weights.all() else 1.0


def unseen_bias(series: Series) -> float:
    """The squared length of the gradient of such a jump. It shifts score by up to this much."""
    if (factor := unseen_factor(series)) == 1 or not (own := series.measuring("score")).rows:
        return 0.0
    noise = own("gradient_detectable", "score").mean() / DETECTABLE / len(own.rows)
    return float(MISSED * (factor - 1) * noise)


def is_wild(heaviness: float, like_score: bool, loudness: float) -> bool:
    """Whether so few trajectories carry a variance that it may be far larger.

    `heaviness` is its relative scatter times its tail index, and `loudness` its ratio to score's.
    """
    if like_score:
        return heaviness > WILD_SCORE
    return heaviness > (WILD_IF_LOUD if loudness > 1.5 else WILD_PATHWISE)


def _pooled(series: Series, name: str) -> tuple[float, float, float, float]:
    """The variance, its plain relative standard error, its tail index, and the rows behind it."""
    counts = series("trajectory_count") - series("nonfinite", name)
    count, variances = float(counts.sum()), series("variance", name)
    shares = counts / count
    variance = float(shares @ variances)
    parts = shares * variances / (variance or 1.0)
    within = np.square(parts * series("variance_scatter", name)).sum()
    between = np.square(parts - shares).sum() if variance else 0.0
    scatter = math.sqrt(max(within + between * len(counts) / count, between))
    return variance, scatter, float(shares @ series("tail_index", name)), count
