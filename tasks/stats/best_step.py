"""The best of a few measured steps, and a fall in the loss that choosing it has not inflated."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from .covariance import Array
from .line import Line, apart
from .mean import Mean

FOLDS = 4
# The chance of taking a step where none lowers the loss.
FALSE_STEPS = 0.025


@dataclass(frozen=True)
class BestStep:
    """The fields are result variables."""

    step_note: str = ""
    best_step: float = math.nan
    best_gain: float = math.nan
    best_gain_se: float = math.nan
    secant_curvature: float = math.nan
    secant_curvature_se: float = math.nan


@np.errstate(all="ignore")
def best_step(distances: Sequence[float], losses: Sequence[Array], searched: int = 0) -> BestStep:
    """The step with the lowest mean loss, among those whose fall is significant.

    The fall at the lowest of several noisy means is too large on average. So the gain is
    cross-validated: each trajectory's fall is taken at the step that the other folds choose.

    Args:
        distances: Where the loss was measured. Steps are positive, and one distance is 0.
        losses: For each distance, each trajectory's loss. All distances share their noise.
        searched: How many of the first trajectories were used to pick the distances. They are left
            out of the gain, unless they are more than half of all.
    """
    line = Line(dict(zip(map(float, distances), losses, strict=True)))
    if line.diverges(0.0):
        return BestStep("fewer than 2 trajectories have a finite loss")
    steps = [x for x in line.steps if not line.diverges(x)]
    if not steps:
        return BestStep("the loss is not finite at any step that was tried", 0.0, 0.0, 0.0)
    count = len(line.falls[0.0])
    errors = -float(stdtrit(count - 1, FALSE_STEPS / len(steps)))

    def choice(rows: NDArray[np.bool]) -> float:
        means = {x: Mean.of(line.falls[x][rows]) for x in steps}
        clear = [x for x in steps if means[x].low(errors) > 0]
        if clear:
            return max(clear, key=lambda x: means[x].value)
        return max(steps, key=lambda x: np.nan_to_num(np.divide(means[x].value, means[x].se)))

    fold = np.arange(count) % FOLDS
    step, held_out = choice(fold >= 0), np.full(count, np.nan)
    for k in range(min(FOLDS, count)):
        held_out[fold == k] = line.falls[choice(fold != k)][fold == k]
    first = searched if 2 * searched <= count else 0
    gain, plain = Mean.of(held_out[first:]), Mean.of(line.falls[step][first:])
    secant = _secant(line, step)
    if not (line.means[step].low(errors) > 0 and gain.value > 0):
        note = "no step that was tried lowers the loss by more than its noise"
        return BestStep(note, 0.0, 0.0, 0.0, secant.value, secant.se)
    # Where the folds disagree, the gain is less sure than the scatter of its terms shows.
    se = math.hypot(max(gain.se, plain.se), plain.value - gain.value)
    return BestStep("", step, gain.value, se, secant.value, secant.se)


def _secant(line: Line, step: float) -> Mean:
    """The parabola goes through 0, the step, and the distance that is most like it in size."""
    others = [x for x in line.distances if x not in (0, step) and not line.diverges(x)]
    third = min(others, key=lambda x: apart(x, step), default=None)
    return Mean() if third is None else Mean.of(line.derivative(2, [0.0, step, third]))
