"""Where to measure the loss next, when each measurement costs a rollout."""

import math
from collections.abc import Callable
from itertools import pairwise

from .covariance import Array
from .line import Line, Losses, apart, ratio
from .mean import Mean

CLEAR = 3  # standard errors
# Ratios of distances. A step within NEAR of a parabola's minimum gets 90% of its fall.
NEAR, TIGHT = 1.3, 2.2
LEAP, BLIND_LEAP, FIRST_LEAP, LONGEST_LEAP = 3.0, 5.0, 8.0, 100.0
# The loss is level between two steps if it changes by less than this share of its fall.
LEVEL = 0.02
# Rollouts that are kept for closing in on a minimum. Any others may look for a lower one.
RESERVE = 3


def search(measure: Callable[[float], Array], known: Losses, rollouts: int) -> dict[float, Array]:
    """`known`, with the losses at up to `rollouts` more distances around the lowest loss.

    `measure` gives each trajectory's loss at a distance, on the noise of `known`. That holds 0 and
    at least two other distances, one of them positive.
    """
    losses = dict(known)
    for left in range(rollouts, 0, -1):
        if (distance := next_distance(Line(losses), left)) is None:
            break
        losses[distance] = measure(distance)
    return losses


def next_distance(line: Line, left: int) -> float | None:
    """None if a further measurement would add little. `left` counts this one too."""
    if line.diverges(0.0):
        return None
    sound = [x for x in line.steps if not line.diverges(x)]
    best, last = max([0.0, *sound], key=lambda x: line.means[x].low(1)), line.steps[-1]
    around = _around(line, best)
    vertex = _vertex(line, around)
    leap = FIRST_LEAP if len(line.steps) == 1 else LEAP
    may_fall = line.means[last].high(CLEAR) >= 0
    if vertex is None and may_fall and not line.means[best].low(CLEAR) > 0:
        # All is noise so far, and a longer step changes the loss by more.
        return max(leap, BLIND_LEAP) * last
    if best == 0:
        if vertex is None or vertex * NEAR > line.steps[0]:
            return None if _uphill(line) else line.steps[0] / BLIND_LEAP
        return vertex if vertex > 0 else None
    levels_off = _levels_off(line, best)
    if best == last and not levels_off and (vertex is None or vertex * NEAR > last):
        return min(_beyond(line, around, vertex, leap), LONGEST_LEAP * last)
    if left > RESERVE and may_fall and not levels_off:
        return LEAP * last
    return _between(line, best, vertex)


def shortlist(line: Line, count: int) -> list[float]:
    """The `count` steps that other trajectories may yet show to be the best."""
    sound = [x for x in line.steps if not line.diverges(x)]
    surest = sorted(sound, key=lambda x: -line.means[x].low(1))[:1]
    return [*dict.fromkeys(surest + sorted(sound, key=lambda x: -line.means[x].high(0.5)))][:count]


def _around(line: Line, best: float) -> list[float]:
    """Three distances near `best`. A mirror image stands in for 0, which halves the noise."""
    place = min(line.distances.index(best), len(line.distances) - 2)
    first, middle, last = line.distances[max(place - 1, 0) :][:3]
    mirrored = -middle in line.falls and middle > 0 and ratio(last, middle) > LEAP
    return [-middle if mirrored else first, middle, last]


def _vertex(line: Line, through: list[float]) -> float | None:
    """The minimum of the parabola through three distances, if it clearly has one."""
    curvature = Mean.of(line.derivative(2, through))
    if not curvature.low(CLEAR) > 0:
        return None
    # A curvature that stands out from its noise tends to be too large.
    shrunk = curvature.value * math.sqrt(1 - (curvature.se / curvature.value) ** 2)
    return -Mean.of(line.derivative(1, through)).value / shrunk


def _uphill(line: Line) -> bool:
    behind = [x for x in line.distances if x < 0][-1:]
    slope = Mean.of(line.derivative(1, [*behind, 0.0, line.steps[0]]))
    return bool(behind) and slope.low(CLEAR) > 0


def _levels_off(line: Line, best: float) -> bool:
    """Whether the two longest steps give the same fall, though they are far apart."""
    short, long = [0.0, *line.steps][-2:]
    near, far = line.means[short].value, line.means[long].value
    return ratio(short, long) < 0.5 and abs(far - near) < LEVEL * line.means[best].value


def _beyond(line: Line, around: list[float], vertex: float | None, leap: float) -> float:
    """The loss is lowest at the longest step."""
    last = around[-1]
    if vertex is not None:
        return max(vertex, TIGHT * last)
    # A loss that bends the other way, or by too little to see, may turn about this far away.
    slope, curvature = (Mean.of(line.derivative(order, around, last)) for order in (1, 2))
    bend = math.hypot(curvature.value, curvature.se / 2)
    return max(leap * last, 0.6 * (last - slope.value / bend)) if bend > 0 else math.inf


def _between(line: Line, best: float, vertex: float | None) -> float | None:
    """The lowest loss lies between the neighbours of `best`."""
    place = line.steps.index(best)
    steps = line.steps[max(place - 1, 0) : place + 2]
    if vertex is not None and vertex > 0 and all(apart(vertex, x) > NEAR for x in steps):
        return vertex
    edges = steps if place else [best / LEAP, *steps]
    short, long = max(pairwise(edges), key=lambda pair: apart(*pair))
    return math.sqrt(short * long) if apart(short, long) > TIGHT else None
