"""Simulate a block, and find the cotangent of each channel."""

from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from ..backends.simulator import Simulation, require_valid
from ..core.distributions import DistParams, Gaussian
from ..core.randomness import BatchKey
from ..core.trajectories import Rollout, Trajectories
from .score import advantages, ivw_h, masked, total_propagation, weigh
from .score_cv import score_cv


@dataclass
class Cotangents:
    trajectories: Trajectories
    channels: dict[str, DistParams] = field(default_factory=dict)
    step_weights: dict[str, float] = field(default_factory=dict)
    not_differentiable: str = ""
    connected: bool = True
    custom_backward: bool = False
    replays: bool = True


@dataclass(frozen=True)
class _Piece:
    key: BatchKey
    trajectories: Trajectories
    gradients: DistParams | None = None
    custom_backward: bool = False
    rollout: Rollout | None = None
    """The rollout, if its graph can take another backward pass."""


def find_cotangents(
    simulation: Simulation, keys: list[BatchKey], count: int, wanted: Collection[str]
) -> Cotangents:
    """For the first `count` trajectories, in those `wanted` channels that the problem allows."""
    backward = any(name != "score" for name in wanted)
    again = "total_propagation" in wanted and len(keys) == 1 and not simulation.adapter.fixed_size
    microbatches = [_simulate(simulation, key, backward, again) for key in keys]
    trajectories = Trajectories.join([piece.trajectories for piece in microbatches])[:count]
    found = Cotangents(
        trajectories, not_differentiable=_not_differentiable(simulation, trajectories)
    )
    baseline = zero_noise_costs(simulation, keys, count)
    score = weigh(trajectories.score, advantages(trajectories.costs, baseline, simulation.settings))
    if set(wanted) != {"pathwise"} or found.not_differentiable:
        found.channels["score"] = score
    if not backward or found.not_differentiable:
        return found

    found.connected = any(piece.gradients for piece in microbatches)
    found.custom_backward = any(piece.custom_backward for piece in microbatches)
    gradients = [
        x.gradients or tuple(map(torch.zeros_like, x.trajectories.heads)) for x in microbatches
    ]
    pathwise = found.channels["pathwise"] = _joined(gradients, trajectories)
    if "score_cv" in wanted and isinstance(trajectories.distribution.base, Gaussian):
        found.channels["score_cv"] = score_cv(trajectories, pathwise, baseline)
    if "ivw_h" in wanted:
        found.channels["ivw_h"], found.step_weights["ivw_h"] = ivw_h(score, pathwise, trajectories)
    if "total_propagation" in wanted:
        _add_total_propagation(found, simulation, microbatches, score)
    return found


@torch.no_grad()
def zero_noise_costs(simulation: Simulation, keys: list[BatchKey], count: int) -> Tensor | None:
    if simulation.settings.baseline != "zero_noise":
        return None
    return torch.cat([simulation.simulate(key, noisy=False).costs for key in keys])[:count]


def _simulate(simulation: Simulation, key: BatchKey, backward: bool, again: bool) -> _Piece:
    rollout = simulation.simulate(key, backward=backward and simulation.differentiable)
    trajectories = rollout.trajectories()
    require_valid(trajectories)
    if not backward or _not_differentiable(simulation, trajectories):
        return _Piece(key, trajectories)
    # Many hand-written backward passes can run only once.
    custom = rollout.custom_backward
    keep = again and not custom
    gradients = rollout.head_gradients(keep_graph=keep)
    return _Piece(key, trajectories, gradients, custom, rollout if keep else None)


def _not_differentiable(simulation: Simulation, trajectories: Trajectories) -> str:
    if reason := trajectories.distribution.base.no_pathwise:
        return f"score only: {reason}"
    return "" if simulation.differentiable else "score only: the simulator is not differentiable"


def _joined(heads: list[DistParams], trajectories: Trajectories) -> DistParams:
    return masked(
        tuple(torch.cat(part)[: len(trajectories)] for part in zip(*heads, strict=True)),
        trajectories,
    )


def _add_total_propagation(
    found: Cotangents, simulation: Simulation, microbatches: list[_Piece], score: DistParams
) -> None:
    # A stateful simulator may run more trajectories than count. Those get no score.
    count, size = len(found.trajectories), microbatches[0].key.size
    score = tuple(torch.cat([x, x.new_zeros(size - count, *x.shape[1:])]) for x in score)
    precision = torch.finfo(simulation.actor.dtype).eps ** 0.5
    results = []
    for piece in microbatches:
        rollout = piece.rollout or simulation.simulate(piece.key, backward=True)
        found.replays &= rollout.loss.allclose(
            piece.trajectories.loss, precision, 0, equal_nan=True
        )
        own = tuple(x[piece.key.rows] for x in score)
        results.append(total_propagation(rollout, own, piece.trajectories.alive, count))
    mixed, weights = zip(*results, strict=True)
    found.channels["total_propagation"] = _joined(list(mixed), found.trajectories)
    found.step_weights["total_propagation"] = float(np.mean(weights))
