"""Where to measure the loss next, when each measurement costs a rollout."""

import math
from collections.abc import Callable
from itertools import pairwise

from .covariance import Array
from .line import Line, Losses
from .mean import Mean

CLEAR = 2  # standard errors
# Ratios of distances. A step within NEAR of a parabola's minimum gets 90% of its fall.
NEAR, TIGHT = 1.3, 2.2
LEAP, LONGEST_LEAP = 5.0, 100.0


def search(measure: Callable[[float], Array], known: Losses, rollouts: int) -> dict[float, Array]:
    """`known`, with the losses at up to `rollouts` more distances around the lowest loss.

    `measure` gives each trajectory's loss at a distance, on the noise of `known`. That holds 0 and
    at least two other distances, one of them positive.
    """
    losses = dict(known)
    for _ in range(rollouts):
        if (distance := next_distance(Line(losses))) is None:
            break
        losses[distance] = measure(distance)
    return losses


def next_distance(line: Line) -> float | None:
    """None if a further measurement would add little."""
    if line.diverges(0.0):
        return None
    sound = [x for x in line.steps if not line.diverges(x)]
    best = max([0.0, *sound], key=lambda x: line.means[x].low(1))
    last = line.steps[-1]
    place = min(line.distances.index(best), len(line.distances) - 2)
    around = line.distances[max(place - 1, 0) :][:3]
    vertex = _vertex(line, around)
    if vertex is None and not line.means[best].low(CLEAR) > 0 and line.means[last].high(CLEAR) >= 0:
        return LEAP * last  # All is noise so far, and a longer step changes the loss by more.
    if best == 0:
        if vertex is None or vertex * NEAR > line.steps[0]:
            return None if _uphill(line) else line.steps[0] / LEAP
        return vertex if vertex > 0 else None
    if best == last and (vertex is None or vertex * NEAR > last):
        return _beyond(line, around, vertex)
    return _between(line, best, vertex)


def shortlist(line: Line, count: int) -> list[float]:
    """The `count` steps that other trajectories may yet show to be the best."""
    sound = [x for x in line.steps if not line.diverges(x)]
    surest = sorted(sound, key=lambda x: -line.means[x].low(1))[:1]
    return [*dict.fromkeys(surest + sorted(sound, key=lambda x: -line.means[x].high(0.5)))][:count]


def _vertex(line: Line, through: list[float]) -> float | None:
    """The minimum of the parabola through three distances, if it clearly has one."""
    curvature = Mean.of(line.derivative(2, through))
    if not curvature.low(CLEAR) > 0:
        return None
    return -Mean.of(line.derivative(1, through)).value / curvature.value


def _uphill(line: Line) -> bool:
    behind = [x for x in line.distances if x < 0][-1:]
    slope = Mean.of(line.derivative(1, [*behind, 0.0, line.steps[0]]))
    return bool(behind) and slope.low(CLEAR) > 0


def _beyond(line: Line, around: list[float], vertex: float | None) -> float:
    """The loss is lowest at the longest step."""
    last = around[-1]
    if vertex is not None:
        return min(max(vertex, 1.6 * last), LONGEST_LEAP * last)
    # The slope will have changed by as much as itself after about this distance.
    slope, curvature = (Mean.of(line.derivative(order, around, last)) for order in (1, 2))
    bend = math.hypot(curvature.value, curvature.se)
    reach = last - slope.value / bend if bend > 0 else math.inf
    return min(max(reach, LEAP * last), LONGEST_LEAP * last)


def _between(line: Line, best: float, vertex: float | None) -> float | None:
    """The lowest loss lies between the neighbours of `best`."""
    place = line.steps.index(best)
    steps = line.steps[max(place - 1, 0) : place + 2]
    if vertex is not None and vertex > 0 and all(_ratio(vertex, x) > NEAR for x in steps):
        return vertex
    short, long = max(pairwise(steps), key=lambda pair: pair[1] / pair[0], default=(best, best))
    if long / short > TIGHT:
        return math.sqrt(short * long)
    return best / 2 if place == 0 and vertex is None else None


def _ratio(a: float, b: float) -> float:
    return max(a / b, b / a)
