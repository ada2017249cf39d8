"""The score-function curvature, which needs no derivative of the simulator."""

from torch import Tensor

from ..core.actor import Actor
from ..core.trajectories import Trajectories
from ..per_sample.replay import Replay
from .differences import representable

# In units of `natural_step`. The truncation error is about a twelfth of its square.
STEP = 0.05


def score_derivatives(
    actor: Actor, trajectories: Trajectories, advantage: Tensor, direction: Tensor, scale: float
) -> dict[str, Tensor]:
    """Each trajectory's estimate of the slope and the curvature.

    With l the log-probability of the actions so far, a cost is weighed by l'² + l''. The primes are
    central differences at fixed actions, which also see the kinks of a ReLU policy.
    """
    offset = representable(actor, STEP * scale * direction)
    step = offset.to(direction) @ direction
    sides = []
    for sign in (1, -1):
        with actor.shifted(sign * offset):
            sides.append(Replay(actor, trajectories).log_probs())
    first = (sides[0] - sides[1]) / (2 * step)
    second = (sides[0] + sides[1] - 2 * Replay(actor, trajectories).log_probs()) / step**2
    # What each step adds to l'² + l''. Its mean is 0 given the past, so any baseline may be used.
    increments = first * (2 * first.cumsum(1) - first) + second
    return {"score_slope": (advantage * first).sum(1), "score": (advantage * increments).sum(1)}
