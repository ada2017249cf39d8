"""The curvature stage: one block of fresh trajectories, measured along the direction."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ..gradients.block import Facts, baseline_costs
from ..gradients.channels import advantages
from ..rollouts.randomness import Draw, Purpose
from ..rollouts.simulation import Simulation
from ..rollouts.tape import Tape
from ..spread import Array
from .differences import differences
from .pathwise import differentiate
from .score import natural_step, score_derivatives


@dataclass(frozen=True)
class Samples:
    """A few numbers for each trajectory, by name. NaN where one was not measured."""

    columns: dict[str, Array]
    count: int = 0
    custom_backward: bool = False
    failure: str = ""
    """Why the simulator gave no second derivative."""
    scale: float = np.nan
    """The first block's natural step, if it was measured."""
    steps: int = 0

    def __getitem__(self, name: str) -> Array:
        return self.columns.get(name, np.full(self.count, np.nan))

    def merge(self, other: Self) -> Self:
        return type(self)(
            {
                name: np.concatenate([self[name], other[name]])
                for name in self.columns | other.columns
            },
            self.count + other.count,
            self.custom_backward or other.custom_backward,
            self.failure or other.failure,
            self.scale,
            self.steps + other.steps,
        )


def measure_block(
    simulation: Simulation,
    block: int,
    direction: Tensor,
    methods: Collection[str],
    facts: Facts,
    pieces: int = 1,
) -> Samples:
    actor, steps, count = simulation.actor, simulation.steps_taken, simulation.kept(block)
    draws = simulation.pieces(simulation.draw(block, Purpose.CURVATURE), pieces)
    columns: dict[str, Tensor] = {}
    custom_backward, failure, scale = False, "", np.nan
    if "pathwise" in methods and not facts.no_pathwise:
        try:
            parts = [
                differentiate(simulation, draw, direction, facts.only_linear) for draw in draws
            ]
        except (torch.OutOfMemoryError, MemoryError):
            raise
        except Exception as error:  # A first-order simulator can fail here in any way.
            failure = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        else:
            columns["pathwise"] = torch.cat([part.curvature for part in parts])
            columns["pathwise_slope"] = torch.cat([part.slope for part in parts])
            custom_backward = any(part.custom_backward for part in parts)

    # A hand-written backward is checked even if no one asked.
    with_differences = "finite_difference" in methods or custom_backward
    if with_differences or "score" in methods:
        tape = record(simulation, draws)
        scale = natural_step(actor, tape, direction)
        if with_differences:
            columns |= differences(simulation, draws, tape, direction, scale)
        if "score" in methods:
            baseline = baseline_costs(simulation, draws, slice(None))
            advantage = advantages(tape.costs, baseline, simulation.settings)
            found = score_derivatives(actor, tape, advantage, direction, scale)
            columns["score_slope"], columns["score"] = found

    arrays = {name: x[:count].detach().double().cpu().numpy() for name, x in columns.items()}
    return Samples(arrays, count, custom_backward, failure, scale, simulation.steps_taken - steps)


@torch.no_grad()
def record(simulation: Simulation, draws: list[Draw]) -> Tape:
    return Tape.join([simulation.roll(simulation.start(draw)).tape() for draw in draws])
