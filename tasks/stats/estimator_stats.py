"""What one batch shows of one estimator."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .bias import measure_contrast
from .covariance import Array
from .moments import Moments

# Ties and zeros make the ratios between the largest values meaningless beyond this.
STEEPEST_TAIL = 3.0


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


def describe(moments: Moments, mix: Array) -> EstimatorStats:
    """The mean, variance and tails of the estimators' sum with the weights `mix`."""
    running, n = moments.running, moments.running.count
    gradient = mix @ running.mean
    by_tensor = _quadratic(running.comoment, mix) / (n - 1)
    variance = float(by_tensor.sum())
    deviations = np.sort(_quadratic(moments.deviations, mix))
    shares = deviations / deviations.sum() if deviations.any() else deviations
    top = math.ceil(n / 100)
    norms = np.quantile(np.sqrt(_quadratic(moments.products, mix)), [0.5, 0.9, 0.99, 1.0])
    return EstimatorStats(
        gradient=gradient,
        gradient_norm=float(np.linalg.norm(gradient)),
        gradient_detectable=measure_contrast(moments, mix, 0.0).detectable,
        variance=variance,
        variance_scatter=float(shares.std(ddof=1)) * math.sqrt(n),
        variance_by_tensor=by_tensor,
        norm_median=norms[0],
        norm_p90=norms[1],
        norm_p99=norms[2],
        norm_max=norms[3],
        tail_share=float(shares[-top:].sum()),
        tail_index=_tail_index(deviations),
    )


def _tail_index(ordered: Array) -> float:
    """Hill's: the mean log ratio of the largest values to the next."""
    top = max(int(min(len(ordered) / 3, 2 * math.sqrt(len(ordered)))), 1)
    ratios = ordered[-top:] / ordered[-top - 1]
    return min(float(np.log(np.where(np.isnan(ratios), 1.0, ratios)).mean()), STEEPEST_TAIL)


def describe_clipping(
    moments: Moments, mix: Array, limit: float, unbiased: Sequence[Array]
) -> Clipping:
    """The second half of the moments holds the clipped gradients. They mix by the same weights.

    Their bias is measured against the mix in `unbiased` that shows it most sharply.
    """
    running, used = moments.running, np.flatnonzero(mix)
    clipped = np.roll(mix, len(mix) // 2)

    def variance(weights: Array) -> float:
        return float(_quadratic(running.covariance[None], weights)[0])

    contrast = min((clipped - x for x in unbiased), key=variance, default=None)
    bias = None if contrast is None else measure_contrast(moments, contrast, 0.0)
    return Clipping(
        clipped @ running.mean,
        variance(clipped),
        max(bias.squared, 0.0) if bias else math.nan,
        bias.se if bias else math.nan,
        float((moments.products[:, used, used] > limit**2).any(1).mean()),
    )


def _quadratic(forms: Array, mix: Array) -> Array:
    """mix' F mix for each form F. Only the estimators in the mix take part."""
    used = np.flatnonzero(mix)
    values: Array = np.maximum(forms[:, used[:, None], used] @ mix[used] @ mix[used], 0.0)
    return values
