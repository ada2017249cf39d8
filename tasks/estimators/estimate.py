"""The estimate stage: merged blocks become the gradient half of a result."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..spec.capabilities import Capabilities
from ..spec.remedies import is_label
from ..spec.results import VARIABLES, Result
from ..spec.settings import Settings
from ..spec.usage import Usage
from ..stats.bias import Bias
from ..stats.covariance import Array
from ..stats.estimator_stats import EstimatorStats
from ..stats.gradient_stats import GradientStats
from ..stats.stopping import Look, stop_reason
from ..stats.verdict import INCONCLUSIVE, Evidence, decide
from .evaluation import Evaluation
from .selection import Selection

# The tail of fewer trajectories than this says nothing.
FEWEST_FOR_TAILS = 64
HEAVY_TAILS = "a few trajectories carry"
# A variance whose standard error is a larger share of it than this is known only roughly.
ROUGH = 0.05
# A cosine with a larger standard error than this ranks nothing.
GUESS = 0.35
# Far below the test's level, so that a sweep of sound cells is not full of warnings.
SURE_BIAS = 1e-4


@dataclass(frozen=True)
class Estimate:
    result: Result
    direction: Array | None
    """A unit vector, or None if the gradient is zero or not finite."""
    capabilities: Capabilities
    warnings: tuple[str, ...]
    usage: Usage
    next_count: int = 0
    """How many trajectories the next look needs, or 0 if the batch is complete."""


@np.errstate(all="ignore")
def estimate(
    stats: GradientStats,
    selection: Selection,
    settings: Settings,
    sizes: list[int],
    precision: float,
    advice: str,
) -> Estimate:
    """`sizes` are those of the parameter tensors. `advice` ends a warning about a bad gradient."""
    look = None
    if settings.max_trajectories is not None:
        look = Look(stats.count, settings.trajectories, settings.max_trajectories)
        settings = settings.model_copy(update={"trajectories": stats.count})
    capabilities, evaluation = stats.capabilities, Evaluation(stats, selection, settings, precision)
    names = selection.reported(capabilities, stats.estimators)
    estimators = {name: evaluation.of(name) for name in names}
    loss, bias = stats.loss, evaluation.bias("pathwise")
    if look:
        estimators = {name: look.at_first_size(x) for name, x in estimators.items()}
        bias = bias and look.adjusted(bias)
    jumps, code_is_read = (
        stats.jumps or (),
        stats.jumps is not None and not capabilities.custom_backward,
    )
    batch_size = look.first if look else loss.count
    evidence = Evidence(
        estimators, bias, loss.count, batch_size, capabilities.no_pathwise, jumps, code_is_read
    )
    recommended, verdict = decide(evidence)
    rarest = min(jumps, key=lambda jump: jump.crossings(loss.count), default=None)
    overall = {
        "loss": loss.mean[0, 0] if loss.count else math.nan,
        "loss_se": np.sqrt(loss.covariance[0, 0] / loss.count),
        "covariance": evaluation.covariance(),
        "bias_pvalue": bias.pvalue if bias else math.nan,
        "bias_squared": bias.squared if bias else math.nan,
        "bias_detectable": bias.detectable if bias else math.nan,
        "recommended": recommended,
        "verdict": verdict,
        "jump": rarest.place if rarest else "",
        "jump_crossings": rarest.crossings(loss.count) if rarest else math.nan,
        "best_remedy": _best_remedy(estimators),
        "trajectory_count": settings.trajectories,
    }
    next_count = 0
    if look:
        reason = stop_reason(look, estimators, recommended, jumps)
        overall |= {"stop_reason": reason, "error_batch_size": look.first}
        next_count = 0 if reason else look.next_count
    result = Result(overall, {"estimator": names, "other_estimator": names})
    result |= _by_estimator(list(estimators.values()), sizes, settings)
    result |= _kept(stats, names, (settings.trajectories, sum(sizes)))

    if selection.direction is None:
        vector = np.array(settings.direction)
    else:
        found = estimators.get(selection.direction) or evaluation.of(selection.direction)
        vector = np.asarray(found.gradient)
    warnings = _warnings(estimators, stats, bias, settings.trajectories, advice)
    return Estimate(result, _unit(vector), capabilities, warnings, stats.usage, next_count)


def _damped(names: Iterable[str]) -> list[str]:
    return [name for name in names if is_label(name) and not name.startswith("gae")]


def _best_remedy(estimators: Mapping[str, EstimatorStats]) -> str:
    """By cosine, since Adam and norm clipping ignore a gradient's length."""
    damped = _damped(estimators)
    ranked = [name for name in damped if math.isfinite(estimators[name].cosine_rank)]
    unranked = INCONCLUSIVE if damped else ""
    return max(ranked, key=lambda name: estimators[name].cosine_rank, default=unranked)


