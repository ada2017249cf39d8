"""The estimate stage: errors, weights and the verdict, from moments and evidence."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..spec.capabilities import Capabilities
from ..spec.results import VARIABLES, Result
from ..spec.settings import Settings
from ..spec.usage import Usage
from .answer import HEAVY_TAILS, Answer, answer
from .covariance import Array
from .errors import Z
from .estimator_stats import EstimatorStats
from .evaluation import Evaluation
from .evidence import Evidence
from .gradient_stats import GradientStats
from .jumps import Jump, early_ends
from .losses import Losses
from .pool import Series, update_of
from .recipes import Question
from .stopping import Look, stop_reason
from .unseen import luck, unseen_bias, unseen_factor
from .verdict import FEWEST_TRAJECTORIES

# Far below the test's level, so that a sweep of sound cells is not full of warnings.
SURE_BIAS = 1e-4


@dataclass(frozen=True)
class Estimate:
    result: Result
    direction: Array | None
    """A unit vector, or None if the gradient is zero or not finite."""
    shares: Mapping[str, float]
    """The weights of the estimators that gave it. Empty if the settings did."""
    unbounded: str
    """Why nothing that a jump could change has an interval, or ""."""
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
    evidence = _completed(evidence, stats, settings)
    evaluation = Evaluation(stats, evidence, question)
    capabilities, loss, bias = evaluation.capabilities, stats.loss, evaluation.pathwise_bias
    lost = evaluation.lost_by_pathwise()
    evidence = replace(evidence, no_pathwise=capabilities.no_pathwise, lost_by_pathwise=lost)
    names = question.recipes.reported(stats.capabilities, stats.estimators)
    estimators = evaluation.of(names)
    if evidence.coupled:
        estimators = {name: x.only_the_mean(evidence.coupled) for name, x in estimators.items()}
    bias, jump = look.adjusted(bias) if look and bias else bias, evidence.jump
    overall = {
        "loss": loss.mean,
        "loss_std": math.nan if evidence.coupled else math.sqrt(loss.variance),
        "covariance": evaluation.covariance(),
        "bias_squared": bias.squared if bias else math.nan,
        "bias_detectable": bias.detectable if bias else math.nan,
        "jump": jump.place if jump else "",
        "jump_crossings": jump.crossings(loss.count) if jump else math.nan,
        "unseen_weight": _unseen_weight(evidence, loss),
        "outlier_weight": loss.outlier_weight if evidence.outliers else 0.0,
        "unevenness": stats.unevenness,
        "trajectory_count": stats.count,
    }
    result = Result(overall, {"estimator": names, "other_estimator": names})
    result |= _by_estimator(list(estimators.values()), sizes, settings)
    series = Series([*evidence.earlier, update_of(result)])
    size, z = (look.first, look.standard_errors) if look else (stats.count, Z)
    found = answer(series, evidence, bias, size, z)
    result |= found.result | _kept(stats, capabilities, names)

    further = _allowing_for_jumps(result, series, loss, jump, found)
    next_count = 0
    if look:
        reason = stop_reason(look, found)
        further |= {"stop_reason": reason, "error_batch_size": look.first}
        next_count = 0 if reason else look.next_count
    result |= Result(further)

    vector, shares = np.array(settings.direction), {}
    if (name := question.recipes.direction) is not None:
        own = estimators.get(name) or evaluation.of([name])[name]
        vector, shares = np.asarray(own.gradient), evaluation.shares(name, own)
    expected = (series("jump_crossings") > 0).any() and name != "pathwise"
    warnings = _warnings(estimators, stats, found, question.advice, bool(expected))
    rest = capabilities, evidence, warnings, stats.usage, next_count
    unbounded = found.unbounded or "too few trajectories of this batch fell or crossed a jump"
    return Estimate(result, _unit(vector), shares, unbounded * found.few_crossed, *rest)


def _completed(evidence: Evidence, stats: GradientStats, settings: Settings) -> Evidence:
    """With what the batch itself shows of falls and resets."""
    read = evidence.code_is_read and not stats.capabilities.custom_backward
    jumps = evidence.jumps
    if stats.compares_pathwise and (jumps or not read) and not any(x.crossed for x in jumps):
        jumps += early_ends(stats.lengths)
    judged = (settings.max_trajectories or settings.trajectories) >= FEWEST_TRAJECTORIES
    sought = settings.check and judged and stats.compares_pathwise
    may_fall = evidence.may_fall and sought and settings.horizon > 1
    evidence = replace(evidence, jumps=jumps, code_is_read=read, may_fall=may_fall)
    evidence = replace(evidence, pathwise_declined=stats.declined.get("pathwise", ""))
    if _may_hide_jumps(evidence, stats):
        evidence = replace(evidence, outliers=bool(stats.loss.outliers.any()))
    return evidence if stats.usage.episode_ended else evidence.without_resets()


def _may_hide_jumps(evidence: Evidence, stats: GradientStats) -> bool:
    known = evidence.code_is_read or evidence.jumps or evidence.coupled
    return not known and stats.compares_pathwise and stats.loss.count >= FEWEST_TRAJECTORIES


def _unseen_weight(evidence: Evidence, loss: Losses) -> float:
    """An unseen jump is taken to be at most as large as the mean loss, all of which a fall costs.

    It is 0 where the code has no jump, or where trajectories crossed one and so show its size.
    """
    jump = evidence.jump
    if (jump.crossed if jump else evidence.code_is_read) or loss.count < 2:
        return 0.0
    return loss.mean * loss.mean / max(loss.variance, 1e-30)


def _allowing_for_jumps(
    result: Result, series: Series, loss: Losses, jump: Jump | None, found: Answer
) -> dict[str, object]:
    """The standard errors of the loss and of the cosines."""
    loss_se = math.nan if math.isnan(result.values["loss_std"]) else loss.se
    cosine_se = result.values["true_cosine_se"]
    if found.few_crossed:  # One crossing gives no idea of how the sizes of a jump vary.
        loss_se = loss_se if jump and jump.crossed > 1 else math.nan
        unknown = np.full_like(cosine_se, np.nan)
        return {"loss_se": loss_se, "true_cosine": unknown, "true_cosine_se": unknown}
    # These are of one batch, which may have missed a jump that the earlier ones met.
    alone, errors = Series(series.rows[-1:]), found.errors
    factor, hidden = unseen_factor(series) if found.outweighed else 1.0, unseen_bias(alone)
    if series.rows[1:] and errors.keys() >= {"score", "pathwise"}:
        calm = np.divide(errors["score"].variance.value, alone("variance", "score")[0])
        factor = max(factor, calm if unseen_factor(alone) > 1 else 1.0)
        bias, shown = errors["pathwise"].bias, alone("bias_squared").clip(0)[0]
        missed = np.fmax(np.sqrt(bias.value) - np.sqrt(shown), 0.0) ** 2
        hidden = hidden and max(np.fmin(hidden, bias.high), missed)
    loss_se, cosine_se = loss_se * math.sqrt(factor), cosine_se * math.sqrt(luck(alone))
    if hidden:
        undamped = result.values["gradient_norm"][np.isfinite(result.values["alpha"])]
        turn = np.sqrt(hidden) / np.fmin.reduce(undamped)
        sine = np.sqrt(1 - np.square(result.values["true_cosine"]).clip(max=1))
        # A shift turns a gradient by at most arcsin(turn), unless it is long enough to reverse it.
        change = turn * sine + 1 - np.sqrt(1 - turn**2) if turn < 1 else 2.0
        cosine_se = np.hypot(cosine_se, change / Z)
    return {"loss_se": loss_se, "true_cosine_se": cosine_se}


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
    return Result(columns)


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


def _warnings(
    estimators: Mapping[str, EstimatorStats],
    stats: GradientStats,
    answered: Answer,
    advice: str,
    expected: bool,
) -> tuple[str, ...]:
    """`expected` is for a bias that the verdict explains, and that the direction allows for."""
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
        if name in answered.errors and answered.errors[name].heavy and n >= FEWEST_TRAJECTORIES:
            found.append(
                f"{HEAVY_TAILS} the {name} variance, so it may be far larger, and only a lower "
                "bound on its error is known" + (f"; {advice}" if name == "pathwise" else "")
            )
    if answered.result.values["bias_pvalue"] < SURE_BIAS and not expected:
        found.append(f"pathwise is biased; {advice}")
    return tuple(found)
