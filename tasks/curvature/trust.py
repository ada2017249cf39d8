"""Which method's curvature to report."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ..spec.capabilities import Capabilities
from ..stats.covariance import Array
from ..stats.mean import Mean
from .differences import WIDTHS, Level, Stencils, levels
from .samples import Samples
from .score import STEP

UNRESOLVED = "unresolved"
TOLERANCE = 0.02
# In standard errors. The score curvature has heavy tails, so it must be far out to contradict.
SIGNIFICANT = 3
CONTRADICTS = 4
# A noisy value is reported if its standard error is at most this share of the yardstick.
RESOLVED = 0.5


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
    curvature: Array
    slope: Array
    skip_reason: str = ""
    """Why it cannot be trusted, or ""."""
    support: str = ""
    shown: bool = True
    """False if its own number is known to be meaningless."""
    extra_se: float = 0.0
    shared_rounding: float = 0.0

    @cached_property
    def mean(self) -> Mean:
        mean = Mean.of(self.curvature) if self.shown else Mean()
        return Mean(mean.value, math.hypot(mean.se, self.extra_se))


@np.errstate(all="ignore")
def trusted(
    samples: Samples,
    methods: Sequence[str],
    capabilities: Capabilities,
    stencils: Stencils,
    yardstick: float,
) -> Curvature:
    """The first of pathwise, finite differences and score that nothing speaks against.

    `yardstick` is the size of the curvature over longer distances, against which a standard error
    is judged. Judging it against the value itself would report only the overestimates.
    """
    found = levels(samples, stencils)
    judges: dict[str, Callable[[], Candidate]] = {
        "pathwise": lambda: _pathwise(samples, found, "finite_difference" in methods, capabilities),
        "finite_difference": lambda: _finite_difference(samples, found, yardstick),
        "score": lambda: _score(samples, stencils, capabilities, yardstick),
    }
    candidates = {
        name: _unless_rounded(name, judge(), samples)
        for name, judge in judges.items()
        if name in methods
    }
    # A score that rounding has spoilt contradicts nothing.
    score = samples["score"] if "score" in candidates and candidates["score"].shown else np.nan
    report = Curvature(
        "",
        curvature_by_method=[candidates[name].mean.value for name in methods],
        curvature_se_by_method=[candidates[name].mean.se for name in methods],
    )
    notes = []
    for name, candidate in candidates.items():
        mean, skip_reason = candidate.mean, candidate.skip_reason
        if not skip_reason and not math.isfinite(mean.se):
            skip_reason = "not finite"
        allowance = TOLERANCE * abs(mean.value) + candidate.extra_se
        if not skip_reason and Mean.of(score - candidate.curvature).beyond(CONTRADICTS, allowance):
            skip_reason = "score contradicts it"
        if skip_reason:
            notes.append(f"{name}: {skip_reason}")
            continue
        lost = int((~np.isfinite(candidate.curvature)).sum())
        left_out = f", with {lost} non-finite trajectories left out" if lost else ""
        notes.append(f"{name}: {candidate.support}{left_out}")
        slope = Mean.of(candidate.slope)
        report = replace(report, curvature_method=name, slope=slope.value, slope_se=slope.se)
        report = replace(report, curvature=mean.value, curvature_se=mean.se)
        break
    return replace(report, curvature_note="; ".join(notes))


@np.errstate(all="ignore")
def wrong_double_backward(samples: Samples, found: Sequence[Level]) -> str:
    """The reason to distrust a hand-written backward's second derivative, or ""."""
    if not found or not math.isfinite(Mean.of(samples["pathwise"]).se):
        return ""
    level = _finest(samples, found)
    error = level.curvature - samples["pathwise"]
    allowed = TOLERANCE * np.abs(level.curvature) + level.rounding
    allowed += 3 * level.truncation if len(found) == 1 else 0.0
    # Kinks and jumps upset a few trajectories, and a wrong double backward most of them.
    if 2 * np.sum(np.abs(error) > allowed) > np.isfinite(error).sum():
        return "a hand-written backward gives a wrong second derivative"
    return ""


def _unless_rounded(method: str, candidate: Candidate, samples: Samples) -> Candidate:
    skip_reason, mean = samples.precision.skip_reason(method), candidate.mean
    if not skip_reason and candidate.shared_rounding > TOLERANCE * abs(mean.value) + mean.se:
        skip_reason = "the policy computes partly in float32, whose rounding swamps the differences"
    return replace(candidate, skip_reason=skip_reason, shown=False) if skip_reason else candidate


