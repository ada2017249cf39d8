"""A paired test that an estimator has the same mean as an unbiased one, in any dimension."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import gammaincc, ndtr

from .covariance import Array
from .moments import GROUPS, Moments

LEVEL = 0.05
# (z(0.975) + z(0.8))²: a squared mean of this many squared standard errors is found 4 times in 5.
DETECTABLE = 7.85
# A baseline couples a batch's trajectories a little. Over many batches that adds up, and noise not.
COUPLING = 0.15


@dataclass(frozen=True)
class SquaredMean:
    """The squared length of a mean, such as a bias, and a test that it is 0."""

    squared: float
    """Unbiased, so it can be negative."""
    se: float
    pvalue: float
    detectable: float

    def low(self, z: float) -> float:
        return max(self.squared - z * self.se, 0.0)

    def high(self, z: float) -> float:
        """A longer mean would have a larger standard error, and the last term allows for that."""
        return max(self.squared, 0.0) + z * self.se + z**2 * self.detectable / DETECTABLE


def pooled_mean(squares: Array, detectable: Array) -> SquaredMean:
    """From those of independent batches. The test takes each to be as skewed as it can be."""
    known = np.isfinite(squares)
    if not known.any():
        return SquaredMean(math.nan, math.nan, math.nan, math.nan)
    count, mean = int(known.sum()), float(squares[known].mean())
    unit = float(detectable[known].max()) / DETECTABLE
    if not 0 < unit < math.inf:
        return SquaredMean(mean, unit, 1.0, unit)
    noises = detectable[known] / DETECTABLE / unit / count
    second, third = np.square(noises).sum(), np.power(noises, 3).sum()
    null = math.sqrt(2 * second + (COUPLING * noises.sum()) ** 2)
    se = math.sqrt(null**2 + 4 * max(mean / unit, 0.0) * noises.sum() / count)
    pvalue = _tail(mean / unit / null, 8 * third / null**3)
    return SquaredMean(mean, unit * se, pvalue, DETECTABLE * unit * math.sqrt(second))


def measure_bias(moments: Moments, estimator: int, reference: int, precision: float) -> SquaredMean:
    """`precision` is the relative rounding error of one gradient."""
    contrast = np.zeros(len(moments.running.mean))
    contrast[[estimator, reference]] = 1, -1
    rounding = precision**2 * float(moments.products[:, reference, reference].mean())
    return measure_contrast(moments, contrast, rounding)


def measure_contrast(moments: Moments, contrast: Array, rounding: float) -> SquaredMean:
    """The mean of the estimators' sum with these weights. A square below `rounding` is no bias."""
    running, n = moments.running, moments.running.count
    gap = float(np.square(contrast @ running.mean).sum())
    variance = max(float(contrast @ running.covariance @ contrast), 0.0)

    counts = np.bincount(moments.groups, minlength=GROUPS)
    sums, counts = (contrast @ moments.group_sums)[counts > 0], counts[counts > 0]
    # Fourth and sixth powers follow, so work in units of the largest sum.
    unit = float(np.abs(sums).max()) or 1.0
    sums = sums / unit
    between = _off_diagonal(sums - np.outer(counts, sums.sum(0) / n))
    pairs = n**2 - np.square(counts).sum()
    # sqrt(trace Σ²) bounds the variance in any one direction, and sets the noise of the gap.
    root = unit**2 * math.sqrt(np.square(between).sum() / pairs) if pairs else variance
    noise = min(max(root, variance / math.sqrt(running.mean.shape[1])), variance) / n

    squared = gap - variance / n
    return SquaredMean(
        squared,
        math.sqrt(noise) * math.sqrt(2 * noise + 4 * max(squared, 0.0)),
        _sign_flip_pvalue(sums) if gap > rounding else 1.0,
        max(DETECTABLE * noise, rounding) if 2.0 ** (1 - len(sums)) < LEVEL else math.inf,
    )


def _off_diagonal(rows: Array) -> Array:
    products = rows @ rows.T
    np.fill_diagonal(products, 0.0)
    return products


def _sign_flip_pvalue(sums: Array) -> float:
    """How often random signs on the groups' sums would give as long a total.

    The statistic's first three cumulants under the signs are exact; a gamma law gives its tail.
    """
    products = _off_diagonal(sums)
    deviation = math.sqrt(2 * np.square(products).sum())
    if deviation == 0:
        return 1.0
    products /= deviation
    tail = _tail(products.sum(), 8 * np.sum(products @ products * products))
    return max(tail, 2.0 ** (1 - len(sums)))


def _tail(z: float, skew: float) -> float:
    if skew < 1e-3:
        return float(ndtr(-z))
    shape = 4 / skew**2
    return float(gammaincc(shape, max(shape + z * math.sqrt(shape), 0.0)))
