"""Each estimator's gradient, variance and bias, from the merged blocks."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..spec.remedies import is_label
from .belief import believed_bias
from .bias import LEVEL, UNMEASURED, SquaredMean, measure_bias
from .cosine import true_cosines
from .covariance import Array
from .estimator_stats import EstimatorStats, describe, describe_clipping
from .evidence import Evidence
from .gradient_stats import GradientStats
from .mixing import Jackknife
from .moments import FiniteMask, Moments, pooled
from .recipes import Question, Recipe
from .tails import scaled_unevenness, wildness_of
from .verdict import ALARM

_NO_BIAS = SquaredMean(0.0, 0.0, 1.0, 0.0)
# A bias below this many times the detectable one will go unseen in some other batch.
ALWAYS_SEEN = 8.0


class _Mix(NamedTuple):
    """An estimator as a sum of those that the blocks computed."""

    weights: Array
    alpha: float
    alpha_se: float
    bias_squared: float
    bias_detectable: float
    seems_unbiased: bool


class Evaluation:
    """Shares the work between estimators."""

    def __init__(self, stats: GradientStats, evidence: Evidence, question: Question) -> None:
        self.stats, self.evidence, self.recipes = stats, evidence, question.recipes
        self.capabilities = evidence.narrowed(stats.capabilities)
        self.settings, self.precision = question.settings, question.precision
        self.index = {name: k for k, name in enumerate(stats.estimators)}
        self._moments: dict[tuple[FiniteMask, ...], Moments | None] = {}
        self._biases: dict[str, SquaredMean | None] = {}
        self._jackknives: dict[tuple[str, bool], Jackknife] = {}
        unbiased = [name for name in self.index if self._is_unbiased(name) and self.moments(name)]
        self.reference = min(unbiased, key=self._rank_as_reference, default=None)
        """The unbiased estimator with the least variance, against which bias is measured."""
        self.pathwise_bias = self.bias("pathwise")
        self.believed_bias = self._believed()
        if evidence.smooth and self._pathwise_holds():
            self._biases = {"pathwise": _NO_BIAS}
            self.reference = min(str(self.reference), "pathwise", key=self._rank_as_reference)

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

    def of(self, names: Sequence[str]) -> dict[str, EstimatorStats]:
        found, together = {}, defaultdict(list)
        for name in names:
            recipe = self.recipe(name)
            found[name] = self._why_none(recipe)
            if not found[name].estimator_note:
                together[self._masks(*recipe.parts)].append(name)
        for alike in together.values():
            found |= zip(alike, self._described(list(map(self.recipe, alike))), strict=True)
        return found

    def _why_none(self, recipe: Recipe) -> EstimatorStats:
        parts = recipe.parts
        reasons = [recipe.skip_reason, *map(self.stats.declined.get, parts)]
        if reason := next(filter(None, reasons), ""):
            return EstimatorStats(estimator_note=reason)
        if not self.index.keys() >= set(parts):
            return EstimatorStats(estimator_note=f"it needs {', '.join(parts)}")
        note = "" if self.moments(*parts) else "fewer than 2 trajectories have a finite gradient"
        return EstimatorStats(estimator_note=note, nonfinite=self.stats.count - self._count(*parts))

    def _described(self, recipes: list[Recipe]) -> Iterator[EstimatorStats]:
        """Of estimators that are finite on the same trajectories, in one pass over the moments."""
        parts, reference = recipes[0].parts, self.reference
        moments, paired = self.moments(*parts), reference and self.moments(*parts, reference)
        assert moments is not None
        mixes = [self._mix(recipe, moments) for recipe in recipes]
        weights = np.array([mix.weights for mix in mixes])
        cosines, references = np.full((len(mixes), 2), np.nan), []
        if paired and reference:
            cosines = true_cosines(paired, weights, self.index[reference])
            references = [np.eye(weights.shape[1])[self.index[reference]]]
        for mix, stats, cosine in zip(mixes, describe(moments, weights), cosines, strict=True):
            clipping = stats.clipping
            if (limit := self.settings.clip) is not None:
                unbiased = references + [mix.weights] * mix.seems_unbiased
                clipping = describe_clipping(paired or moments, mix.weights, limit, unbiased)
            yield replace(
                stats,
                alpha=mix.alpha,
                alpha_se=mix.alpha_se,
                nonfinite=self.stats.count - moments.running.count,
                bias_squared_by_estimator=mix.bias_squared,
                bias_detectable_by_estimator=mix.bias_detectable,
                true_cosine=cosine[0],
                true_cosine_se=cosine[1],
                clipping=clipping,
            )

    def _mix(self, recipe: Recipe, moments: Moments) -> _Mix:
        weights = np.zeros(len(moments.running.mean))
        elsewhere = 0.0  # The squared bias that a mixture would take on in a batch that hid it.
        if recipe.weight:
            jackknife = self._jackknife(recipe, moments)
            alpha, alpha_se = jackknife.weight(recipe.weight)
            weights = np.array([1 - alpha, alpha]) @ jackknife.both
            biased, share = "pathwise", alpha**2
            if (own := self.bias("pathwise")) and own.squared < ALWAYS_SEEN * own.detectable:
                unspent = max(jackknife.boldest(recipe.weight) ** 2 - share, 0.0)
                elsewhere = unspent and unspent * own.detectable
        else:
            weights[self.index[recipe.base]] = 1
            alpha, alpha_se = self._fixed_alpha(recipe.base)
            biased, share = recipe.base, float(not recipe.unbiased)
        bias = (self.bias(biased) if share else _NO_BIAS) or UNMEASURED
        # A damped estimator is biased by design, whether or not this batch shows it.
        sound = not share or (bias.pvalue >= LEVEL and not is_label(biased))
        detectable = share * bias.detectable + elsewhere
        return _Mix(weights, alpha, alpha_se, share * bias.squared, detectable, sound)

    def covariance(self) -> float:
        """The trace of the cross-covariance of score and pathwise."""
        missing = self.capabilities.no_pathwise or self.capabilities.no_score
        if missing or (moments := self.moments("pathwise", "score")) is None:
            return math.nan
        return float(moments.running.covariance[self.index["score"], self.index["pathwise"]])

    def shares(self, name: str, estimate: EstimatorStats) -> dict[str, float]:
        """The weights of the estimators that it is made of."""
        recipe = self.recipe(name)
        if recipe.weight and (moments := self.moments(*recipe.parts)):
            both, alpha = self._jackknife(recipe, moments).both, estimate.alpha
            weights = np.array([1 - alpha, alpha]) @ both
            return {part: float(weights[self.index[part]]) for part in recipe.parts}
        return {recipe.base: 1.0}

    def lost_by_pathwise(self) -> int:
        compared = self.stats.compares_pathwise and not self.capabilities.no_pathwise
        return self._count("score") - self._count("score", "pathwise") if compared else 0

    def moments(self, *names: str) -> Moments | None:
        """On the trajectories where all these estimators are finite, if there are 2 or more."""
        if not self.index.keys() >= set(names) or self._count(*names) < 2:
            return None
        if (masks := self._masks(*names)) not in self._moments:
            self._moments[masks] = pooled(self.stats.moments, [self.index[name] for name in names])
        return self._moments[masks]

    def bias(self, name: str) -> SquaredMean | None:
        if self.reference is None or (name == "pathwise" and self.capabilities.no_pathwise):
            return None
        if name not in self._biases and (moments := self.moments(name, self.reference)):
            pair = self.index[name], self.index[self.reference]
            self._biases[name] = measure_bias(moments, *pair, self.precision)
        return self._biases.get(name)

    def _believed(self) -> float:
        own, moments = self.pathwise_bias, self.moments("pathwise", str(self.reference))
        if own is None or moments is None:
            return 0.0
        pathwise, reference = self.index["pathwise"], self.index[str(self.reference)]
        places = pathwise, reference, self.index.get("score", reference)
        return believed_bias(own, moments, places, self.evidence, self.settings.horizon)

    def _pathwise_holds(self) -> bool:
        """An unbiased estimator can still miss, in a batch without the rare rows that carry it."""
        bias, moments = self.pathwise_bias, self.moments("pathwise", "score")
        if not bias or not moments or bias.pvalue < ALARM / 10 or self.lost_by_pathwise():
            return False
        both = [self.index["pathwise"], self.index["score"]]
        own, score = describe(moments, np.eye(len(moments.running.mean))[both])
        loudness = np.divide(own.variance, score.variance)
        unevenness = scaled_unevenness(self.stats.unevenness, self.stats.count)
        return wildness_of(own.variance_scatter * own.tail_index, loudness, unevenness) <= 1

    def _jackknife(self, recipe: Recipe, moments: Moments) -> Jackknife:
        if (key := (recipe.base, recipe.blended)) not in self._jackknives:
            covariance = moments.running.covariance
            base, score = np.eye(len(covariance))[[self.index[recipe.base], self.index["score"]]]
            if recipe.blended and (spread := (gap := base - score) @ covariance @ gap) > 0:
                base -= min(max(base @ covariance @ gap / spread, 0.0), 1.0) * gap
            rest = base, self.settings.aobg_gamma, self.believed_bias
            self._jackknives[key] = Jackknife(self.stats, moments, *rest)
        return self._jackknives[key]

    def _masks(self, *names: str) -> tuple[FiniteMask, ...]:
        """Of the trajectories on which all these estimators are finite."""
        masks = sorted(self.stats.moments)
        return tuple(mask for mask in masks if all(mask[self.index[name]] for name in names))

    def _count(self, *names: str) -> int:
        return sum(self.stats.moments[mask].running.count for mask in self._masks(*names))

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
