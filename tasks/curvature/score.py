"""The score-function curvature, which needs no derivative of the simulator."""

import math

import torch
from torch import Tensor

from ..gradients.replay import Replay
from ..rollouts.actor import Actor
from ..rollouts.families import Head
from ..rollouts.tape import Tape

PILOT_TRAJECTORIES = 8
# In units of `natural_step`. The truncation error is about a twelfth of its square.
STEP = 0.05


def natural_step(actor: Actor, tape: Tape, direction: Tensor) -> float:
    """The distance along the direction that moves a trajectory's actions by one std in all.

    The noise smooths the mean loss over this distance, whatever the simulator does.
    """
    size = math.hypot(*(p.detach().norm().item() for p in actor.weights.values()))
    longest = max(size, 1.0) / 3
    pilot, step = tape[:PILOT_TRAJECTORIES], longest / 10
    base = _log_probs(pilot, pilot.heads)
    for _ in range(8):
        with actor.shifted(step / 10 * direction):
            change = _log_probs(pilot, Replay(actor, pilot).heads()) - base
        moved = 10 * change.square().sum(1).nanmean().sqrt().item()
        if math.isnan(moved):
            break
        step = min(step / min(max(moved, 1e-2), 1e2), longest)
        if 0.1 < moved < 10 or step == longest:
            break
    return step


def score_derivatives(
    actor: Actor, tape: Tape, advantage: Tensor, direction: Tensor, scale: float
) -> dict[str, Tensor]:
    """Each trajectory's estimate of the slope and the curvature.

    With l the log-probability of the actions so far, a cost is weighed by l'² + l''. The primes are
    central differences at fixed actions, which also see the kinks of a ReLU policy.
    """
    offset, step = actor.representable(direction, STEP * scale)
    sides = []
    for sign in (1, -1):
        with actor.shifted(sign * offset):
            sides.append(_log_probs(tape, Replay(actor, tape).heads()))
    first = (sides[0] - sides[1]) / (2 * step)
    second = (sides[0] + sides[1] - 2 * _log_probs(tape, tape.heads)) / step**2
    # What each step adds to l'² + l''. Its mean is 0 given the past, so any baseline may be used.
    increments = first * (2 * first.cumsum(1) - first) + second
    return {"score_slope": (advantage * first).sum(1), "score": (advantage * increments).sum(1)}


def _log_probs(tape: Tape, heads: Head) -> Tensor:
    samples = tape.samples.double() if tape.samples.is_floating_point() else tape.samples
    log_probs = tape.family.log_prob(tuple(part.double() for part in heads), samples)
    return torch.where(tape.alive, log_probs.reshape(*tape.alive.shape, -1).sum(2), 0.0)
