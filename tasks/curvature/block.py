"""The curvature stage: a block or a bundle of fresh trajectories, measured along the direction."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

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
from .differences import representable
from .natural_step import natural_step
from .pathwise import by_autograd, differentiate
from .samples import Key, Samples
from .score import score_derivatives


@dataclass(frozen=True)
class Orders:
    """What every block measures. The pilot decides it, so that the blocks can be pooled."""

    methods: tuple[str, ...]
    distances: tuple[float, ...] = ()
    """Against the direction, where the loss is wanted. If there are any, 0 is the first."""
    scale: float = math.nan
    """The natural step, or NaN in the pilot's first block, which finds it."""


def measure_blocks(
    simulator: Simulator,
    blocks: range,
    direction: Tensor,
    orders: Orders,
    capabilities: Capabilities,
) -> Samples:
    problem, keys = simulator.problem, simulator.keys(blocks.start, Purpose.CURVATURE, len(blocks))
    actor, count = problem.actor, len(problem.rows(blocks.start, len(blocks)))
    with_batch = bool(orders.distances) or "score" in orders.methods
    parts = [
        _at_zero(simulator, key, direction, orders, capabilities, 0 in blocks or with_batch)
        for key in keys
    ]
    precision = reduce(Precision.merge, (part.precision for part in parts))
    columns: dict[str, Tensor] = {}
    failure = next(filter(None, (part.failure for part in parts)), "")
    if not failure:
        columns = {name: torch.cat([x.columns[name] for x in parts]) for name in parts[0].columns}

    scale, losses, step_error = orders.scale, dict[float, Array](), ""
    if with_batch:
        pairs = zip(parts, keys, strict=True)
        batch = Trajectories.join([x.batch or simulator.trajectories([key]) for x, key in pairs])
        if math.isnan(scale):
            scale = natural_step(actor, batch[: problem.block], direction)
        columns |= {"length": batch.alive.sum(1), "magnitude": batch.costs.abs().sum(1)}
        if "score" in orders.methods and not (
            capabilities.no_score or precision.skip_reason("score")
        ):
            baseline = simulator.zero_noise_costs(keys, len(batch))
            advantage = advantages(batch.costs, baseline, problem.settings, blocks=len(blocks))
            columns |= score_derivatives(actor, batch, advantage, direction, scale)
        if orders.distances:
            losses, step_error = losses_at(
                simulator, blocks, direction, orders.distances[1:], scale
            )
            losses = _on_host({0.0: batch.loss}, count) | losses
    arrays = _on_host(columns, count)
    return Samples(arrays, count, failure, simulator.usage, precision, losses, scale, step_error)


@torch.no_grad()
def losses_at(
    simulator: Simulator, blocks: range, direction: Tensor, distances: Sequence[float], scale: float
) -> tuple[dict[float, Array], str]:
    """Each trajectory's loss at each distance against the direction, and the first error, if any.

    Beyond the natural step `scale`, the policy may be one that the user's code cannot run. That
    rules the step out, and must not cost the user the rest of the analysis.
    """
    problem, keys = simulator.problem, simulator.keys(blocks.start, Purpose.CURVATURE, len(blocks))
    count, losses, errors = len(problem.rows(blocks.start, len(blocks))), {}, []
    # Both signs round alike.
    offsets = [
        math.copysign(1, -x) * representable(problem.actor, abs(x) * direction) for x in distances
    ]
    done = simulator.side_by_side(keys[0], offsets) if len(keys) == 1 else []
    for k, (distance, offset) in enumerate(zip(distances, offsets, strict=True)):
        rollouts = done[k : k + 1] or (simulator.rollout(key, offset=offset) for key in keys)
        if abs(distance) <= scale:
            losses[distance] = torch.cat([x.costs for x in rollouts]).sum(1)
            continue
        try:
            batch = Trajectories.join([x.trajectories() for x in rollouts])
            batch.require_positive_std()
            losses[distance] = batch.loss
        except (torch.OutOfMemoryError, MemoryError):
            raise
        except Exception as error:
            line = str(error).strip().partition("\n")[0]
            errors.append(f"a step of {distance:.3g} raised {type(error).__name__}: {line}")
            losses[distance] = direction.new_full((count,), math.nan)
    return _on_host(losses, count), next(iter(errors), "")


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


def _on_host(columns: dict[Key, Tensor], count: int) -> dict[Key, Array]:
    """The trajectories that count, after one wait for the device."""
    counted = [x[:count].detach().double() for x in columns.values()]
    return dict(zip(columns, torch.stack(counted).cpu().numpy(), strict=True)) if counted else {}
