"""How heavy a sample's upper tail is."""

import math

import numpy as np

from .covariance import Array

FEWEST_IN_TAIL = 5
_PRIOR_WEIGHT = 10


def pareto_k(values: Array) -> float:
    """The shape of a generalised Pareto distribution fitted to the largest values.

    Moments exist below the order 1 / k, so the variance is infinite from k = 0.5. The fit is the
    posterior mean of Zhang and Stephens (2009), on the top min(n / 5, 3 √n) values and with the
    weak prior at 0.5 of Vehtari et al. (2024). It is NaN if too few of those differ.
    """
    ordered = np.sort(values[np.isfinite(values)]).astype(float)
    count = math.ceil(min(len(ordered) / 5, 3 * math.sqrt(len(ordered))))
    if count < FEWEST_IN_TAIL:
        return math.nan
    threshold = ordered[-count - 1]
    # Values that differ only by float32's rounding are ties.
    excess = ordered[ordered > threshold + 1e-6 * abs(threshold)] - threshold
    if (n := len(excess)) < FEWEST_IN_TAIL:
        return math.nan
    excess /= excess[int(n / 4 + 0.5) - 1]

    # Given the rate b = k / scale, the likeliest k is mean(log(1 + b x)).
    points = 30 + math.isqrt(n)
    rates = (np.sqrt(points / (np.arange(points) + 0.5)) - 1) / 3 - 1 / excess[-1]
    shapes = np.log1p(np.outer(rates, excess)).mean(1)
    log_likelihoods = n * (np.log(rates / shapes) - shapes - 1)
    weights = np.exp(log_likelihoods - log_likelihoods.max())
    shape = np.log1p(np.average(rates, weights=weights) * excess).mean()
    return float((n * shape + _PRIOR_WEIGHT * 0.5) / (n + _PRIOR_WEIGHT))
