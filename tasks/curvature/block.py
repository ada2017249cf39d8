"""The curvature stage: one block of fresh trajectories, measured along the direction."""

import math
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from ..backends.simulator import Simulator
from ..core.backend import Rollout
from ..core.declining import Attempt
from ..core.precision import Precision
from ..core.randomness import BatchKey, Purpose
from ..core.trajectories import Trajectories
from ..estimators.batch import advantages
from ..spec.capabilities import Capabilities
from ..stats.covariance import Array
from .natural_step import natural_step
from .pathwise import by_autograd, differentiate
from .samples import Samples
from .score import score_derivatives


@dataclass(frozen=True)
class Orders:
    """What every block measures. The pilot decides it, so that the blocks can be pooled."""

    methods: tuple[str, ...]
    distances: tuple[float, ...] = ()
    """Against the direction, where the loss is wanted. If there are any, 0 is the first."""
    scale: float = math.nan
    """The natural step, or NaN if the block is to find it."""


def measure_block(
    simulator: Simulator, block: int, direction: Tensor, orders: Orders, capabilities: Capabilities
) -> Samples:
    problem, keys = simulator.problem, simulator.keys(block, Purpose.CURVATURE)
    actor, count = problem.actor, problem.counted(block)
    with_batch = bool(orders.distances) or "score" in orders.methods
    parts = [
        _at_zero(simulator, key, direction, orders, capabilities, block == 0 or with_batch)
        for key in keys
    ]
    precision = reduce(Precision.merge, (part.precision for part in parts))
    columns: dict[str, Tensor] = {}
    failure = next(filter(None, (part.failure for part in parts)), "")
    if not failure:
        columns = {name: torch.cat([x.columns[name] for x in parts]) for name in parts[0].columns}

    scale, losses, step_error = orders.scale, {}, ""
    if with_batch:
        pairs = zip(parts, keys, strict=True)
        batch = Trajectories.join([x.batch or simulator.trajectories([key]) for x, key in pairs])
        scale = natural_step(actor, batch, direction) if math.isnan(scale) else scale
        columns |= {"length": batch.alive.sum(1), "magnitude": batch.costs.abs().sum(1)}
        if "score" in orders.methods and not (
            capabilities.no_score or precision.skip_reason("score")
        ):
            baseline = simulator.zero_noise_costs(keys, len(batch))
            advantage = advantages(batch.costs, baseline, problem.settings)
            columns |= score_derivatives(actor, batch, advantage, direction, scale)
        for distance in orders.distances:
            losses[distance], error = (
                losses_at(simulator, block, direction, distance, scale)
                if distance
                else (_counted(batch.loss, count), "")
            )
            step_error = step_error or error
    arrays = {name: _counted(x, count) for name, x in columns.items()}
    return Samples(arrays, count, failure, simulator.usage, precision, losses, scale, step_error)


def losses_at(
    simulator: Simulator, block: int, direction: Tensor, distance: float, scale: float
) -> tuple[Array, str]:
    """Each trajectory's loss, `distance` against the direction, and an error if there was one.

    Beyond the natural step `scale`, the policy may be one that the user's code cannot run. That
    rules the step out, and must not cost the user the rest of the analysis.
    """
    offset, _ = simulator.problem.actor.representable(direction, abs(distance))
    offset = -offset if distance > 0 else offset  # So that both signs round alike.
    keys, count = simulator.keys(block, Purpose.CURVATURE), simulator.problem.counted(block)
    if abs(distance) <= scale:
        return _counted(simulator.costs(keys, offset=offset).sum(1), count), ""
    try:
        with torch.no_grad():
            batches = [simulator.rollout(key, offset=offset).trajectories() for key in keys]
        for batch in batches:
            batch.require_positive_std()
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:
        line = str(error).strip().partition("\n")[0]
        return np.full(
            count, np.nan
        ), f"a step of {distance:.3g} raised {type(error).__name__}: {line}"
    return _counted(torch.cat([batch.loss for batch in batches]), count), ""


@dataclass(frozen=True)
class _Microbatch:
    precision: Precision
    batch: Trajectories | None
    columns: dict[str, Tensor]
    failure: str = ""


def _at_zero(
    simulator: Simulator,
    key: BatchKey,
    direction: Tensor,
    orders: Orders,
    capabilities: Capabilities,
    watched: bool,
) -> _Microbatch:
    """The trajectories, their precision and their derivatives, from as few rollouts as can be."""
    actor, custom = simulator.problem.actor, capabilities.custom_backward
    pathwise = "pathwise" in orders.methods and not capabilities.no_second_derivative
    # Only autograd knows of a hand-written backward.
    graph, rollout = None, None
    precision = Precision(actor.dtype, actor.dtype)
    if pathwise and (custom or not simulator.has_jets):
        precision, graph = simulator.watch_users_code(key)
    elif watched:
        precision, rollout = simulator.precision(key)

    def seen(rollout: Rollout | None) -> Trajectories | None:
        wanted = bool(orders.distances) or "score" in orders.methods
        return rollout.trajectories() if rollout and wanted else None

    found = _Microbatch(precision, seen(graph or rollout), {})
    if not pathwise or precision.skip_reason("pathwise"):
        return found
    # Where no differences will check the second derivative, its symmetry must.
    guard = None if "finite_difference" in orders.methods or custom else precision.loss
    with Attempt() as attempt:
        derivatives = (
            by_autograd(actor, graph.loss, direction, guard)
            if graph
            else differentiate(simulator, key, direction, guard)
        )
        columns = {"pathwise": derivatives.curvature, "pathwise_slope": derivatives.slope}
        return replace(found, batch=found.batch or seen(derivatives.rollout), columns=columns)
    return replace(found, failure=f"the simulator has no second derivative ({attempt.failure})")


def _counted(values: Tensor, count: int) -> Array:
    return values[:count].detach().double().cpu().numpy()