def _by_estimator(rows: Sequence[EstimatorStats], sizes: list[int], settings: Settings) -> Result:
    lengths = {"parameter": sum(sizes), "tensor": len(sizes)}
    clipping = settings.clip is not None
    fields = [vars(row) | (vars(row.clipping) if clipping else {}) for row in rows]
    columns = {}
    for name in filter(VARIABLES.__contains__, fields[0]):
        shape = [lengths[dim] for dim in VARIABLES[name].dims[1:]]
        values = [row[name] for row in fields]
        columns[name] = np.array([np.broadcast_to(x, shape) for x in values] if shape else values)
    gradients, norms = columns["gradient"], columns["gradient_norm"]
    columns["cosine"] = (gradients @ gradients.T / np.outer(norms, norms)).clip(-1, 1)

    # The estimator with the least error gives the true gradient's squared norm.
    judged = [row for row in rows if math.isfinite(row.mse_upper)]
    signal = np.float64(math.nan)
    if surest := min(judged, key=lambda row: row.mse_upper, default=None):
        noise = surest.variance / (settings.trajectories - surest.nonfinite)
        signal = np.float64(max(surest.gradient_norm**2 - noise, 0.0))
    ratios = {"snr": signal / columns["mse"], "noise_scale": columns["variance"] / signal}
    return Result(columns | ratios)


def _kept(stats: GradientStats, names: list[str], shape: tuple[int, int]) -> Result:
    """Each trajectory's loss and gradients, with NaN for an estimator that does not apply."""
    if not stats.kept:
        return Result({})
    blocks = {name: [x.values[name] for x in stats.kept] for name in stats.kept[0].values}
    arrays = {name: np.concatenate(xs) if xs[1:] else xs[0] for name, xs in blocks.items()}
    if stats.capabilities.no_pathwise and "pathwise" in names:
        arrays["pathwise_gradients"] = np.full(shape, np.nan, "f4")
    if stats.capabilities.no_score and "score_gradients" in arrays:
        arrays["score_gradients"] = np.full_like(arrays["score_gradients"], np.nan)
    return Result(arrays)


def _unit(vector: Array) -> Array | None:
    largest = np.abs(vector).max()
    return vector / largest / np.linalg.norm(vector / largest) if 0 < largest < math.inf else None


def _skewed(stats: EstimatorStats, n: int) -> bool:
    """Whether the variance is known only roughly, and from terms that vary by twice their mean.

    Those of a Gaussian vary by at most √2 times.
    """
    return stats.variance_se > stats.variance * max(2 / math.sqrt(n), ROUGH)


def _warnings(
    estimators: Mapping[str, EstimatorStats],
    stats: GradientStats,
    bias: Bias | None,
    n: int,
    advice: str,
) -> tuple[str, ...]:
    capabilities, lost_losses = stats.capabilities, n - stats.loss.count
    found = [*filter(None, [capabilities.no_score]), *stats.warnings]
    if lost_losses:
        found.append(
            f"{lost_losses} of {n} trajectories have a non-finite loss and are left out; {advice}"
        )
    if lost := {name: x.nonfinite for name, x in estimators.items() if x.nonfinite > lost_losses}:
        found.append(
            f"up to {max(lost.values())} of {n} trajectories have a non-finite gradient and are "
            f"left out of {', '.join(lost)}, which may bias the rest; {advice}"
        )
    if not capabilities.connected and "pathwise" in stats.estimators:
        found.append(f"pathwise is {capabilities.no_pathwise}")
    for name in ("score", "pathwise"):
        if name not in estimators or n < FEWEST_FOR_TAILS:
            continue
        if estimators[name].few_share > 0.5:
            found.append(
                f"{HEAVY_TAILS} {estimators[name].few_share:.0%} of the {name} "
                "variance, so it is uncertain and may be far larger"
                + (f"; {advice}" if name == "pathwise" else "")
            )
        elif name == "score" and stats.jumps and _skewed(estimators[name], n):
            found.append(
                f"{HEAVY_TAILS} much of the score variance, as is usual at a jump, so its "
                "interval may be too short"
            )
    if bias and bias.pvalue < SURE_BIAS and not capabilities.no_pathwise:
        found.append(f"pathwise is biased; {advice}")
    best = estimators.get(_best_remedy(estimators))
    if best and len(_damped(estimators)) > 1 and not best.true_cosine_se <= GUESS:
        found.append(
            "best_remedy is only a guess, because the unbiased reference is too noisy to show "
            "which way the true gradient points; use more trajectories"
        )
    return tuple(found)
