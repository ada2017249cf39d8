"""Each estimator's gradient, variance and error, from the merged blocks."""

import math
from dataclasses import replace

import numpy as np

from ..spec.remedies import is_label
from ..spec.settings import Settings
from ..stats.bias import LEVEL, Bias, measure_bias
from ..stats.cosine import true_cosine
from ..stats.estimator_stats import EstimatorStats, describe, describe_clipping
from ..stats.gradient_stats import GradientStats
from ..stats.mixing import Jackknife
from ..stats.moments import Moments, pooled
from .protocol import Mixture
from .selection import Selection, parts_of

_NO_BIAS = Bias(0.0, 0.0, 1.0, 0.0)


class Evaluation:
    """Shares the work between estimators. `precision` is one gradient's relative rounding error."""

    def __init__(
        self, stats: GradientStats, selection: Selection, settings: Settings, precision: float
    ) -> None:
        self.stats, self.selection, self.settings = stats, selection, settings
        self.precision, self.capabilities = precision, stats.capabilities
        self.index = {name: k for k, name in enumerate(stats.estimators)}
        self._moments: dict[tuple[str, ...], Moments | None] = {}
        self._biases: dict[str, Bias | None] = {}
        self._jackknives: dict[str, Jackknife] = {}
        unbiased = [name for name in self.index if self._is_unbiased(name) and self.moments(name)]
        self.reference = min(unbiased, key=self._variance_of, default=None)
        """The unbiased estimator with the least variance, against which bias is measured."""

    def of(self, name: str) -> EstimatorStats:
        estimator = self.selection.get(name, self.capabilities)
        parts, total = parts_of(estimator), self.settings.trajectories
        reasons = [estimator.skip_reason(self.capabilities), *map(self.stats.declined.get, parts)]
        if reason := next(filter(None, reasons), ""):
            return EstimatorStats(estimator_note=reason)
        if not self.index.keys() >= set(parts):
            return EstimatorStats(estimator_note=f"it needs {', '.join(parts)}")
        if (moments := self.moments(*parts)) is None:
            found = pooled(self.stats.moments, [self.index[part] for part in parts])
            return EstimatorStats(
                estimator_note="fewer than 2 trajectories have a finite gradient",
                nonfinite=total - (found.running.count if found else 0),
            )

        mix, n = np.zeros(len(moments.running.mean)), moments.running.count
        if isinstance(estimator, Mixture):
            jackknife = self._jackknife(estimator.base, moments)
            weight = jackknife.weight(estimator.weight)
            alpha, alpha_se = weight.value, weight.se
            mix[jackknife.both] = 1 - alpha, alpha
            biased, share = "pathwise", alpha**2
            optimism = jackknife.optimism(weight, self.index[self.reference or estimator.base])
        else:
            mix[self.index[estimator.name]] = 1
            alpha, alpha_se = self._fixed_alpha(estimator.name)
            biased, share, optimism = estimator.name, float(not estimator.unbiased), 0.0

        stats = replace(describe(moments, mix), alpha=alpha, alpha_se=alpha_se, nonfinite=total - n)
        if bias := self.bias(biased) if share else _NO_BIAS:
            mse = stats.variance / n + max(share * bias.squared + optimism, 0.0)
            stats = replace(
                stats, mse=mse, mse_se=math.hypot(stats.variance_se / n, share * bias.se)
            )
        paired = self.moments(*sorted({*parts, self.reference})) if self.reference else None
        references = []
        if paired and self.reference:
            k = self.index[self.reference]
            cosine = true_cosine(paired, mix, k)
            stats = replace(
                stats, true_cosine=cosine.value, true_cosine_se=cosine.se, cosine_rank=cosine.rank
            )
            references = [np.eye(len(mix))[k]]
        if self.settings.clip is not None:
            # A damped estimator is biased by design, whether or not this batch shows it.
            sound = bias is not None and bias.pvalue >= LEVEL and not is_label(biased)
            unbiased = references + [mix] * (sound or not share)
            clipping = describe_clipping(paired or moments, mix, self.settings.clip, unbiased)
            stats = replace(stats, clipping=clipping)
        return stats

    def covariance(self) -> float:
        """The trace of the cross-covariance of score and pathwise."""
        missing = self.capabilities.no_pathwise or self.capabilities.no_score
        if missing or (moments := self.moments("pathwise", "score")) is None:
            return math.nan
        return float(moments.running.covariance[self.index["score"], self.index["pathwise"]])

    def moments(self, *names: str) -> Moments | None:
        """On the trajectories where all these estimators are finite, if there are 2 or more."""
        if names not in self._moments and self.index.keys() >= set(names):
            found = pooled(self.stats.moments, [self.index[name] for name in names])
            self._moments[names] = found if found and found.running.count > 1 else None
        return self._moments.get(names)

    def bias(self, name: str) -> Bias | None:
        if self.reference is None or (name == "pathwise" and self.capabilities.no_pathwise):
            return None
        if name not in self._biases and (moments := self.moments(*sorted([name, self.reference]))):
            pair = self.index[name], self.index[self.reference]
            self._biases[name] = measure_bias(moments, *pair, self.precision)
        return self._biases.get(name)

    def _jackknife(self, base: str, moments: Moments) -> Jackknife:
        if base not in self._jackknives:
            gamma = self.settings.aobg_gamma
            self._jackknives[base] = Jackknife(self.stats, moments, self.index[base], gamma)
        return self._jackknives[base]

    def _is_unbiased(self, name: str) -> bool:
        estimator = self.selection.known[self.selection.name_of(name)]
        usable = not self.capabilities.no_score and name not in self.stats.declined
        return usable and not isinstance(estimator, Mixture) and estimator.unbiased

    def _variance_of(self, name: str) -> float:
        moments, k = self.moments(name), self.index[name]
        return math.inf if moments is None else float(moments.running.covariance[k, k])

    def _fixed_alpha(self, name: str) -> tuple[float, float]:
        """The mean over blocks and its standard error, for an estimator that mixes step by step."""
        alphas = np.array(self.stats.alphas.get(name, ()))
        if not len(alphas):
            known = {"pathwise": 1.0, "score": 0.0, "score_cv": 0.0}
            return (known[name], 0.0) if name in known else (math.nan, math.nan)
        se = alphas.std(ddof=1) / math.sqrt(len(alphas)) if len(alphas) > 1 else math.nan
        return alphas.mean(), se
