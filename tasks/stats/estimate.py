"""The estimate stage: errors, weights and the verdict, from moments and evidence."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..spec.capabilities import Capabilities
from ..spec.remedies import is_label
from ..spec.results import VARIABLES, Result
from ..spec.settings import Settings
from ..spec.usage import Usage
from .bias import Bias
from .covariance import Array
from .estimator_stats import EstimatorStats
from .evaluation import Evaluation
from .evidence import Evidence
from .gradient_stats import GradientStats
from .recipes import Question
from .stopping import Look, stop_reason
from .verdict import INCONCLUSIVE, Contest, decide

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
    optimism: float
    """How much too steep the pathwise slope along it is, on the trajectories that chose it."""
    capabilities: Capabilities
    """Without what the evidence rules out."""
    evidence: Evidence
    warnings: tuple[str, ...]
    usage: Usage
    next_count: int = 0
    """How many trajectories the next look needs, or 0 if the batch is complete."""


@np.errstate(all="ignore")
def estimate(stats: GradientStats, evidence: Evidence, question: Question) -> Estimate:
    settings, sizes, look = question.settings, question.sizes, None
    if settings.max_trajectories is not None:
        look = Look(stats.count, settings.trajectories, settings.max_trajectories)
    capabilities, jumps = evidence.narrowed(stats.capabilities), evidence.jumps
    evaluation = Evaluation(stats, capabilities, question)
    names = question.recipes.reported(stats.capabilities, stats.estimators)
    estimators = {name: evaluation.of(name) for name in names}
    if evidence.coupled:
        estimators = {name: x.only_the_mean(evidence.coupled) for name, x in estimators.items()}
    loss, bias = stats.loss, evaluation.bias("pathwise")
    if look:
        estimators = {name: look.at_first_size(x) for name, x in estimators.items()}
        bias = bias and look.adjusted(bias)
    batch_size = look.first if look else loss.count
    contest = Contest(estimators, bias, loss.count, batch_size, capabilities.no_pathwise)
    recommended, verdict = decide(contest, evidence)
    rarest = min(jumps, key=lambda jump: jump.crossings(loss.count), default=None)
    overall = {
        "loss": loss.mean[0, 0] if loss.count else math.nan,
        "loss_se": math.nan if evidence.coupled else np.sqrt(loss.covariance[0, 0] / loss.count),
        "covariance": evaluation.covariance(),
        "bias_pvalue": bias.pvalue if bias else math.nan,
        "bias_squared": bias.squared if bias else math.nan,
        "bias_detectable": bias.detectable if bias else math.nan,
        "recommended": recommended,
        "verdict": verdict,
        "jump": rarest.place if rarest else "",
        "jump_crossings": rarest.crossings(loss.count) if rarest else math.nan,
        "best_remedy": _best_remedy(estimators),
        "trajectory_count": stats.count,
    }
    next_count = 0
    if look:
        reason = stop_reason(look, estimators, recommended, jumps)
        overall |= {"stop_reason": reason, "error_batch_size": look.first}
        next_count = 0 if reason else look.next_count
    result = Result(overall, {"estimator": names, "other_estimator": names})
    result |= _by_estimator(list(estimators.values()), sizes, stats.count, settings)
    result |= _kept(stats, capabilities, names)

    vector, optimism = np.array(settings.direction), 0.0
    if (name := question.recipes.direction) is not None:
        found = estimators.get(name) or evaluation.of(name)
        vector, optimism = np.asarray(found.gradient), evaluation.optimism(name, found)
    warnings = _warnings(estimators, stats, bias, bool(jumps), question.advice)
    return Estimate(
        result, _unit(vector), optimism, capabilities, evidence, warnings, stats.usage, next_count
    )


def _damped(names: Iterable[str]) -> list[str]:
    return [name for name in names if is_label(name) and not name.startswith("gae")]


def _best_remedy(estimators: Mapping[str, EstimatorStats]) -> str:
    """By cosine, since Adam and norm clipping ignore a gradient's length."""
    damped = _damped(estimators)
    ranked = [name for name in damped if math.isfinite(estimators[name].cosine_rank)]
    unranked = INCONCLUSIVE if damped else ""
    return max(ranked, key=lambda name: estimators[name].cosine_rank, default=unranked)


def _by_estimator(
    rows: Sequence[EstimatorStats], sizes: list[int], count: int, settings: Settings
) -> Result:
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
        noise = surest.variance / (count - surest.nonfinite)
        signal = np.float64(max(surest.gradient_norm**2 - noise, 0.0))
    ratios = {"snr": signal / columns["mse"], "noise_scale": columns["variance"] / signal}
    return Result(columns | ratios)


def _kept(stats: GradientStats, capabilities: Capabilities, names: list[str]) -> Result:
    """Each trajectory's loss and gradients, with NaN for an estimator that does not apply."""
    if not stats.kept:
        return Result({})
    blocks = {name: [x.values[name] for x in stats.kept] for name in stats.kept[0].values}
    arrays = {name: np.concatenate(xs) if xs[1:] else xs[0] for name, xs in blocks.items()}
    if capabilities.no_pathwise and "pathwise" in names:
        size = next(iter(stats.moments.values())).running.mean.shape[1]
        arrays["pathwise_gradients"] = np.full((stats.count, size), np.nan, "f4")
    if capabilities.no_score and "score_gradients" in arrays:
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
    jumps: bool,
    advice: str,
) -> tuple[str, ...]:
    capabilities, n = stats.capabilities, stats.count
    lost_losses = n - stats.loss.count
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
        elif name == "score" and jumps and _skewed(estimators[name], n):
            found.append(
                f"{HEAVY_TAILS} much of the score variance, as is usual at a jump, so its "
                "interval may be too short"
            )
    if bias and bias.pvalue < SURE_BIAS:
        found.append(f"pathwise is biased; {advice}")
    best = estimators.get(_best_remedy(estimators))
    if best and len(_damped(estimators)) > 1 and not best.true_cosine_se <= GUESS:
        found.append(
            "best_remedy is only a guess, because the unbiased reference is too noisy to show "
            "which way the true gradient points; use more trajectories"
        )
    return tuple(found)
