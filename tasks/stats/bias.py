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
_OFF_DIAGONAL = 1 - np.eye(GROUPS)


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


UNMEASURED = SquaredMean(math.nan, math.nan, math.nan, math.nan)


def pooled_mean(squares: Array, detectable: Array) -> SquaredMean:
    """From those of independent batches. The test takes each to be as skewed as it can be."""
    known = np.isfinite(squares)
    if not known.any():
        return UNMEASURED
    squares, noises = squares[known], detectable[known] / DETECTABLE
    count, mean, unit = len(squares), float(squares.sum()) / len(squares), float(noises.max())
    if not 0 < unit < math.inf:
        return SquaredMean(mean, unit, 1.0, unit)
    noises = noises / unit / count
    first, second, third = (noises[:, None] ** [1, 2, 3]).sum(0).tolist()
    null = math.sqrt(2 * second + (COUPLING * first) ** 2)
    se = math.sqrt(null**2 + 4 * max(mean / unit, 0.0) * first / count)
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
    running = moments.running
    gap = float(np.square(contrast @ running.mean).sum())
    variance = np.maximum(contrast @ running.covariance @ contrast, 0.0)
    # Not from `term_products`, which would lose a gap that is far smaller than the gradients.
    terms = contrast @ moments.terms.swapaxes(0, 1)
    noise = float(noise_of_square(moments, terms @ terms.T, variance))
    squared = float(gap - variance / running.count)
    return SquaredMean(
        squared,
        math.sqrt(noise) * math.sqrt(2 * noise + 4 * max(squared, 0.0)),
        _sign_flip_pvalue(moments, contrast) if gap > rounding else 1.0,
        max(DETECTABLE * noise, rounding) if can_test(moments) else math.inf,
    )


def can_test(moments: Moments) -> bool:
    """Whether there are so many groups that their signs could show a mean at all."""
    return bool(2.0 ** (1 - np.count_nonzero(moments.group_sizes)) < LEVEL)


def noise_of_square(moments: Moments, products: Array, variance: Array) -> Array:
    """sqrt(trace Σ²) / n, which bounds a mean's variance in any one direction.

    `products` are those of the moments' terms, [..., term, term], and `variance` is [...].
    """
    running, counts = moments.running, moments.group_sizes
    between, unit = _between_groups(products[..., 1:, 1:])
    pairs = running.count**2 - counts @ counts
    root = unit * np.sqrt(np.square(between).sum((-2, -1)) / pairs) if pairs else variance
    noise: Array = np.clip(root, variance / math.sqrt(running.mean.shape[1]), variance)
    return noise / running.count


def _between_groups(products: Array) -> tuple[Array, Array]:
    """Without the diagonal. Squares and cubes follow, so they are in units of the largest."""
    largest = products.max((-2, -1))
    unit = np.where(largest > 0, largest, 1.0)
    return products * _OFF_DIAGONAL / unit[..., None, None], unit


def _sign_flip_pvalue(moments: Moments, contrast: Array) -> float:
    """How often random signs on the groups' sums would give as long a total.

    The statistic's first three cumulants under the signs are exact; a gamma law gives its tail.
    """
    sums = contrast @ moments.group_sums
    between, _ = _between_groups(sums @ sums.T)
    deviation = math.sqrt(2 * np.square(between).sum())
    if deviation == 0:
        return 1.0
    between /= deviation
    tail = _tail(between.sum(), 8 * np.sum(between @ between * between))
    return max(tail, 2.0 ** (1 - np.count_nonzero(moments.group_sizes)))


def _tail(z: float, skew: float) -> float:
    if skew < 1e-3:
        return float(ndtr(-z))
    shape = 4 / skew**2
    return float(gammaincc(shape, max(shape + z * math.sqrt(shape), 0.0)))
