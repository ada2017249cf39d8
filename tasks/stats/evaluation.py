"""Each estimator's gradient, variance and bias, from the merged blocks."""

import math
from dataclasses import replace

import numpy as np

from ..spec.remedies import is_label
from ..spec.results import Result
from .bias import DETECTABLE, LEVEL, SquaredMean, measure_bias, pooled_mean
from .cosine import true_cosine
from .errors import is_wild
from .estimator_stats import EstimatorStats, describe, describe_clipping
from .evidence import Evidence
from .gradient_stats import GradientStats
from .mixing import Jackknife
from .moments import Moments, pooled
from .pool import Series, update_of
from .recipes import Question, Recipe
from .verdict import ALARM

_NO_BIAS = SquaredMean(0.0, 0.0, 1.0, 0.0)
# A bias is half believed at the p-value BELIEF * V1 / V0, since believing a false one costs
# V0 / V1 times the error of pathwise.
BELIEF = 0.004
# Score's noise comes from the loss's slopes and jumps. A jump is likely where the mean square of
# pathwise is only this share of that noise. The share depends on what the code has shown.
SUSPICIOUS = {"smooth": 1e-6, "unread": 4e-5, "jumps": 5e-3}
# One step's noise causes a crossing, and score credits every step with it. So the bias outweighs
# score's noise only once the crossings are several times the steps.
STEP_NOISE = 3.0
# A bias below this many times the detectable one will go unseen in some other batch.
ALWAYS_SEEN = 4.0


class Evaluation:
    """Shares the work between estimators."""

    def __init__(self, stats: GradientStats, evidence: Evidence, question: Question) -> None:
        self.stats, self.evidence, self.recipes = stats, evidence, question.recipes
        self.capabilities = evidence.narrowed(stats.capabilities)
        self.settings, self.precision = question.settings, question.precision
        self.index = {name: k for k, name in enumerate(stats.estimators)}
        self._moments: dict[tuple[str, ...], Moments | None] = {}
        self._biases: dict[str, SquaredMean | None] = {}
        self._jackknives: dict[str, Jackknife] = {}
        unbiased = [name for name in self.index if self._is_unbiased(name) and self.moments(name)]
        self.reference = min(unbiased, key=self._rank_as_reference, default=None)
        """The unbiased estimator with the least variance, against which bias is measured."""
        self.pathwise_bias = self.bias("pathwise")
        self.believed_bias = self._believed(Series(evidence.earlier))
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
        elsewhere = 0.0  # The squared bias that a mixture would take on in a batch that hid it.
        if recipe.weight:
            jackknife = self._jackknife(recipe.base, moments)
            alpha, alpha_se = jackknife.weight(recipe.weight)
            mix[jackknife.both] = 1 - alpha, alpha
            biased, share = "pathwise", alpha**2
            if (own := self.bias("pathwise")) and own.squared < ALWAYS_SEEN * own.detectable:
                unspent = max(jackknife.boldest(recipe.weight) ** 2 - share, 0.0)
                elsewhere = unspent and unspent * (own.detectable + max(own.squared, 0.0))
        else:
            mix[self.index[recipe.base]] = 1
            alpha, alpha_se = self._fixed_alpha(recipe.base)
            biased, share = recipe.base, float(not recipe.unbiased)

        stats = replace(describe(moments, mix), alpha=alpha, alpha_se=alpha_se, nonfinite=total - n)
        if bias := self.bias(biased) if share else _NO_BIAS:
            stats = replace(
                stats,
                bias_squared_by_estimator=share * bias.squared,
                bias_detectable_by_estimator=share * bias.detectable + elsewhere,
            )
        paired = self.moments(*sorted({*parts, self.reference})) if self.reference else None
        references = []
        if paired and self.reference:
            k = self.index[self.reference]
            cosine = true_cosine(paired, mix, k)
            stats = replace(stats, true_cosine=cosine.value, true_cosine_se=cosine.se)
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

    def shares(self, name: str, estimate: EstimatorStats) -> dict[str, float]:
        """The weights of the estimators that it is made of."""
        recipe = self.recipe(name)
        if recipe.weight:
            return {recipe.base: 1 - estimate.alpha, "pathwise": estimate.alpha}
        return {recipe.base: 1.0}

    def lost_by_pathwise(self) -> int:
        compared = self.stats.compares_pathwise and not self.capabilities.no_pathwise
        return self._count("score") - self._count("score", "pathwise") if compared else 0

    def moments(self, *names: str) -> Moments | None:
        """On the trajectories where all these estimators are finite, if there are 2 or more."""
        if names not in self._moments and self.index.keys() >= set(names):
            found = pooled(self.stats.moments, [self.index[name] for name in names])
            self._moments[names] = found if found and found.running.count > 1 else None
        return self._moments.get(names)

    def bias(self, name: str) -> SquaredMean | None:
        if self.reference is None or (name == "pathwise" and self.capabilities.no_pathwise):
            return None
        if name not in self._biases and (moments := self.moments(*sorted([name, self.reference]))):
            pair = self.index[name], self.index[self.reference]
            self._biases[name] = measure_bias(moments, *pair, self.precision)
        return self._biases.get(name)

    def _believed(self, earlier: Series) -> float:
        """The squared bias of pathwise that this batch shows, alone or with the earlier ones."""
        own, moments = self.pathwise_bias, self.moments("pathwise", str(self.reference))
        if own is None or moments is None:
            return 0.0
        k, r, n = self.index["pathwise"], self.index[str(self.reference)], moments.running.count
        jumps = not self.evidence.smooth and any(row["jump"] for row in earlier.rows)
        jumps = jumps or bool(self.evidence.jumps) or self.evidence.suspects_pathwise
        case = "jumps" if jumps else "smooth" if self.evidence.smooth else "unread"
        noise, variances = n * own.detectable / DETECTABLE, moments.running.covariance.diagonal()
        odds = SUSPICIOUS[case] * noise / moments.products[:, k, k].mean()
        jump = self.evidence.jump
        crossed = jump.crossings(n) if jump else 1 if jumps and earlier.rows else n / 4
        suspicion = np.fmin(odds, crossed / (STEP_NOISE * self.settings.horizon)) ** 2
        level = float(np.fmin(BELIEF * variances[k] / variances[r] + suspicion, 0.5))
        squares = np.append(earlier("bias_squared"), own.squared)
        found = [(own, level)]
        if earlier.rows:  # Its noise is smaller, and so a false alarm costs less.
            pooled = pooled_mean(squares, np.append(earlier("bias_detectable"), own.detectable))
            found.append((pooled, level * len(squares)))
        return max(max(x.squared, 0.0) * p / (p + x.pvalue + 1e-300) for x, p in found)

    def _pathwise_holds(self) -> bool:
        """An unbiased estimator can still miss, in a batch without the rare rows that carry it."""
        bias, moments = self.pathwise_bias, self.moments("pathwise", "score")
        if not bias or not moments or bias.pvalue < ALARM / 10 or self.lost_by_pathwise():
            return False
        names, eye = ["pathwise", "score"], np.eye(len(moments.running.mean))
        rows = [vars(describe(moments, eye[self.index[name]])) for name in names]
        values = {key: [row[key] for row in rows] for key in rows[0]}
        alone = Result(values | {"trajectory_count": self.stats.count}, {"estimator": names})
        return not is_wild(Series([update_of(alone)]), "pathwise")

    def _jackknife(self, base: str, moments: Moments) -> Jackknife:
        if base not in self._jackknives:
            rest = self.index[base], self.settings.aobg_gamma, self.believed_bias
            self._jackknives[base] = Jackknife(self.stats, moments, *rest)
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
