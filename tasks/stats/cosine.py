"""The cosine between an estimate and the true gradient, of which only a noisy copy is known."""

import numpy as np
from scipy.linalg import hadamard

from .bias import noise_of_square
from .covariance import Array
from .moments import GROUPS, Moments

# Balanced signs for the groups. Each row gives an error that the batch could as well have had.
_SIGNS = np.vstack([hadamard(GROUPS)[1:], -hadamard(GROUPS)[1:]])
_MEAN_AND_SIGNS = np.hstack([np.ones((len(_SIGNS), 1)), _SIGNS])
FEWEST_GROUPS = 8
# The flips leave out the error of the variances, and near 1 the errors are skewed.
WIDENING, FALSE_SIGNAL = 1.35, 2.0


def true_cosines(moments: Moments, mixes: Array, reference: int) -> Array:
    """[mix, 2]: the cosine and its standard error, for the weights [mix, estimator].

    For the mean g of such a sum of the estimators, and the unbiased mean r, it is

    (g·r - Cov(g, r) / n) / (‖g‖ sqrt(‖r‖² - Var(r) / n))

    The corrections take out the noise that the two share, and that which lengthens r. It is held
    within ±sqrt(1 - Var(g) / (n ‖g‖²)), the share of g's length that is not noise.
    """
    running, n, counts = moments.running, moments.running.count, moments.group_sizes
    weights = np.stack([mixes, np.zeros_like(mixes)], 1)  # [mix, g or r, estimator]
    weights[:, 1, reference] = 1
    products = weights @ (running.mean @ running.mean.T) @ weights.swapaxes(1, 2)
    noise = weights @ running.covariance @ weights.swapaxes(1, 2) / n
    signals = 1 - (noise / products).diagonal(0, 1, 2)

    # Repeat that where the truth is known: take r for it, and flip the groups' deviations.
    scales = np.full((*signals.shape, 1 + GROUPS), (n**2 - counts @ counts) ** -0.5)
    scales[..., 0] = np.sqrt(signals.clip(0))
    gram = moments.term_products(weights[:, :, None], weights[:, None])
    gram *= scales[:, :, None, :, None] * scales[:, None, :, None, :]
    flipped = np.einsum("...st,st->s...", _MEAN_AND_SIGNS @ gram, _MEAN_AND_SIGNS)
    lengths = np.sqrt(flipped[..., 0, 0]) * np.sqrt(gram[:, 1, 1, 0, 0])
    exact = _MEAN_AND_SIGNS @ gram[:, 0, 1, :, 0].T / lengths
    errors = _estimate(flipped, gram[..., 1:, 1:].trace(0, 3, 4))[0] - exact

    # The flips cannot show what the bound cut off, nor that r may be all noise.
    value, unbounded = _estimate(products, noise)
    # Noise that lies in few directions passes for a signal more easily.
    along = noise_of_square(moments, moments.term_products(*weights[[0, 0], 1]), n * noise[0, 1, 1])
    false = np.maximum((1 - signals[:, 1]) / 2, FALSE_SIGNAL * along / products[:, 1, 1])
    # Against such an r, the cosine could be anything up to the bound.
    doubts = np.hypot(unbounded.clip(-1, 1) - value, np.sqrt(signals[:, 0].clip(0)) * false)
    found = [value, np.hypot(WIDENING * np.sqrt(np.square(errors).mean(0)), doubts)]
    known = (products[:, 0, 0] > 0) & (signals[:, 1] > 0)
    return np.where(known & (np.count_nonzero(counts) >= FEWEST_GROUPS), found, np.nan).T


def _estimate(products: Array, noise: Array) -> tuple[Array, Array]:
    """From the inner products [..., 2, 2] of g and r, and the part of them that is noise.

    With the bound, and without it.
    """
    true, length = products - noise, np.sqrt(products[..., 0, 0])
    own = np.sqrt(true[..., 0, 0].clip(0))
    along = true[..., 0, 1] / np.sqrt(true[..., 1, 1].clip(1e-12 * products[..., 1, 1]))
    return along.clip(-own, own) / length, along / length
