"""How far to step: the best of the measured losses, and the local parabola held against them."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from ..stats.best_step import BestStep, best_step
from ..stats.covariance import Array
from ..stats.line import Line
from ..stats.mean import Mean
from .differences import WIDTHS
from .pilot import MOST_STEPS, Pilot
from .samples import Samples
from .trust import SIGNIFICANT, Curvature

# Every cell stores this many measured points, with NaN for those that it did not use.
POINTS = len(WIDTHS) + 1 + MOST_STEPS
# How far the measured loss may stray from the parabola, as a share of the fall that it predicts.
STRAY = 0.25


def _unmeasured() -> Array:
    return np.full(POINTS, np.nan)


@dataclass(frozen=True)
class Search:
    """The fields are result variables."""

    search_step: Array = field(default_factory=_unmeasured)
    search_gain: Array = field(default_factory=_unmeasured)
    search_gain_se: Array = field(default_factory=_unmeasured)


@np.errstate(all="ignore")
def measured_falls(pilot: Pilot, samples: Samples) -> dict[float, Mean]:
    """The mean fall at each distance, on all the trajectories that were run there."""
    return Line(pilot.losses).means | Line(samples.losses).means if samples.losses else {}


def search_points(falls: dict[float, Mean]) -> Search:
    found = Search()
    for k, step in enumerate(x for x in sorted(falls) if x > 0):
        found.search_step[k] = step
        found.search_gain[k], found.search_gain_se[k] = falls[step].value, falls[step].se
    return found


def measured_step(pilot: Pilot, samples: Samples) -> BestStep:
    found = best_step(list(samples.losses), list(samples.losses.values()), len(pilot.losses[0.0]))
    longest = "this is the longest step that was tried, and a longer one may gain more"
    notes = [longest if found.best_step == max(pilot.losses) else found.step_note]
    return replace(found, step_note="; ".join(filter(None, [*notes, samples.step_error])))


@np.errstate(all="ignore")
def yardstick(pilot: Pilot, samples: Samples, best: BestStep) -> float:
    """How large the curvature surely is on average, over distances beyond the differences' own.

    It is infinite if no loss was measured, so that a value is then reported with whatever error.
    """
    if not samples.losses:
        return math.inf
    width = pilot.stencils.widths[0]
    sizes = [
        Mean.of(Line(samples.losses).derivative(2, [-width, 0.0, width])),
        Mean(best.secant_curvature, best.secant_curvature_se),
    ]
    if best.best_step > 0:  # The parabola whose minimum is at the best step.
        sizes.append(
            Mean(*(2 * x / best.best_step**2 for x in (best.best_gain, best.best_gain_se)))
        )
        if best.best_step > width and len(pilot.stencils.widths) == 1:
            sizes[0] = Mean.of(Line(samples.losses).derivative(2, [-width, 0.0, best.best_step]))
    return max([0.0, *(abs(x.value) - x.se for x in sizes if math.isfinite(x.se))])


def with_parabola(report: Curvature, falls: dict[float, Mean], searched: bool) -> Curvature:
    """With the minimum of the local parabola, unless the measured losses contradict it."""
    curvature, slope = (
        Mean(report.curvature, report.curvature_se),
        Mean(report.slope, report.slope_se),
    )
    if not curvature.low(2) > 0:
        return report
    # The slope is measured on fresh noise, so it is already lower for a noisy direction.
    sure = slope.value * (1 - (slope.se / slope.value) ** 2) if slope.beyond(1) else 0.0
    step = sure / curvature.value
    gain = sure * step / 2

    def strays(distance: float) -> bool:
        fall, predicted = falls[distance], distance * (slope.value - curvature.value * distance / 2)
        return not abs(fall.value - predicted) <= STRAY * gain + SIGNIFICANT * fall.se

    on_the_way = [x for x in falls if step and 0 < x / step <= 1.5]
    most = max((x.high(SIGNIFICANT) for x in falls.values() if x.se >= 0), default=math.inf)
    out_of_reach = searched and step > 0 and bool(on_the_way) and (1 - STRAY) * gain > most
    if out_of_reach or any(map(strays, on_the_way)):
        note = f"{report.curvature_note}; the measured loss leaves its parabola before the minimum"
        return replace(report, curvature_note=note)
    return replace(report, step_size=step, step_gain=gain)
