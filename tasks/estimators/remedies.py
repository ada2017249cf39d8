"""From a remedy's name to its estimator, and the ladder that `remedies: true` tries."""

import math

import torch
from torch import Tensor

from ..core.backward import BackwardRule
from ..core.declining import Attempt
from ..core.trees import floats
from ..spec.remedies import Remedy
from .batch import Batch
from .damped import ByRule, TrajectoryClip
from .gae import Gae
from .protocol import Estimator

RATES = (0.99, 0.95, 0.9, 0.8, 0.6, 0.4)
WINDOWS = (64, 32, 16, 8, 4, 2)
LAMBDAS = (0.95, 0.8, 0.5)
# Places on the scale 1, 3, 10, 30, ..., counted from the batch's own norm.
STATE_RUNGS = (2, 1, 0, -1, -2, -3)
TRAJECTORY_RUNGS = (2, 0, -2)


def estimator_of(remedy: Remedy) -> Estimator:
    name, argument = remedy.label, remedy.argument or 0.0
    match remedy.kind:
        case "decay":
            return ByRule(name, BackwardRule(decay=argument))
        case "truncate":
            return ByRule(name, BackwardRule(truncate=int(argument)))
        case "state_clip":
            return ByRule(name, BackwardRule(state_clip=argument))
        case "detach_observation":
            return ByRule(name, BackwardRule(detach_observation=True))
        case "trajectory_clip":
            return TrajectoryClip(name, argument)
    return Gae(name, argument)


def ladder(batch: Batch) -> list[Remedy]:
    """Each remedy that applies, from mild to strong.

    Norms are rounded to a fixed scale, so cells with like norms share their labels, and a label
    means the same in every cell.
    """
    capabilities, horizon = batch.capabilities, batch.trajectories.horizon
    scores = [Remedy("gae", x) for x in LAMBDAS]
    if capabilities.not_differentiable:
        return scores
    # A rate's memory is 1 / (1 - rate) steps.
    rates = [x for x in RATES if (1 - x) * horizon >= 0.75]
    windows = [x for x in WINDOWS if x < horizon]
    if capabilities.single_pass:  # Each rung costs a rollout.
        rates, windows = rates[-2::-2][::-1], windows[-2::-2][::-1]
    state_norms = [] if capabilities.hides_state else _rungs(_undamped_norms(batch), STATE_RUNGS)
    return [
        *(Remedy("decay", x) for x in rates),
        *(Remedy("truncate", x) for x in windows),
        *(Remedy("state_clip", x) for x in state_norms),
        *(Remedy("trajectory_clip", x) for x in _rungs(batch.pathwise_norms, TRAJECTORY_RUNGS)),
        Remedy("detach_observation"),
        *scores,
    ]


def _undamped_norms(batch: Batch) -> Tensor:
    """How large each trajectory's state cotangent would get if no step amplified it.

    Its real norm is no guide, because that is the very thing that has exploded.
    """
    states = ()
    with Attempt():  # The remedies will then decline too, and say why.
        states = batch.vjp(BackwardRule(truncate=1, record_norms=True)).states
    squares = (x.reshape(*x.shape[:2], -1).double().square().sum(2) for x in floats(states))
    return sum(squares, torch.zeros_like(batch.trajectories.costs)).sqrt().sum(1)


def _rungs(norms: Tensor, places: tuple[int, ...]) -> list[float]:
    usable = norms[norms.isfinite() & (norms > 0)]
    middle = round(2 * math.log10(usable.median().item())) if len(usable) else 0
    steps = (divmod(middle + place, 2) for place in places)
    return [float(f"{3 if half else 1}e{power}") for power, half in steps]
