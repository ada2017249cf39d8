"""Which method's curvature to report, and the step that it allows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..spec.capabilities import Capabilities
from ..stats.covariance import Array
from .block import Samples

UNRESOLVED = "unresolved"
TOLERANCE = 0.02
# In standard errors. The score curvature has heavy tails, so it must be far out to contradict.
SIGNIFICANT = 3
CONTRADICTS = 4


@dataclass(frozen=True)
class Mean:
    value: float = math.nan
    se: float = math.nan

    @classmethod
    def of(cls, samples: Array) -> "Mean":
        finite = samples[np.isfinite(samples)]
        if len(finite) < 2:
            return cls()
        unit = np.abs(finite).max() or 1.0
        se = unit * (finite / unit).std(ddof=1) / math.sqrt(len(finite))
        return cls(float(finite.mean()), float(se))

    def beyond(self, errors: float, allowance: float = 0.0) -> bool:
        return abs(self.value) > errors * self.se + allowance


@dataclass(frozen=True)
class Curvature:
    """The fields are result variables."""

    curvature_note: str
    curvature_method: str = UNRESOLVED
    curvature: float = math.nan
    curvature_se: float = math.nan
    slope: float = math.nan
    slope_se: float = math.nan
    step_size: float = math.nan
    step_gain: float = math.nan
    curvature_by_method: list[float] | None = None
    curvature_se_by_method: list[float] | None = None


@dataclass(frozen=True)
class Candidate:
    column: str
    skip_reason: str = ""
    """Why it cannot be trusted, or ""."""
    support: str = ""
    shown: bool = True
    """False if its own number is known to be meaningless."""
    extra_se: float = 0.0

    def mean(self, samples: Samples) -> Mean:
        mean = Mean.of(samples[self.column]) if self.shown else Mean()
        return Mean(mean.value, math.hypot(mean.se, self.extra_se))


@np.errstate(all="ignore")
def trusted(samples: Samples, methods: Sequence[str], capabilities: Capabilities) -> Curvature:
    """The first of pathwise, finite differences and score that nothing speaks against."""
    judges: dict[str, Callable[[], Candidate]] = {
        "pathwise": lambda: _pathwise(samples, "finite_difference" in methods, capabilities),
        "finite_difference": lambda: _finite_difference(samples),
        "score": lambda: _score(samples, capabilities),
    }
    candidates = {
        name: _unless_rounded(name, judge(), samples)
        for name, judge in judges.items()
        if name in methods
    }
    # A score that rounding has spoilt contradicts nothing.
    score = samples["score"] if "score" in candidates and candidates["score"].shown else np.nan
    means = {name: candidate.mean(samples) for name, candidate in candidates.items()}
    report = Curvature(
        "",
        curvature_by_method=[means[name].value for name in methods],
        curvature_se_by_method=[means[name].se for name in methods],
    )
    notes = []
    for name, candidate in candidates.items():
        column, mean = samples[candidate.column], means[name]
        skip_reason = candidate.skip_reason
        if not skip_reason and not math.isfinite(mean.se):
            skip_reason = "not finite"
        if not skip_reason and Mean.of(score - column).beyond(
            CONTRADICTS, TOLERANCE * abs(mean.value)
        ):
            skip_reason = "score contradicts it"
        if skip_reason:
            notes.append(f"{name}: {skip_reason}")
            continue
        lost = int((~np.isfinite(column)).sum())
        left_out = f", with {lost} non-finite trajectories left out" if lost else ""
        notes.append(f"{name}: {candidate.support}{left_out}")
        slope = Mean.of(samples[f"{candidate.column}_slope"])
        return _with_step(replace(report, curvature_note="; ".join(notes)), name, mean, slope)
    return replace(report, curvature_note="; ".join(notes))


def _with_step(report: Curvature, method: str, curvature: Mean, slope: Mean) -> Curvature:
    step = gain = math.nan
    if curvature.value > 0 and curvature.beyond(2):
        # The slope is measured on fresh noise, so it is already lower for a noisy direction.
        sure = slope.value * (1 - (slope.se / slope.value) ** 2) if slope.beyond(1) else 0.0
        step = sure / curvature.value
        gain = sure * step / 2
    return replace(
        report,
        curvature_method=method,
        curvature=curvature.value,
        curvature_se=curvature.se,
        slope=slope.value,
        slope_se=slope.se,
        step_size=step,
        step_gain=gain,
    )


def _unless_rounded(method: str, candidate: Candidate, samples: Samples) -> Candidate:
    skip_reason, mean = samples.precision.skip_reason(method), candidate.mean(samples)
    if Mean.of(samples[f"{candidate.column}_shared"]).value > TOLERANCE * abs(mean.value) + mean.se:
        skip_reason = "the policy computes partly in float32, whose rounding swamps the differences"
    return Candidate(candidate.column, skip_reason, shown=False) if skip_reason else candidate


def _rounding(samples: Samples, level: str) -> float:
    """What rounding may add to the standard error of a level's mean."""
    return Mean.of(samples[f"{level}_rounding"]).value / math.sqrt(samples.count or 1)


