"""Which estimator to use, judged by mean squared error and how well that is known."""

import math
from collections.abc import Mapping

from .bias import LEVEL, Bias
from .estimator_stats import EstimatorStats

INCONCLUSIVE = "inconclusive"
FEWEST_TRAJECTORIES = 32
# A plainer estimator is named unless another's error is lower by more than this factor.
MARGIN = 1.5
PLAIN_FIRST = ("score", "hybrid", "score_cv")


def _lower(stats: EstimatorStats, n: int) -> float:
    # Outliers inflate a standard error, but the error cannot be less than it is without them.
    return max(stats.mse - 2 * stats.mse_se, stats.variance * (1 - stats.tail_share) / (2 * n))


def decide(
    estimators: Mapping[str, EstimatorStats], bias: Bias | None, n: int, no_pathwise: str
) -> tuple[str, str]:
    """The recommended estimator and the reason."""
    judged = {name: stats for name, stats in estimators.items() if math.isfinite(stats.mse_upper)}
    if no_pathwise and "score" in judged:
        return "score", f"the only estimator that applies ({no_pathwise})"
    if len(judged) < 2 or bias is None:
        return INCONCLUSIVE, "it takes pathwise and an unbiased estimator, both finite, to compare"
    if n < FEWEST_TRAJECTORIES:
        return INCONCLUSIVE, f"{n} trajectories are too few to compare errors"

    biased = bias.pvalue < LEVEL
    if biased:
        finding = f"pathwise is biased (p = {bias.pvalue:.2g})"
    else:
        finding = (
            f"no bias found in pathwise (p = {bias.pvalue:.2g}; a squared bias of "
            f"{bias.detectable:.2g} would likely show)"
        )
    best = min(stats.mse_upper for stats in judged.values())
    candidates = [name for name in PLAIN_FIRST if name in judged]
    candidates += sorted(judged, key=lambda name: judged[name].mse_upper)
    candidates = [name for name in candidates if judged[name].mse_upper <= MARGIN * best]
    if not biased and _pathwise_is_as_quiet_as_any(judged):
        candidates.insert(0, "pathwise")

    rivals: list[str] = [name for name in ("score", "pathwise") if name in judged] or list(judged)
    for name in candidates:
        beaten = [rival for rival in rivals if judged[name].mse_upper < _lower(judged[rival], n)]
        if beaten:
            errors = " and ".join(f"{judged[rival].mse:.2g} for {rival}" for rival in beaten)
            return name, (
                f"mean squared error {judged[name].mse:.2g} (at most "
                f"{judged[name].mse_upper:.2g}) against {errors}; {finding}"
            )
    return INCONCLUSIVE, f"the errors are within each other's uncertainty; {finding}"


def _pathwise_is_as_quiet_as_any(estimators: Mapping[str, EstimatorStats]) -> bool:
    if (
        "pathwise" not in estimators
        or estimators["pathwise"].nonfinite
        or estimators["pathwise"].few_share > 0.5
    ):
        return False
    return estimators["pathwise"].variance <= MARGIN * min(
        stats.variance for stats in estimators.values()
    )
