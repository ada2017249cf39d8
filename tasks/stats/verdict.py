"""Which estimator to use, judged by mean squared error and how well that is known."""

import math
from collections.abc import Mapping

from ..estimators.rows import Row
from .bias import LEVEL, Bias

INCONCLUSIVE = "inconclusive"
FEWEST_TRAJECTORIES = 32
# A plainer estimator is named unless another's error is lower by more than this factor.
MARGIN = 1.5
PLAIN_FIRST = ("score", "hybrid", "score_cv")


def upper(row: Row) -> float:
    return row["mse"] + 2 * row["mse_se"]


def _lower(row: Row, n: int) -> float:
    # Outliers inflate a standard error, but the error cannot be less than it is without them.
    return max(row["mse"] - 2 * row["mse_se"], row["variance"] * (1 - row["tail_share"]) / (2 * n))


def decide(rows: Mapping[str, Row], bias: Bias | None, n: int, no_pathwise: str) -> tuple[str, str]:
    """The recommended estimator and the reason."""
    judged = {name: row for name, row in rows.items() if math.isfinite(upper(row))}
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
    best = min(upper(row) for row in judged.values())
    candidates = [name for name in PLAIN_FIRST if name in judged]
    candidates += sorted(judged, key=lambda name: upper(judged[name]))
    candidates = [name for name in candidates if upper(judged[name]) <= MARGIN * best]
    if not biased and _pathwise_is_as_quiet_as_any(judged):
        candidates.insert(0, "pathwise")

    rivals: list[str] = [name for name in ("score", "pathwise") if name in judged] or list(judged)
    for name in candidates:
        beaten = [rival for rival in rivals if upper(judged[name]) < _lower(judged[rival], n)]
        if beaten:
            errors = " and ".join(f"{judged[rival]['mse']:.2g} for {rival}" for rival in beaten)
            return name, (
                f"mean squared error {judged[name]['mse']:.2g} (at most "
                f"{upper(judged[name]):.2g}) against {errors}; {finding}"
            )
    return INCONCLUSIVE, f"the errors are within each other's uncertainty; {finding}"


def _pathwise_is_as_quiet_as_any(rows: Mapping[str, Row]) -> bool:
    if "pathwise" not in rows or rows["pathwise"]["nonfinite"] or rows["pathwise"].few_share > 0.5:
        return False
    return rows["pathwise"]["variance"] <= MARGIN * min(row["variance"] for row in rows.values())