def _unseen_jumps(samples: Samples) -> float:
    """What jumps at episode ends could add to the mean, though no difference straddled one.

    An event that n trials never show can still have a probability of 3 / n.
    """
    lengths = samples["length"]
    varied = (lengths != lengths[:1]).any()
    return 3 * Mean.of(samples["jump"]).value / samples.count if varied else 0.0


def _pathwise(samples: Samples, checked: bool, capabilities: Capabilities) -> Candidate:
    if capabilities.no_pathwise or samples.failure:
        reason = (
            capabilities.no_pathwise
            or f"the simulator has no second derivative ({samples.failure})"
        )
        return Candidate("pathwise", reason, shown=False)
    column, mean = samples["pathwise"], Mean.of(samples["pathwise"])
    if not math.isfinite(mean.se):
        return Candidate("pathwise", "not finite")
    tolerance = TOLERANCE * abs(mean.value) + mean.se
    level = "coarse" if _rounding(samples, "fine") > tolerance else "fine"
    error = samples[level] - column
    if capabilities.custom_backward:
        # Kinks and jumps upset a few trajectories, and a wrong double backward most of them.
        allowed = TOLERANCE * np.abs(samples[level]) + samples[f"{level}_rounding"]
        if np.mean(np.abs(error) > allowed, where=np.isfinite(error)) > 0.5:
            reason = "a hand-written backward gives a wrong second derivative"
            return Candidate("pathwise", reason, shown=False)
    if not checked:
        return Candidate("pathwise", support="not checked for kinks or jumps")
    # Agreement must be shown. Differences that are merely noisy are the mark of a kink or a jump.
    gap, wide = Mean.of(error), Mean.of(samples["coarse"] - column)
    doubt = max(
        abs(gap.value) + 2 * gap.se - 3 * _rounding(samples, level),
        wide.se - 3 * _rounding(samples, "coarse"),
    )
    if max(doubt, 0.0) + _unseen_jumps(samples) <= tolerance:
        return Candidate("pathwise", support="finite differences agree")
    return Candidate("pathwise", "finite differences do not confirm it (a kink, a jump or chaos)")


def _finite_difference(samples: Samples) -> Candidate:
    means = {level: Mean.of(samples[level]) for level in ("coarse", "fine")}
    change, rounding = Mean.of(samples["fine"] - samples["coarse"]), _rounding(samples, "fine")
    # The coarse level is less noisy, so it stands unless the fine one shows it to be off.
    level = "fine" if change.beyond(SIGNIFICANT, rounding) else "coarse"
    mean = means[level]
    if change.beyond(SIGNIFICANT, TOLERANCE * abs(mean.value) + rounding):
        return Candidate(level, "the value changes with the step size")
    unseen = _unseen_jumps(samples)
    smooth = change.se + unseen <= mean.se / 2
    if not smooth and not mean.beyond(SIGNIFICANT, SIGNIFICANT * unseen):
        return Candidate(level, "too noisy to converge")
    return Candidate(level, support="converged", extra_se=unseen)


def _score(samples: Samples, capabilities: Capabilities) -> Candidate:
    if capabilities.no_score:
        return Candidate("score", capabilities.no_score, shown=False)
    if Mean.of(samples["score"]).beyond(SIGNIFICANT):
        return Candidate("score", support="unbiased, and clear of its noise")
    return Candidate("score", "within its own noise; use more trajectories")