def _unseen_jumps(samples: Samples) -> float:
    """What jumps at episode ends could add to the mean, though no difference straddled one.

    An event that n trials never show can still have a probability of 3 / n.
    """
    lengths = samples["length"]
    if not (lengths != lengths[:1]).any():
        return 0.0
    step_cost = Mean.of(samples["magnitude"] / lengths).value
    return 3 * step_cost / (WIDTHS[0] * samples.scale) ** 2 / samples.count


def _tolerance(samples: Samples) -> float:
    mean = Mean.of(samples["pathwise"])
    return TOLERANCE * abs(mean.value) + mean.se


def _finest(samples: Samples, found: Sequence[Level]) -> Level:
    """The narrowest level, unless rounding hides what it is to check."""
    return found[0] if found[-1].rounding_se > _tolerance(samples) else found[-1]


def _pathwise(
    samples: Samples, found: Sequence[Level], checked: bool, capabilities: Capabilities
) -> Candidate:
    column = samples["pathwise"]
    candidate = Candidate(column, samples["pathwise_slope"])
    if reason := capabilities.no_second_derivative or samples.failure:
        return replace(candidate, skip_reason=reason, shown=False)
    if not math.isfinite(candidate.mean.se):
        return replace(candidate, skip_reason="not finite")
    if capabilities.custom_backward and not found:
        reason = "no finite differences vouch for a hand-written backward's second derivative"
        return replace(candidate, skip_reason=reason, shown=False)
    if not checked:
        return replace(candidate, support="not checked for kinks or jumps")
    if found:
        # Agreement must be shown. Differences that are merely noisy mark a kink or a jump.
        level = _finest(samples, found)
        gap = Mean.of(level.curvature - column)
        doubt = abs(gap.value) + 2 * gap.se - 3 * level.rounding_se
        doubt = max(doubt, Mean.of(found[0].curvature - column).se - 3 * found[0].rounding_se, 0.0)
        if doubt + _unseen_jumps(samples) <= _tolerance(samples):
            return replace(candidate, support="finite differences agree")
    reason = "finite differences do not confirm it (a kink, a jump or chaos)"
    return replace(candidate, skip_reason=reason)


def _finite_difference(samples: Samples, found: Sequence[Level], yardstick: float) -> Candidate:
    if not found:
        missing = np.full(samples.count, np.nan)
        return Candidate(missing, missing, "not finite")
    coarse, fine, unseen = found[0], found[-1], _unseen_jumps(samples)
    change = Mean.of(fine.curvature - coarse.curvature)
    # The coarse level is less noisy, so it stands unless the fine one shows it to be off.
    stands = not change.beyond(SIGNIFICANT, fine.rounding_se) and (
        coarse.mean.se <= math.hypot(fine.mean.se, fine.rounding_se)
    )
    level = coarse if stands else fine
    mean, extra_se = level.mean, math.hypot(level.truncation, unseen)
    candidate = Candidate(
        level.curvature, level.slope, extra_se=extra_se, shared_rounding=level.shared_rounding
    )
    allowance = TOLERANCE * abs(mean.value) + fine.rounding_se + SIGNIFICANT * coarse.truncation
    if change.beyond(SIGNIFICANT, allowance):
        return replace(candidate, skip_reason="the value changes with the step size")
    smooth = len(found) > 1 and change.se + unseen <= mean.se / 2
    if not smooth and candidate.mean.se > RESOLVED * yardstick:
        return replace(candidate, skip_reason="too noisy to converge")
    return replace(candidate, support="converged")


def _score(
    samples: Samples, stencils: Stencils, capabilities: Capabilities, yardstick: float
) -> Candidate:
    slope = samples["score_slope"]
    shared = stencils.shared_rounding(samples, slope, STEP * samples.scale)
    candidate = Candidate(samples["score"], slope, shared_rounding=shared)
    if capabilities.no_score:
        return replace(candidate, skip_reason=capabilities.no_score, shown=False)
    if candidate.mean.se > RESOLVED * yardstick:
        return replace(candidate, skip_reason="too noisy; use more trajectories")
    return replace(candidate, support="unbiased")
