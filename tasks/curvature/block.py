"""The curvature stage: one block of fresh trajectories, measured along the direction."""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import reduce
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ..backends.simulator import Simulation
from ..core.declining import Attempt
from ..core.randomness import BatchKey, Purpose
from ..core.trajectories import Trajectories
from ..estimators.batch import zero_noise_costs
from ..estimators.block import Capabilities
from ..estimators.score import advantages
from ..stats.covariance import Array
from .differences import differences, shared_rounding
from .pathwise import differentiate
from .precision import Precision, precision_of, watched_rollout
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
    precision: Precision = field(default_factory=Precision)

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
            self.precision.merge(other.precision),
        )


def measure_block(
    simulation: Simulation,
    block: int,
    direction: Tensor,
    methods: Collection[str],
    capabilities: Capabilities,
    microbatches: int = 1,
) -> Samples:
    actor, steps, count = simulation.actor, simulation.steps_taken, simulation.kept(block)
    keys = simulation.microbatches(simulation.key(block, Purpose.CURVATURE), microbatches)
    precision, batches = _precision(simulation, block, keys, set(methods) != {"pathwise"})
    methods = [method for method in methods if not precision.skip_reason(method)]
    columns: dict[str, Tensor] = {}
    failure, rollouts = "", [None] * len(keys)
    if "pathwise" in methods and not capabilities.no_pathwise:
        # Where no differences will check the second derivative, its symmetry must.
        guard = (
            None
            if "finite_difference" in methods or capabilities.custom_backward
            else precision.loss
        )
        with Attempt() as attempt:
            found = [
                differentiate(simulation, x, direction, capabilities.custom_backward, guard)
                for x in keys
            ]
            parts, rollouts = zip(*found, strict=True)  # type: ignore[assignment]
            columns["pathwise"] = torch.cat([part.curvature for part in parts])
            columns["pathwise_slope"] = torch.cat([part.slope for part in parts])
        failure = attempt.failure

    # A hand-written backward is checked even if no one asked.
    with_differences = "finite_difference" in methods or (
        capabilities.custom_backward and bool(columns)
    )
    if with_differences or "score" in methods:
        pairs = zip(rollouts, keys, strict=True)
        trajectories = Trajectories.join(
            batches or [x.trajectories() if x else record(simulation, [y]) for x, y in pairs]
        )
        scale = natural_step(actor, trajectories, direction)
        if with_differences:
            columns |= differences(simulation, keys, trajectories, direction, scale, precision.loss)
        if "score" in methods and not capabilities.no_score:
            baseline = zero_noise_costs(simulation, keys, len(trajectories))
            advantage = advantages(trajectories.costs, baseline, simulation.settings)
            columns |= score_derivatives(actor, trajectories, advantage, direction, scale)
        if precision.policy != actor.dtype:
            columns |= shared_rounding(actor, trajectories, columns, scale, precision.policy)

    arrays = {name: x[:count].detach().double().cpu().numpy() for name, x in columns.items()}
    steps = simulation.steps_taken - steps
    return Samples(arrays, count, failure, steps, simulation.compile_failure, precision)


def _precision(
    simulation: Simulation, block: int, keys: list[BatchKey], wants_tapes: bool
) -> tuple[Precision, list[Trajectories]]:
    """Also the block's tapes, if they are wanted and watching the user's code gives them anyway."""
    if wants_tapes and not simulation.scan(keys[0]):
        watched = [watched_rollout(simulation, key) for key in keys]
        with torch.no_grad():
            batches = [trace.trajectories() for _, trace in watched]
        return reduce(Precision.merge, (found for found, _ in watched)), batches
    if block == 0:
        return precision_of(simulation, keys[0]), []
    return Precision(simulation.actor.dtype, simulation.actor.dtype), []


@torch.no_grad()
def record(simulation: Simulation, keys: list[BatchKey]) -> Trajectories:
    return Trajectories.join([simulation.simulate(key).trajectories() for key in keys])
