"""The mean loss along the direction, on shared noise."""

import math

import numpy as np
import torch
from torch import Tensor

from ..backends.simulator import Simulator
from ..core.randomness import Purpose
from ..spec.results import Result
from ..stats.mean import Mean
from .natural_step import natural_step


def profile(simulator: Simulator, direction: Tensor, step: float) -> Result:
    """From half a step back to well past the predicted minimum."""
    problem, points = simulator.problem, simulator.problem.settings.profile
    blocks = [simulator.keys(block, Purpose.PROFILE) for block in range(problem.blocks)]
    if not math.isfinite(step) or step == 0:
        step = natural_step(problem.actor, simulator.trajectories(blocks[0]), direction)
    offsets = np.sort(
        (max(round((points - 1) / 6), 1) - np.arange(points)) * (3 * step / (points - 1))
    )
    losses = [
        torch.stack([simulator.costs(keys, offset=float(x) * direction).sum(1) for x in offsets])
        for keys in blocks
    ]
    table = torch.cat(losses, 1)[:, : problem.settings.trajectories].cpu().numpy()
    centre = table[np.flatnonzero(offsets == 0)[0]]
    table, centre = table[:, np.isfinite(centre)], centre[np.isfinite(centre)]
    errors = [Mean.of(row - centre).se for row in table]
    return Result({"profile_offset": offsets, "profile_loss": table.mean(1), "profile_se": errors})
