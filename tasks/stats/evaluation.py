"""Each estimator's gradient, variance and error, from the merged blocks."""

import math
from dataclasses import replace

import numpy as np

from ..spec.capabilities import Capabilities
from ..spec.remedies import is_label
from .bias import LEVEL, Bias, measure_bias
from .cosine import true_cosine
from .estimator_stats import EstimatorStats, describe, describe_clipping
from .gradient_stats import GradientStats
from .mixing import Jackknife
from .moments import Moments, pooled
from .recipes import Question, Recipe

_NO_BIAS = Bias(0.0, 0.0, 1.0, 0.0)


class Evaluation:
    """Shares the work between estimators."""

    def __init__(
        self, stats: GradientStats, capabilities: Capabilities, question: Question
    ) -> None:
        self.stats, self.capabilities, self.recipes = stats, capabilities, question.recipes
        self.settings, self.precision = question.settings, question.precision
        self.index = {name: k for k, name in enumerate(stats.estimators)}
        self._moments: dict[tuple[str, ...], Moments | None] = {}
        self._biases: dict[str, Bias | None] = {}
        self._jackknives: dict[str, Jackknife] = {}
        unbiased = [name for name in self.index if self._is_unbiased(name) and self.moments(name)]
        self.reference = min(unbiased, key=self._rank_as_reference, default=None)
        """The unbiased estimator with the least variance, against which bias is measured."""

    def recipe(self, name: str) -> Recipe:
        """Leaving out the trajectories on which pathwise is not finite would bias a mixture. Its
        variance is infinite there, so the mixture becomes its unbiased part."""
        recipe = self.recipes.recipe(name, self.capabilities)
        usable = recipe.weight and not recipe.skip_reason and self.index.keys() >= {*recipe.parts}
        if not usable or (whole := self._count("score")) == self._count(*recipe.parts):
            return recipe
        base = recipe.base if self._count(recipe.base) >= whole else "score"
        base = base if self.moments("pathwise") else "score"
        return self.recipes.recipe(base, self.capabilities)

    def of(self, name: str) -> EstimatorStats:
        recipe, total = self.recipe(name), self.stats.count
        parts = recipe.parts
        reasons = [recipe.skip_reason, *map(self.stats.declined.get, parts)]
        if reason := next(filter(None, reasons), ""):
            return EstimatorStats(estimator_note=reason)
        if not self.index.keys() >= set(parts):
            return EstimatorStats(estimator_note=f"it needs {', '.join(parts)}")
        if (moments := self.moments(*parts)) is None:
            note = "fewer than 2 trajectories have a finite gradient"
            return EstimatorStats(estimator_note=note, nonfinite=total - self._count(*parts))

        mix, n = np.zeros(len(moments.running.mean)), moments.running.count
        if recipe.weight:
            jackknife = self._jackknife(recipe.base, moments)
            weight = jackknife.weight(recipe.weight)
            alpha, alpha_se = weight.value, weight.se
            mix[jackknife.both] = 1 - alpha, alpha
            biased, share = "pathwise", alpha**2
            optimism = jackknife.optimism(weight, self.index[self.reference or recipe.base])
        else:
            mix[self.index[recipe.base]] = 1
            alpha, alpha_se = self._fixed_alpha(recipe.base)
            biased, share, optimism = recipe.base, float(not recipe.unbiased), 0.0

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

    def optimism(self, name: str, estimate: EstimatorStats) -> float:
        """How much steeper the pathwise slope along an estimate looks on the noise that made it:
        the covariance of the two, over the estimate's norm."""
        recipe = self.recipe(name)
        shares = {recipe.base: 1.0}
        if recipe.weight:
            shares = {recipe.base: 1 - estimate.alpha, "pathwise": estimate.alpha}
        if (moments := self.moments(*sorted({*shares, "pathwise"}))) is None:
            return math.nan
        with_pathwise = moments.running.covariance[self.index["pathwise"]]
        covariance = sum(share * with_pathwise[self.index[x]] for x, share in shares.items())
        return float(covariance / moments.running.count / estimate.gradient_norm)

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

    def _count(self, *names: str) -> int:
        """Of the trajectories on which all these estimators are finite."""
        parts = self.stats.moments.items()
        return sum(x.running.count for mask, x in parts if all(mask[self.index[k]] for k in names))

    def _is_unbiased(self, name: str) -> bool:
        recipe = self.recipes.recipe(name, self.capabilities)
        unusable = self.capabilities.no_score or recipe.skip_reason or name in self.stats.declined
        return recipe.unbiased and not unusable

    def _rank_as_reference(self, name: str) -> tuple[int, float]:
        moments, k = self.moments(name), self.index[name]
        assert moments is not None
        return -moments.running.count, float(moments.running.covariance[k, k])

    def _fixed_alpha(self, name: str) -> tuple[float, float]:
        """The mean over blocks and its standard error, for an estimator that mixes step by step."""
        alphas = np.array(self.stats.alphas.get(name, ()))
        if not len(alphas):
            known = {"pathwise": 1.0, "score": 0.0, "score_cv": 0.0}
            return (known[name], 0.0) if name in known else (math.nan, math.nan)
        se = alphas.std(ddof=1) / math.sqrt(len(alphas)) if len(alphas) > 1 else math.nan
        return alphas.mean(), se
