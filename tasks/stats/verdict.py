"""Which estimator to use, judged by mean squared error and how well that is known."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from .bias import LEVEL, Bias
from .estimator_stats import EstimatorStats
from .evidence import Evidence
from .jumps import Jump

INCONCLUSIVE = "inconclusive"
FEWEST_TRAJECTORIES = 32
# A plainer estimator is named unless another's error is lower by more than this factor.
MARGIN = 1.5
PLAIN_FIRST = ("score", "hybrid", "score_cv")


@dataclass(frozen=True)
class Contest:
    estimators: Mapping[str, EstimatorStats]
    bias: Bias | None
    """Of pathwise."""
    count: int
    batch_size: int
    """For which the errors are stated."""
    no_pathwise: str


def decide(contest: Contest, evidence: Evidence) -> tuple[str, str]:
    """The recommended estimator and the reason, which a failed check leads."""
    name, reason = _choose(contest, evidence)
    return name, "; ".join([*evidence.doubts, reason])


def _choose(contest: Contest, evidence: Evidence) -> tuple[str, str]:
    bias, n = contest.bias, contest.count
    judged = {name: x for name, x in contest.estimators.items() if math.isfinite(x.mse_upper)}
    if evidence.coupled:
        return INCONCLUSIVE, "no error can be measured, and only the mean of pathwise is known"
    if contest.no_pathwise in evidence.doubts and "score" in judged:
        return "score", "that rules out pathwise, and all that is made from it"
    if contest.no_pathwise and "score" in judged:
        return "score", f"the only estimator that applies ({contest.no_pathwise})"
    pathwise = contest.estimators.get("pathwise", EstimatorStats())
    if "score" in judged and (lost := pathwise.nonfinite - judged["score"].nonfinite) > 0:
        judged = {name: x for name, x in judged.items() if x.alpha == 0}
        reason = f"pathwise is not finite in {lost} of {n} trajectories"
        return _nearly_best(judged)[0], f"{reason}, so only an unbiased estimator will do"
    if len(judged) < 2 or bias is None:
        return INCONCLUSIVE, "it takes pathwise and an unbiased estimator, both finite, to compare"
    if n < FEWEST_TRAJECTORIES:
        return INCONCLUSIVE, f"{n} trajectories are too few to compare errors"

    rivals: list[str] = [name for name in ("score", "pathwise") if name in judged] or list(judged)
    finding = _finding(bias, evidence.jumps, n)
    for name in _candidates(judged, evidence, bias, n):
        stats = judged[name]
        if beaten := [
            x for x in rivals if stats.mse_upper < judged[x].mse_lower(2, contest.batch_size)
        ]:
            errors = " and ".join(f"{judged[rival].mse:.2g} for {rival}" for rival in beaten)
            bound = _bound(stats, contest, evidence, bias)
            return name, f"mean squared error {stats.mse:.2g}{bound} against {errors}; {finding}"
    return INCONCLUSIVE, f"the errors are within each other's uncertainty; {finding}"


def _candidates(
    judged: Mapping[str, EstimatorStats], evidence: Evidence, bias: Bias, n: int
) -> list[str]:
    """Those whose error may be the least, in the order of preference."""
    if evidence.suspects_pathwise or any(jump.is_rare(n) for jump in evidence.jumps):
        # The others would look better than they are, for as long as the batch hides their bias.
        return _nearly_best({k: x for k, x in judged.items() if k in PLAIN_FIRST or x.alpha == 0})
    plain = bias.pvalue >= LEVEL and not evidence.jumps and _pathwise_is_as_quiet_as_any(judged)
    return ["pathwise"] * plain + _nearly_best(judged)


def _nearly_best(judged: Mapping[str, EstimatorStats]) -> list[str]:
    best = min((stats.mse_upper for stats in judged.values()), default=0.0)
    ranked = sorted(judged, key=lambda name: judged[name].mse_upper)
    ranked = [name for name in PLAIN_FIRST if name in judged] + ranked
    return [name for name in ranked if judged[name].mse_upper <= MARGIN * best]


def _bound(stats: EstimatorStats, contest: Contest, evidence: Evidence, bias: Bias) -> str:
    """At a jump pathwise is surely biased, and the batches that hide it best would recommend it."""
    biased = evidence.suspects_pathwise or evidence.jumps
    if (biased and stats.alpha != 0) or any(x.is_rare(contest.count) for x in evidence.jumps):
        return ""
    share = 1.0 if math.isnan(stats.alpha) else stats.alpha**2
    unseen = share * bias.detectable if share and not evidence.code_is_read else 0.0
    # A batch that drew few of the largest gradients understates both the variance and its error.
    skew = 2 * stats.variance_se / contest.batch_size
    return f" (at most {stats.mse_upper + skew + unseen:.2g})"


def _finding(bias: Bias, jumps: Sequence[Jump], n: int) -> str:
    p = f"p = {bias.pvalue:.2g}"
    if not jumps and bias.pvalue < LEVEL:
        return f"pathwise is biased ({p})"
    if not jumps:
        detectable = f"a squared bias of {bias.detectable:.2g} would likely show"
        return f"no bias found in pathwise ({p}; {detectable})"
    jump = min(jumps, key=lambda jump: jump.crossed / jump.watched)
    others = f" (and {len(jumps) - 1} more)" if len(jumps) > 1 else ""
    seen = f"pathwise is biased ({p}): it" if bias.pvalue < LEVEL else "pathwise"
    if jump.is_rare(n):
        ending = ". That is too few to bound any error, so use more trajectories"
    else:
        ending = "" if bias.pvalue < LEVEL else f", though this batch shows no bias ({p})"
    return f"{seen} cannot see {jump.describe(n)}{others}{ending}"


def _pathwise_is_as_quiet_as_any(estimators: Mapping[str, EstimatorStats]) -> bool:
    pathwise = estimators.get("pathwise")
    if pathwise is None or pathwise.nonfinite or pathwise.few_share > 0.5:
        return False
    # A damped estimator is quiet because it leaves part of the gradient out.
    undamped = (x.variance for x in estimators.values() if not math.isnan(x.alpha))
    return pathwise.variance <= MARGIN * min(undamped)
