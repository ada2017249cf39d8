"""Central differences of each trajectory's loss, with the same noise on both sides."""

from itertools import pairwise

import torch
from torch import Tensor

from ..backends.simulator import Simulator
from ..core.actor import Actor
from ..core.randomness import BatchKey
from ..core.trajectories import Trajectories
from .score import STEP

# In units of the natural step. Each neighbouring pair gives one extrapolated value.
STEPS = (0.9, 0.3, 0.1)
LEVELS = ("coarse", "fine")


def differences(
    simulator: Simulator,
    keys: list[BatchKey],
    trajectories: Trajectories,
    direction: Tensor,
    scale: float,
    dtype: torch.dtype,
) -> dict[str, Tensor]:
    """For each level: the slope, the curvature, and the size of the curvature's rounding error.

    `jump` is what a trajectory would add if the longest step moved its episode's end by one.
    """
    found = []
    for size in STEPS:
        offset, step = simulator.problem.actor.representable(direction, size * scale)
        ahead, behind = (simulator.costs(keys, offset=sign * offset).sum(1) for sign in (1, -1))
        slope, curvature = (
            (ahead - behind) / (2 * step),
            (ahead + behind - 2 * trajectories.loss) / step**2,
        )
        found.append((step, torch.stack([slope, curvature])))

    rounding = torch.finfo(dtype).eps * trajectories.costs.abs().sum(1)
    lengths = trajectories.alive.sum(1)
    step_cost = trajectories.costs.abs().sum(1) / lengths
    columns = {"length": lengths, "jump": step_cost / found[0][0] ** 2}
    for level, ((long, far), (short, near)) in zip(LEVELS, pairwise(found), strict=True):
        # Richardson's extrapolation cancels the error that goes with the step's square.
        slope, curvature = near + (near - far) * short**2 / (long**2 - short**2)
        columns |= {level: curvature, f"{level}_slope": slope}
        columns[f"{level}_rounding"] = 4 * rounding / short**2
    return columns


def shared_rounding(
    actor: Actor,
    trajectories: Trajectories,
    columns: dict[str, Tensor],
    scale: float,
    dtype: torch.dtype,
) -> dict[str, Tensor]:
    """How far each difference may be off if the policy rounds its parameters to `dtype`.

    All trajectories share that error, so their standard error does not show it.
    """
    largest = max(p.detach().abs().max().item() for p in actor.weights.values() if p.numel())
    steps = dict(zip(LEVELS, STEPS[1:], strict=True)) | {"score": STEP}
    shared = {}
    for name, step in steps.items():
        if name in columns:
            change = torch.finfo(dtype).eps * largest * columns[f"{name}_slope"].nanmean().abs()
            shared[f"{name}_shared"] = (2 * change / (step * scale) ** 2).expand(len(trajectories))
    return shared
