"""The curvature stage: one block of fresh trajectories, measured along the direction."""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import reduce
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ..backends.simulator import Simulator
from ..core.backend import Rollout
from ..core.declining import Attempt
from ..core.precision import Precision
from ..core.randomness import Purpose
from ..core.trajectories import Trajectories
from ..estimators.batch import advantages
from ..estimators.simulated_batch import zero_noise_costs
from ..spec.capabilities import Capabilities
from ..spec.usage import Usage
from ..stats.covariance import Array
from .differences import differences, shared_rounding
from .pathwise import differentiate
from .score import natural_step, score_derivatives


@dataclass(frozen=True)
class Samples:
    """A few numbers for each trajectory, by name. NaN where one was not measured."""

    columns: dict[str, Array]
    count: int = 0
    failure: str = ""
    """Why the simulator gave no second derivative."""
    usage: Usage = field(default_factory=Usage)
    precision: Precision = field(default_factory=Precision)

    def __getitem__(self, name: str) -> Array:
        return self.columns.get(name, np.full(self.count, np.nan))

    def merge(self, other: Self) -> Self:
        names = self.columns | other.columns
        return type(self)(
            {name: np.concatenate([self[name], other[name]]) for name in names},
            self.count + other.count,
            self.failure or other.failure,
            self.usage.merge(other.usage),
            self.precision.merge(other.precision),
        )


def measure_block(
    simulator: Simulator,
    block: int,
    direction: Tensor,
    methods: Collection[str],
    capabilities: Capabilities,
) -> Samples:
    problem, keys = simulator.problem, simulator.keys(block, Purpose.CURVATURE)
    actor, count, custom = problem.actor, problem.counted(block), capabilities.custom_backward
    precision = Precision(actor.dtype, actor.dtype)
    rollouts: list[Rollout | None] = [None] * len(keys)
    # On the user's own code this takes a rollout, which only the pathwise method cannot use.
    if block == 0 or set(methods) != {"pathwise"}:
        precisions, watched = zip(*map(simulator.precision, keys), strict=True)
        precision, rollouts = reduce(Precision.merge, precisions), list(watched)
    methods = [method for method in methods if not precision.skip_reason(method)]

    columns: dict[str, Tensor] = {}
    with Attempt() as attempt:
        if "pathwise" in methods and not capabilities.no_pathwise:
            # Where no differences will check the second derivative, its symmetry must.
            guard = None if "finite_difference" in methods or custom else precision.loss
            found = [differentiate(simulator, key, direction, custom, guard) for key in keys]
            rollouts = [x or new.rollout for x, new in zip(rollouts, found, strict=True)]
            columns["pathwise"] = torch.cat([part.curvature for part in found])
            columns["pathwise_slope"] = torch.cat([part.slope for part in found])

    # A hand-written backward is checked even if no one asked.
    with_differences = "finite_difference" in methods or (custom and bool(columns))
    if with_differences or "score" in methods:
        pairs = zip(rollouts, keys, strict=True)
        batch = Trajectories.join(
            [x.trajectories() if x else simulator.trajectories([key]) for x, key in pairs]
        )
        scale = natural_step(actor, batch, direction)
        if with_differences:
            columns |= differences(simulator, keys, batch, direction, scale, precision.loss)
        if "score" in methods and not capabilities.no_score:
            baseline = zero_noise_costs(simulator, keys, len(batch))
            advantage = advantages(batch.costs, baseline, problem.settings)
            columns |= score_derivatives(actor, batch, advantage, direction, scale)
        if precision.policy != actor.dtype:
            columns |= shared_rounding(actor, batch, columns, scale, precision.policy)

    arrays = {name: x[:count].detach().double().cpu().numpy() for name, x in columns.items()}
    return Samples(arrays, count, attempt.failure, simulator.usage, precision)
