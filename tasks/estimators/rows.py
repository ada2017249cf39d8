"""Everything that is reported for one estimator."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import numpy as np

from ..per_sample.accumulator import Moments, pooled
from ..spec.settings import Settings
from ..stats.bias import Bias, measure_bias
from ..stats.covariance import Array
from ..stats.mixing import Mixture
from .block import GradientStats
from .rules import UNBIASED, rule_for

FEW = 5

Method = TypeVar("Method", bound=Callable[..., Any])


@dataclass(frozen=True)
class Row:
    """`values` holds result variables. The ones that it lacks are NaN."""

    values: dict[str, Any]
    few_share: float = 0.0
    """The share of the variance in the top `FEW` trajectories, or the top 1% if that is fewer."""

    def __getitem__(self, name: str) -> float:
        return float(self.values.get(name, math.nan))


def _once(method: Method) -> Method:
    """`functools.cache` would keep the rollouts alive, for good or until the collector runs."""

    def call(self: "Rows", *names: str) -> Any:
        if (method, names) not in self.known:
            self.known[method, names] = method(self, *names)
        return self.known[method, names]

    return cast(Method, call)


class Rows:
    """Evaluates estimators on merged rollouts, sharing the work between them."""

    def __init__(self, rollouts: GradientStats, settings: Settings, precision: float) -> None:
        self.rollouts, self.settings, self.precision = rollouts, settings, precision
        self.channels = rollouts.channels
        self.known: dict[Any, Any] = {}
        unbiased = [name for name in UNBIASED if name in self.channels and self.moments(name)]
        unbiased = [] if rollouts.capabilities.no_score else unbiased
        self.reference = min(unbiased, key=self._variance_of, default=None)
        """The unbiased channel with the least variance, against which bias is measured."""

    @_once
    def row(self, name: str) -> Row:
        rule = rule_for(name, self.rollouts.capabilities)
        if skip_reason := rule.skip_reason(self.rollouts.capabilities):
            return Row({"estimator_note": skip_reason, "nonfinite": 0})
        moments = self.moments(*sorted(rule.channels))
        if moments is None:
            note = "fewer than 2 trajectories have a finite gradient"
            found = pooled(self.rollouts.moments, [self.channels.index(c) for c in rule.channels])
            count = found.spread.count if found else 0
            return Row({"estimator_note": note, "nonfinite": self.settings.trajectories - count})

        mix = np.zeros(len(moments.spread.mean))
        if rule.weight is None:
            mix[self.channels.index(rule.channel)] = 1
            alpha, alpha_se = self._fixed_weight(rule.channel)
            biased, share, optimism = rule.channel, float(rule.channel not in UNBIASED), 0.0
        else:
            mixture = self.mixture(rule.channel)
            weight = mixture.weight(rule.weight)
            alpha, alpha_se = weight.value, weight.se
            mix[mixture.both] = 1 - alpha, alpha
            biased, share = "pathwise", alpha**2
            optimism = mixture.optimism(weight, self.channels.index(self.reference or rule.channel))

        values, few_share = _describe(moments, mix)
        n = moments.spread.count
        values |= {
            "alpha": alpha,
            "alpha_se": alpha_se,
            "nonfinite": self.settings.trajectories - n,
        }
        bias = self.bias(biased) if share else Bias(0.0, 0.0, 1.0, 0.0)
        if bias is not None:
            values["mse"] = values["variance"] / n + max(share * bias.squared + optimism, 0.0)
            values["mse_se"] = math.hypot(values["variance_se"] / n, share * bias.se)
        if self.settings.clip is not None:
            values |= _clipping(moments, mix, self.settings.clip)
        return Row(values, few_share)

    def computed(self, name: str) -> bool:
        return rule_for(name, self.rollouts.capabilities).channels <= set(self.channels)

    def covariance(self) -> float:
        capabilities = self.rollouts.capabilities
        moments = (
            None
            if capabilities.no_pathwise or capabilities.no_score
            else self.moments("pathwise", "score")
        )
        if moments is None:
            return math.nan
        i, j = (self.channels.index(name) for name in ("score", "pathwise"))
        return float(moments.spread.covariance[i, j])

    @_once
    def moments(self, *names: str) -> Moments | None:
        if not set(names) <= set(self.channels):
            return None
        moments = pooled(self.rollouts.moments, [self.channels.index(name) for name in names])
        return moments if moments and moments.spread.count > 1 else None

    @_once
    def mixture(self, base: str) -> Mixture:
        moments = self.moments(*sorted({base, "score", "pathwise"}))
        assert moments is not None
        return Mixture(self.rollouts, moments, self.channels.index(base), self.settings.aobg_gamma)

    @_once
    def bias(self, name: str) -> Bias | None:
        if self.reference is None or self.rollouts.capabilities.no_pathwise:
            return None
        moments = self.moments(*sorted([name, self.reference]))
        if moments is None:
            return None
        channel, reference = self.channels.index(name), self.channels.index(self.reference)
        return measure_bias(moments, channel, reference, self.precision)

    def _variance_of(self, name: str) -> float:
        moments, k = self.moments(name), self.channels.index(name)
        return math.inf if moments is None else float(moments.spread.covariance[k, k])

    def _fixed_weight(self, channel: str) -> tuple[float, float]:
        weights = np.array(self.rollouts.step_weights.get(channel, ()))
        if not len(weights):
            return float(channel == "pathwise"), 0.0
        several = len(weights) > 1
        return weights.mean(), weights.std(ddof=1) / math.sqrt(
            len(weights)
        ) if several else math.nan


def _quadratic(forms: Array, mix: Array) -> Array:
    """mix' F mix for each form F. Only the channels in the mix take part."""
    used = np.flatnonzero(mix)
    values: Array = np.maximum(forms[:, used[:, None], used] @ mix[used] @ mix[used], 0.0)
    return values


