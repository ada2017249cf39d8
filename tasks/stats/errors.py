"""An estimator's variance and error over one or more batches, with skewed intervals."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from .bias import SquaredMean, pooled_mean
from .pool import Series
from .tails import WILD_SCORE, scaled_unevenness, wildness_of
from .unseen import MISSED, luck, unseen_bias, unseen_factor

Z = 1.96
# A batch that drew few of the largest gradients understates the variance and its scatter alike.
# So the interval is taken on a log scale, and its upper end allows for the tail that was not seen.
BELOW, ABOVE = 1.3, 1.1
# Where pathwise explodes, the loss has rare extremes too. More rows meet them only slowly.
UNSEEN_CHAOS = 1.9
# On stiff ground, the batches whose pathwise gradients look tame are those that missed the tail.
# Their tail index is still near 1, so the allowance grows with its square up to there.
UNSEEN_SCORE, UNSEEN_PATHWISE = 1.8, 5.0
# A variance whose wildness is just under 1 may be exp(z times this) as large again.
NEARLY_WILD = 1.5
# A mix has the tail of score where its pathwise part has less than this share of its variance.
MOSTLY_SCORE = 0.05
# Hybrid's error is this many times as doubtful as that of its surest part.
LESS_SURE = 2.0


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
        """A variance over a squared mean.

        A batch that missed the largest gradients understates the one, and may well overstate the
        other. So the two doubts add in full on the way up.
        """
        tops = [[self.value, self.high], [other.high, other.value]]
        logs = np.log(np.divide(tops, [[self.low, self.value], [other.value, other.low]]))
        logs = np.where(np.isnan(logs), 0.0, logs)
        down, up = math.hypot(*logs[:, 0]), logs[:, 1].sum()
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
    mse: Interval
    reach: float
    """The standard errors up to the far end of a mean that the batches may have understated."""

    @property
    def heavy(self) -> bool:
        return self.variance.high == math.inf


def errors_of(series: Series, batch_size: int, biased: bool, z: float = Z) -> dict[str, Errors]:
    """Of each estimator that the latest update measured.

    `biased` says whether pathwise is known to be. Else only a bias that stands out counts.
    """
    found, unseen, score = {}, unseen_bias(series), series.measuring("score")
    # The rows that carry a mean also carry its noise, so a batch short of them understates both.
    reach = z * skew_factor(min(_pooled(score, "score")[1], 1.0) if score.rows else 0.0, z)
    for name, variance in variances_of(series, z).items():
        own = series.measuring(name)
        counts, lost = own("trajectory_count"), own("nonfinite", name)
        squares = own("gradient_norm", name) ** 2 - own("variance", name) / (counts - lost)
        bias = pooled_mean(
            own("bias_squared_by_estimator", name), own("bias_detectable_by_estimator", name)
        )
        alpha = own.rows[-1]["alpha"][name]
        counted = biased or math.isnan(alpha) or bias.low(z) > 0 or math.isnan(bias.squared)
        most = bias.high(reach if counted else z)
        most += unseen if math.isnan(alpha) else alpha and alpha**2 * unseen
        squared = Interval(max(bias.squared, 0.0) if counted else 0.0, bias.low(z), most)
        size = batch_size * (1 - lost.sum() / counts.sum())
        parts = zip(vars(variance).values(), vars(squared).values(), strict=True)
        mse = Interval(*(x / size + y for x, y in parts))
        signal = pooled_mean(squares, own("gradient_detectable", name))
        found[name] = Errors(variance, squared, signal, alpha, int(lost.sum()), size, mse, reach)
    if found.keys() >= {"hybrid", "pathwise"}:
        found["hybrid"] = replace(found["hybrid"], mse=_over_weights(found))
    return found


def _over_weights(errors: Mapping[str, Errors]) -> Interval:
    """Hybrid's weights differ from batch to batch, so its error is less sure than any part's."""
    own, parts = errors["hybrid"].mse, {"score", "pathwise", "score_cv"} & errors.keys()
    doubts = [x.high - x.value for name in parts if (x := errors[name].mse).high < math.inf]
    low = own.value * (own.low / own.value) ** LESS_SURE if own.value > 0 else own.low
    return Interval(own.value, low, max(own.high, own.value + LESS_SURE * min(doubts, default=0)))


def skew_factor(skew: float, z: float = Z) -> float:
    """By how much the interval of a mean must widen, where `skew` is that of the mean.

    A skewed sample's variance grows with its mean. This takes the variance at the interval's far
    end, and so gives Wilson's interval for a count k, whose skew is 1 / √k.
    """
    return z * skew / 2 + math.hypot(1, z * skew / 2)


def variances_of(series: Series, z: float = Z) -> dict[str, Interval]:
    """Of each estimator that the latest update measured."""
    latest = series.rows[-1]
    names = [name for name, variance in latest["variance"].items() if math.isfinite(variance)]
    pooled = {name: _pooled(series.measuring(name), name) for name in names}
    score, pathwise = (pooled[x][0] if x in pooled else math.nan for x in ("score", "pathwise"))
    unevenness = scaled_unevenness(series("unevenness"), series("trajectory_count"))
    wildness: dict[str, float] = {}  # Above 1, a variance has no upper bound.
    tails = {}
    for name in sorted(pooled, key=lambda x: x != "pathwise"):
        variance, scatter, index, _ = pooled[name]
        alpha = latest["alpha"][name]
        like_score = alpha == 0 or alpha**2 * pathwise < MOSTLY_SCORE * variance
        # Where pathwise is tame, a heavy tail in hybrid comes from score.
        tame = like_score or (name == "hybrid" and wildness.get("pathwise", math.inf) <= 1)
        heaviness, signs = scatter * index, (np.divide(variance, score), unevenness * (alpha > 0))
        wildness[name] = heaviness / WILD_SCORE if tame else wildness_of(heaviness, *signs)
        tails[name] = index * (UNSEEN_SCORE if like_score else UNSEEN_PATHWISE * min(index, 1.0))

    chaos, unseen = UNSEEN_CHAOS * min(wildness.get("pathwise", 0), 1) ** 2, unseen_factor(series)
    found, lucky = {}, luck(series)
    for name, (variance, scatter, _, count) in pooled.items():
        reach = ABOVE * scatter + tails[name] / math.sqrt(count) + chaos / count**0.25
        reach += NEARLY_WILD * wildness[name] ** 2
        low = variance * np.exp(-z * BELOW * scatter) / lucky
        # A control variate takes out the smooth part of score's noise, and none of a jump's.
        exposed = (1 - latest["alpha"][name]) ** 2 * score
        high = variance * np.exp(z * reach) * unseen
        high += (unseen - 1) * (exposed - variance) if exposed > variance else 0.0
        if unseen > 1:  # A trajectory that falls at once has a gradient of 0, far from the mean.
            high += MISSED / count * np.square(series.measuring(name)("gradient_norm", name)).mean()
        wild = wildness[name] > 1 or math.isnan(high)
        found[name] = Interval(variance, low, math.inf if wild else high)
    return found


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
