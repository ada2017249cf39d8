"""The unit of distance in parameter space, which the policy's own noise sets."""

import math

from torch import Tensor

from ..core.actor import Actor
from ..core.trajectories import Trajectories
from ..per_sample.replay import Replay

TRAJECTORIES = 16
# Each trial changes the distance by a factor of up to 100.
TRIALS = 12
# How far the policy's response may depart from a straight line.
BEND = 0.3


def natural_step(actor: Actor, trajectories: Trajectories, direction: Tensor) -> float:
    """The distance along the direction that moves a trajectory's actions by one std in all.

    The noise smooths the mean loss over this distance, whatever the simulator does. It is shortened
    if the policy saturates first. Only the policy runs, on the observations that it saw.
    """
    replay = Replay(actor, trajectories[:TRAJECTORIES])
    base = replay.log_probs()

    def change(distance: float) -> Tensor:
        with actor.shifted(distance * direction):
            return replay.log_probs() - base

    guess = (actor.flatten(list(actor.weights.values())).double().norm().item() or 1.0) / 30
    step = guess
    for _ in range(TRIALS):
        moved = 10 * _size(change(step / 10))
        if math.isnan(moved):
            return guess
        step /= min(max(moved, 1e-2), 1e2)
        if 0.3 < moved < 3:
            break
    if moved == 0:
        return 10 * guess

    for _ in range(TRIALS):
        # Only the odd part counts: a linear policy's log-probability has an even part too.
        far, near = (change(x) - change(-x) for x in (step, step / 10))
        bend, straight = _size(far - 10 * near), 10 * _size(near)
        if bend <= BEND * straight or straight == 0:
            break
        step /= 2 if bend < 2 * BEND * straight else 10
    return step


def _size(change: Tensor) -> float:
    return change.square().sum(1).nanmean().sqrt().item()