def _describe(moments: Moments, mix: Array) -> tuple[dict[str, Any], float]:
    spread, n = moments.spread, moments.spread.count
    gradient = mix @ spread.mean
    by_tensor = _quadratic(spread.comoment, mix) / (n - 1)
    variance = float(by_tensor.sum())
    deviations = np.sort(_quadratic(moments.deviations, mix))
    shares = deviations / deviations.sum() if deviations.any() else deviations
    top = math.ceil(n / 100)
    norms = np.quantile(np.sqrt(_quadratic(moments.products, mix)), [0.5, 0.9, 0.99, 1.0])
    return {
        "gradient": gradient,
        "gradient_norm": float(np.linalg.norm(gradient)),
        "variance": variance,
        "variance_se": variance * float(shares.std(ddof=1)) * math.sqrt(n),
        "variance_by_tensor": by_tensor,
        "tail_share": float(shares[-top:].sum()),
        **dict(zip(("norm_median", "norm_p90", "norm_p99", "norm_max"), norms, strict=True)),
    }, float(shares[-min(top, FEW) :].sum())


def _clipping(moments: Moments, mix: Array, limit: float) -> dict[str, Any]:
    """The second half of the channels holds the clipped gradients. They mix by the same weight."""
    spread, used = moments.spread, np.flatnonzero(mix)
    clipped = np.roll(mix, len(mix) // 2)
    variance, removed = (
        float(_quadratic(spread.covariance[None], weights)[0])
        for weights in (clipped, mix - clipped)
    )
    shift = float(np.square((mix - clipped) @ spread.mean).sum())
    return {
        "clipped_gradient": clipped @ spread.mean,
        "clipped_variance": variance,
        "clip_bias_squared": max(shift - removed / spread.count, 0.0),
        "clip_fraction": float((moments.products[:, used, used] > limit**2).any(1).mean()),
    }
