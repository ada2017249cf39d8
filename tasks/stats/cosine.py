"""The cosine between an estimate and the true gradient, of which only a noisy copy is known."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.linalg import hadamard

from .covariance import Array
from .moments import GROUPS, Moments

# Balanced signs for the groups. Each row gives an error that the batch could as well have had.
_SIGNS = np.vstack([hadamard(GROUPS)[1:], -hadamard(GROUPS)[1:]]).astype(float)
FEWEST_GROUPS = 8
# The flips leave out the error of the variances, and near 1 the errors are skewed.
WIDENING = 1.35


@dataclass(frozen=True)
class Cosine:
    value: float = math.nan
    se: float = math.nan


def true_cosine(moments: Moments, mix: Array, reference: int) -> Cosine:
    """Of the mean g of the estimators' sum with weights `mix`, given the unbiased mean r:

    (g·r - Cov(g, r) / n) / (‖g‖ sqrt(‖r‖² - Var(r) / n))

    The corrections take out the noise that the two share, and that which lengthens r. It is held
    within ±sqrt(1 - Var(g) / (n ‖g‖²)), the share of g's length that is not noise.
    """
    running, n = moments.running, moments.running.count
    weights = np.array([mix, np.arange(len(mix)) == reference])
    used = weights.any(0)
    weights = weights[:, used]
    pair = weights @ running.mean[used]
    noise = weights @ running.covariance[used][:, used] @ weights.T / n
    products, counts = pair @ pair.T, np.bincount(moments.groups, minlength=GROUPS)
    if not products.diagonal().all() or np.count_nonzero(counts) < FEWEST_GROUPS:
        return Cosine()
    signals = 1 - noise.diagonal() / products.diagonal()
    if signals[1] <= 0:
        return Cosine()
    value = float(_estimate(products, noise))

    # Repeat that where the truth is known: take r for it, and flip the groups' deviations.
    sums = (weights @ moments.group_sums[:, used]).swapaxes(0, 1)
    means = sums.sum(1, keepdims=True) / n
    deviations = (sums - counts[:, None] * means) / math.sqrt(n**2 - counts @ counts)
    means *= np.sqrt(signals.clip(0))[:, None, None]
    pairs, flat = (means + _SIGNS @ deviations).swapaxes(0, 1), deviations.reshape(2, -1)
    found = _estimate(pairs @ pairs.swapaxes(1, 2), flat @ flat.T)
    owns, truth = pairs[:, 0], means[1, 0]
    errors = found - owns @ truth / np.linalg.norm(owns, axis=1) / np.linalg.norm(truth)
    return Cosine(value, WIDENING * math.sqrt(np.mean(np.square(errors))))


def _estimate(products: Array, noise: Array) -> Array:
    """From the inner products [..., 2, 2] of g and r, and the part of them that is noise."""
    true, length = products - noise, np.sqrt(products[..., 0, 0])
    own = np.sqrt(true[..., 0, 0].clip(0))
    along = true[..., 0, 1] / np.sqrt(true[..., 1, 1].clip(1e-12 * products[..., 1, 1]))
    bounded: Array = along.clip(-own, own) / length
    return bounded
