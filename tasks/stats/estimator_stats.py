"""What one batch shows of one estimator."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .bias import DETECTABLE, can_test, measure_contrast, noise_of_square
from .covariance import Array
from .moments import Moments

# Ties and zeros make the ratios between the largest values meaningless beyond this.
STEEPEST_TAIL = 3.0
_NORMS = {"norm_median": 0.5, "norm_p90": 0.9, "norm_p99": 0.99, "norm_max": 1.0}


@dataclass(frozen=True)
class Clipping:
    """The fields are result variables."""

    clipped_gradient: Array | float = math.nan
    clipped_variance: float = math.nan
    clip_bias_squared: float = math.nan
    clip_bias_squared_se: float = math.nan
    clip_fraction: float = math.nan


@dataclass(frozen=True)
class EstimatorStats:
    """All fields but the last are result variables."""

    gradient: Array | float = math.nan
    gradient_norm: float = math.nan
    gradient_detectable: float = math.nan
    variance: float = math.nan
    variance_scatter: float = math.nan
    variance_by_tensor: Array | float = math.nan
    alpha: float = math.nan
    alpha_se: float = math.nan
    nonfinite: int = 0
    estimator_note: str = ""
    norm_median: float = math.nan
    norm_p90: float = math.nan
    norm_p99: float = math.nan
    norm_max: float = math.nan
    tail_share: float = math.nan
    tail_index: float = math.nan
    bias_squared_by_estimator: float = math.nan
    bias_detectable_by_estimator: float = math.nan
    true_cosine: float = math.nan
    true_cosine_se: float = math.nan
    clipping: Clipping = Clipping()

    def only_the_mean(self, reason: str) -> "EstimatorStats":
        """Where trajectories are coupled, their scatter is not that of the estimate."""
        note = self.estimator_note or f"only its mean is known, since {reason}"
        return EstimatorStats(
            self.gradient, self.gradient_norm, alpha=self.alpha, estimator_note=note
        )


def describe(moments: Moments, mixes: Array) -> list[EstimatorStats]:
    """The mean, variance and tails of the estimators' sums with the weights [mix, estimator]."""
    running, n = moments.running, moments.running.count
    gradients = mixes @ running.mean
    by_tensor = _quadratic(running.comoment, mixes) / (n - 1)
    variances = by_tensor.sum(1)
    deviations = np.sort(_quadratic(moments.deviations, mixes))
    totals = deviations.sum(1, keepdims=True)
    shares = deviations / np.where(totals > 0, totals, 1.0)
    noises = noise_of_square(moments, moments.term_products(mixes, mixes), variances)
    noises += 0 if can_test(moments) else math.inf
    # As `np.quantile` gives them, in a quarter of its time.
    ranks, squares = np.multiply([*_NORMS.values()], n - 1), _quadratic(moments.products, mixes)
    norms = np.array([np.interp(ranks, np.arange(n), x) for x in np.sqrt(np.sort(squares))]).T
    columns = {
        "gradient": gradients,
        "gradient_norm": np.linalg.norm(gradients, axis=1),
        "gradient_detectable": DETECTABLE * noises,
        "variance": variances,
        "variance_scatter": shares.std(1, ddof=1) * math.sqrt(n),
        "variance_by_tensor": by_tensor,
        "tail_share": shares[:, -math.ceil(n / 100) :].sum(1),
        "tail_index": _tail_index(deviations),
        **dict(zip(_NORMS, norms, strict=True)),
    }
    return [EstimatorStats(**{key: x[k] for key, x in columns.items()}) for k in range(len(mixes))]


def _tail_index(ordered: Array) -> Array:
    """Hill's, for each row: the mean log ratio of the largest values to the next."""
    n = ordered.shape[1]
    top = max(int(min(n / 3, 2 * math.sqrt(n))), 1)
    ratios = ordered[:, -top:] / ordered[:, -top - 1, None]
    index: Array = np.log(np.where(np.isnan(ratios), 1.0, ratios)).mean(1)
    return np.minimum(index, STEEPEST_TAIL)


def describe_clipping(
    moments: Moments, mix: Array, limit: float, unbiased: Sequence[Array]
) -> Clipping:
    """The second half of the moments holds the clipped gradients. They mix by the same weights.

    Their bias is measured against the mix in `unbiased` that shows it most sharply.
    """
    running, used = moments.running, np.flatnonzero(mix)
    clipped = np.roll(mix, len(mix) // 2)

    def variance(weights: Array) -> float:
        return max(float(weights @ running.covariance @ weights), 0.0)

    contrast = min((clipped - x for x in unbiased), key=variance, default=None)
    bias = None if contrast is None else measure_contrast(moments, contrast, 0.0)
    return Clipping(
        clipped @ running.mean,
        variance(clipped),
        max(bias.squared, 0.0) if bias else math.nan,
        bias.se if bias else math.nan,
        float((moments.products[:, used, used] > limit**2).any(1).mean()),
    )


def _quadratic(forms: Array, mixes: Array) -> Array:
    """[mix, form]: mix' F mix for each form F."""
    squares = (mixes[:, :, None] * mixes[:, None]).reshape(len(mixes), -1)
    return np.maximum(squares @ forms.reshape(len(forms), -1).T, 0.0)
