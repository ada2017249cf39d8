"""The curvature stage: one block of fresh trajectories, measured along the direction."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ..fallback import Attempt
from ..gradients.block import Facts
from ..gradients.channels import advantages
from ..gradients.cotangents import zero_noise_costs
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
    failure: str = ""
    """Why the simulator gave no second derivative."""
    steps: int = 0
    compile_failure: str = ""

    def __getitem__(self, name: str) -> Array:
        return self.columns.get(name, np.full(self.count, np.nan))

    def merge(self, other: Self) -> Self:
        return type(self)(
            {
                name: np.concatenate([self[name], other[name]])
                for name in self.columns | other.columns
            },
            self.count + other.count,
            self.failure or other.failure,
            self.steps + other.steps,
            self.compile_failure or other.compile_failure,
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
    failure, rollouts = "", [None] * len(draws)
    if "pathwise" in methods and not facts.no_pathwise:
        with Attempt() as attempt:
            found = [differentiate(simulation, x, direction, facts.custom_backward) for x in draws]
            parts, rollouts = zip(*found, strict=True)  # type: ignore[assignment]
            columns["pathwise"] = torch.cat([part.curvature for part in parts])
            columns["pathwise_slope"] = torch.cat([part.slope for part in parts])
        failure = attempt.failure

    # A hand-written backward is checked even if no one asked.
    with_differences = "finite_difference" in methods or (facts.custom_backward and bool(columns))
    if with_differences or "score" in methods:
        pairs = zip(rollouts, draws, strict=True)
        tape = Tape.join([x.tape() if x else record(simulation, [draw]) for x, draw in pairs])
        scale = natural_step(actor, tape, direction)
        if with_differences:
            columns |= differences(simulation, draws, tape, direction, scale)
        if "score" in methods:
            baseline = zero_noise_costs(simulation, draws, len(tape))
            advantage = advantages(tape.costs, baseline, simulation.settings)
            columns |= score_derivatives(actor, tape, advantage, direction, scale)

    arrays = {name: x[:count].detach().double().cpu().numpy() for name, x in columns.items()}
    return Samples(
        arrays, count, failure, simulation.steps_taken - steps, simulation.compile_failure
    )


@torch.no_grad()
def record(simulation: Simulation, draws: list[Draw]) -> Tape:
    return Tape.join([simulation.simulate(draw).tape() for draw in draws])
