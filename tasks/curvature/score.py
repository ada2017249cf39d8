"""The score-function curvature, which needs no derivative of the simulator."""

import math

from torch import Tensor

from ..core.actor import Actor
from ..core.trajectories import Trajectories
from ..per_sample.replay import Replay

PILOT_TRAJECTORIES = 8
# In units of `natural_step`. The truncation error is about a twelfth of its square.
STEP = 0.05


def natural_step(actor: Actor, trajectories: Trajectories, direction: Tensor) -> float:
    """The distance along the direction that moves a trajectory's actions by one std in all.

    The noise smooths the mean loss over this distance, whatever the simulator does.
    """
    size = math.hypot(*(p.detach().norm().item() for p in actor.weights.values()))
    longest = max(size, 1.0) / 3
    pilot, step = trajectories[:PILOT_TRAJECTORIES], longest / 10
    base = Replay(actor, pilot).log_probs()
    for _ in range(8):
        with actor.shifted(step / 10 * direction):
            change = Replay(actor, pilot).log_probs() - base
        moved = 10 * change.square().sum(1).nanmean().sqrt().item()
        if math.isnan(moved):
            break
        step = min(step / min(max(moved, 1e-2), 1e2), longest)
        if 0.1 < moved < 10 or step == longest:
            break
    return step


def score_derivatives(
    actor: Actor, trajectories: Trajectories, advantage: Tensor, direction: Tensor, scale: float
) -> dict[str, Tensor]:
    """Each trajectory's estimate of the slope and the curvature.

    With l the log-probability of the actions so far, a cost is weighed by l'² + l''. The primes are
    central differences at fixed actions, which also see the kinks of a ReLU policy.
    """
    offset, step = actor.representable(direction, STEP * scale)
    sides = []
    for sign in (1, -1):
        with actor.shifted(sign * offset):
            sides.append(Replay(actor, trajectories).log_probs())
    first = (sides[0] - sides[1]) / (2 * step)
    second = (sides[0] + sides[1] - 2 * Replay(actor, trajectories).log_probs()) / step**2
    # What each step adds to l'² + l''. Its mean is 0 given the past, so any baseline may be used.
    increments = first * (2 * first.cumsum(1) - first) + second
    return {"score_slope": (advantage * first).sum(1), "score": (advantage * increments).sum(1)}
