"""Simulate a block, and find the cotangent of each channel."""

from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from ..rollouts.families import Gaussian, Head
from ..rollouts.randomness import Draw
from ..rollouts.simulation import Simulation, require_valid
from ..rollouts.tape import Rollout, Tape
from .channels import advantages, ivw_h, masked, total_propagation, weigh
from .control_variate import score_cv


@dataclass
class Cotangents:
    tape: Tape
    channels: dict[str, Head] = field(default_factory=dict)
    step_weights: dict[str, float] = field(default_factory=dict)
    not_differentiable: str = ""
    connected: bool = True
    custom_backward: bool = False
    replays: bool = True


@dataclass(frozen=True)
class _Piece:
    draw: Draw
    tape: Tape
    gradients: Head | None = None
    custom_backward: bool = False
    rollout: Rollout | None = None
    """The rollout, if its graph can take another backward pass."""


def find_cotangents(
    simulation: Simulation, draws: list[Draw], count: int, wanted: Collection[str]
) -> Cotangents:
    """For the first `count` trajectories, in those `wanted` channels that the problem allows."""
    backward = any(name != "score" for name in wanted)
    again = "total_propagation" in wanted and len(draws) == 1 and not simulation.world.fixed_size
    pieces = [_simulate(simulation, draw, backward, again) for draw in draws]
    tape = Tape.join([piece.tape for piece in pieces])[:count]
    found = Cotangents(tape, not_differentiable=_not_differentiable(simulation, tape))
    baseline = zero_noise_costs(simulation, draws, count)
    score = weigh(tape.score, advantages(tape.costs, baseline, simulation.settings))
    if set(wanted) != {"pathwise"} or found.not_differentiable:
        found.channels["score"] = score
    if not backward or found.not_differentiable:
        return found

    found.connected = any(piece.gradients for piece in pieces)
    found.custom_backward = any(piece.custom_backward for piece in pieces)
    gradients = [x.gradients or tuple(map(torch.zeros_like, x.tape.heads)) for x in pieces]
    pathwise = found.channels["pathwise"] = _joined(gradients, tape)
    if "score_cv" in wanted and isinstance(tape.family.base, Gaussian):
        found.channels["score_cv"] = score_cv(tape, pathwise, baseline)
    if "ivw_h" in wanted:
        found.channels["ivw_h"], found.step_weights["ivw_h"] = ivw_h(score, pathwise, tape)
    if "total_propagation" in wanted:
        _add_total_propagation(found, simulation, pieces, score)
    return found


@torch.no_grad()
def zero_noise_costs(simulation: Simulation, draws: list[Draw], count: int) -> Tensor | None:
    if simulation.settings.baseline != "zero_noise":
        return None
    return torch.cat([simulation.simulate(draw, noisy=False).costs for draw in draws])[:count]


def _simulate(simulation: Simulation, draw: Draw, backward: bool, again: bool) -> _Piece:
    rollout = simulation.simulate(draw, backward=backward and simulation.differentiable)
    tape = rollout.tape()
    require_valid(tape)
    if not backward or _not_differentiable(simulation, tape):
        return _Piece(draw, tape)
    # Many hand-written backward passes can run only once.
    custom = rollout.custom_backward
    keep = again and not custom
    gradients = rollout.head_gradients(keep_graph=keep)
    return _Piece(draw, tape, gradients, custom, rollout if keep else None)


def _not_differentiable(simulation: Simulation, tape: Tape) -> str:
    if reason := tape.family.base.no_pathwise:
        return f"score only: {reason}"
    return "" if simulation.differentiable else "score only: the simulator is not differentiable"


def _joined(heads: list[Head], tape: Tape) -> Head:
    return masked(tuple(torch.cat(part)[: len(tape)] for part in zip(*heads, strict=True)), tape)


def _add_total_propagation(
    found: Cotangents, simulation: Simulation, pieces: list[_Piece], score: Head
) -> None:
    # A stateful simulator may run more trajectories than count. Those get no score.
    count, size = len(found.tape), pieces[0].draw.size
    score = tuple(torch.cat([x, x.new_zeros(size - count, *x.shape[1:])]) for x in score)
    precision = torch.finfo(simulation.actor.dtype).eps ** 0.5
    results = []
    for piece in pieces:
        rollout = piece.rollout or simulation.simulate(piece.draw, backward=True)
        found.replays &= rollout.loss.allclose(piece.tape.loss, precision, 0, equal_nan=True)
        own = tuple(x[piece.draw.rows] for x in score)
        results.append(total_propagation(rollout, own, piece.tape.alive, count))
    mixed, weights = zip(*results, strict=True)
    found.channels["total_propagation"] = _joined(list(mixed), found.tape)
    found.step_weights["total_propagation"] = float(np.mean(weights))
