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


@dataclass(frozen=True)
class Bias:
    squared: float
    """Unbiased, so it can be negative."""
    se: float
    pvalue: float
    detectable: float


def measure_bias(moments: Moments, estimator: int, reference: int, precision: float) -> Bias:
    """`precision` is the relative rounding error of one gradient."""
    contrast = np.zeros(len(moments.running.mean))
    contrast[[estimator, reference]] = 1, -1
    rounding = precision**2 * float(moments.products[:, reference, reference].mean())
    return measure_contrast(moments, contrast, rounding)


def measure_contrast(moments: Moments, contrast: Array, rounding: float) -> Bias:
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
    return Bias(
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
    z, skew = products.sum(), 8 * np.sum(products @ products * products)
    if skew < 1e-3:
        tail = ndtr(-z)
    else:
        shape = 4 / skew**2
        tail = gammaincc(shape, max(shape + z * math.sqrt(shape), 0.0))
    return max(float(tail), 2.0 ** (1 - len(sums)))
