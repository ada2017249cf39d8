"""The rollout stage: simulate one block, and summarise its gradients in every channel."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..rollouts.families import Gaussian, Head
from ..rollouts.randomness import Draw, Purpose
from ..rollouts.simulation import Simulation, require_valid
from ..rollouts.tape import Tape
from ..spread import Spread
from .channels import advantages, ivw_h, masked, total_propagation, weigh
from .control_variate import score_cv
from .moments import Accumulator, Moments, Pattern
from .replay import Replay

KEPT_CHANNELS = ("score", "pathwise")


@dataclass(frozen=True)
class Facts:
    """What the rollouts showed about the problem. It decides which estimators and methods apply."""

    not_differentiable: str
    """Why there can be no pathwise gradient, or ""."""
    gaussian: bool
    connected: bool
    replays: bool
    parameter_noise: float | None
    """The noise's std, if noise on the actions is the same as noise on the parameters."""
    only_linear: frozenset[str] | None
    """The parameters used by linear layers alone, or None if the policy cannot run under vmap."""

    def merge(self, other: Self) -> Self:
        mine, theirs = self.only_linear, other.only_linear
        return type(self)(
            self.not_differentiable,
            self.gaussian,
            self.connected or other.connected,
            self.replays and other.replays,
            self.parameter_noise if self.parameter_noise == other.parameter_noise else None,
            None if mine is None or theirs is None else mine & theirs,
        )

    @property
    def no_pathwise(self) -> str:
        if self.not_differentiable or self.connected:
            return self.not_differentiable
        return "disconnected: no gradient flows from the reward back to the action"


@dataclass(frozen=True)
class Rollouts:
    """The summary of one block, or of several."""

    channels: tuple[str, ...]
    """With `clip`, the moments hold each channel and then each one clipped."""
    moments: dict[Pattern, Moments]
    loss: Spread
    step_weights: dict[str, tuple[float, ...]]
    """Each block's mean weight on pathwise, for the channels that mix step by step."""
    kept: tuple[dict[str, NDArray[Any]], ...]
    facts: Facts
    steps: int

    def merge(self, other: Self) -> Self:
        both = self.moments.keys() & other.moments.keys()
        return type(self)(
            self.channels,
            self.moments
            | other.moments
            | {k: self.moments[k].merge(other.moments[k]) for k in both},
            self.loss.merge(other.loss),
            {name: mine + other.step_weights[name] for name, mine in self.step_weights.items()},
            self.kept + other.kept,
            self.facts.merge(other.facts),
            self.steps + other.steps,
        )


def roll_block(
    simulation: Simulation, block: int, wanted: Collection[str], pieces: int = 1
) -> Rollouts:
    """Summarise those of the `wanted` channels that this kind of policy and simulator allows."""
    settings, steps = simulation.settings, simulation.steps_taken
    draws = simulation.pieces(simulation.draw(block, Purpose.GRADIENT), pieces)
    count = simulation.kept(block)
    rows = slice(max(count, 2))
    backward = any(name != "score" for name in wanted)
    tapes, gradients = zip(*(_simulate(simulation, draw, backward) for draw in draws), strict=True)
    whole = Tape.join(tapes)
    tape = whole[rows]

    gaussian = isinstance(tape.family.base, Gaussian)
    obstacle = _not_differentiable(simulation, tape)
    score = weigh(
        tape.score, advantages(tape.costs, baseline_costs(simulation, draws, rows), settings)
    )
    cotangents, step_weights, replays = {"score": score}, {}, True
    if backward and not obstacle:
        filled = [
            g or tuple(map(torch.zeros_like, t.heads))
            for g, t in zip(gradients, tapes, strict=True)
        ]
        pathwise = masked(tuple(torch.cat(part)[rows] for part in zip(*filled, strict=True)), tape)
        cotangents["pathwise"] = pathwise
        if "score_cv" in wanted and gaussian:
            cotangents["score_cv"] = score_cv(tape, pathwise)
        if "ivw_h" in wanted:
            cotangents["ivw_h"], step_weights["ivw_h"] = ivw_h(score, pathwise, tape)
        if "total_propagation" in wanted:
            found = _total_propagation(simulation, draws, score, whole)
            replays = found is not None
            cotangents["total_propagation"], step_weights["total_propagation"] = found or (score, 0)
    if set(wanted) == set(cotangents) - {"score"} == {"pathwise"}:
        del cotangents["score"]

    tape, replay = tape[:count], Replay(simulation.actor, pieces)
    moments, kept = _summarise(replay, tape, cotangents, block * simulation.block)
    loss = tape.loss.cpu().numpy()
    facts = Facts(
        obstacle,
        gaussian,
        any(gradient is not None for gradient in gradients),
        replays,
        _parameter_noise(tape, cotangents, moments),
        replay.only_linear if replay.vectorized and not tape.learned_memory else None,
    )
    return Rollouts(
        tuple(cotangents),
        moments,
        Spread.of_scalars(loss[np.isfinite(loss), None]),
        {name: (weight,) for name, weight in step_weights.items()},
        (kept | {"trajectory_loss": loss},) if settings.keep_gradients else (),
        facts,
        simulation.steps_taken - steps,
    )


def baseline_costs(simulation: Simulation, draws: list[Draw], rows: slice) -> Tensor | None:
    if simulation.settings.baseline != "zero_noise":
        return None
    with torch.no_grad():
        traces = (simulation.roll(simulation.start(draw), noisy=False) for draw in draws)
        return torch.cat([trace.costs for trace in traces])[rows]


def _simulate(simulation: Simulation, draw: Draw, backward: bool) -> tuple[Tape, Head | None]:
    trace = simulation.roll(simulation.start(draw))
    tape = trace.tape()
    require_valid(trace, tape)
    differentiate = backward and not _not_differentiable(simulation, tape)
    return tape, trace.head_gradients() if differentiate else None


def _not_differentiable(simulation: Simulation, tape: Tape) -> str:
    if not tape.family.base.reparameterized:
        return "score only: the actions are discrete"
    return "" if simulation.differentiable else "score only: the simulator is not differentiable"


def _total_propagation(
    simulation: Simulation, draws: list[Draw], score: Head, whole: Tape
) -> tuple[Head, float] | None:
    # A stateful simulator may run more trajectories than count. Those get no score.
    count = len(score[0])
    score = tuple(torch.cat([x, x.new_zeros(len(whole) - count, *x.shape[1:])]) for x in score)
    parts, weights = [], []
    for draw in draws:
        own = tuple(part[draw.rows] for part in score)
        found = total_propagation(
            simulation, simulation.start(draw), own, whole.loss[draw.rows], count
        )
        if found is None:
            return None
        parts.append(found[0])
        weights.append(found[1])
    mixed = tuple(torch.cat(part)[:count] for part in zip(*parts, strict=True))
    return masked(mixed, whole[:count]), float(np.mean(weights))


def _summarise(
    replay: Replay, tape: Tape, cotangents: dict[str, Head], first_index: int
) -> tuple[dict[Pattern, Moments], dict[str, NDArray[Any]]]:
    actor, settings = replay.actor, replay.actor.settings
    size, channels = sum(actor.sizes), list(cotangents)
    names = [name for name in KEPT_CHANNELS if name in channels and settings.keep_gradients]
    dtype = torch.promote_types(actor.dtype, torch.float32)
    kept = {name: torch.empty(len(tape), size, dtype=dtype, device="cpu") for name in names}
    accumulator = Accumulator(actor.sizes, first_index)
    lost = ~tape.loss.isfinite()
    any_lost = bool(lost.any())
    for rows in replay.chunks(tape):
        chunk = tape[rows]
        gradients = torch.empty(len(channels), len(chunk), size, dtype=dtype, device=actor.device)
        replay.gradients(chunk, [tuple(x[rows] for x in c) for c in cotangents.values()], gradients)
        if any_lost:
            gradients[:, lost[rows]] = torch.nan
        for name, array in kept.items():
            array[rows] = gradients[channels.index(name)]
        if settings.clip is not None:
            norms = torch.linalg.vector_norm(gradients, dim=2, keepdim=True, dtype=torch.float64)
            clipped = gradients * (settings.clip / norms).clamp(max=1)
            gradients = torch.cat([gradients, clipped.to(dtype)])
        accumulator.add(gradients)
    return accumulator.moments(), {f"{name}_gradients": x.numpy() for name, x in kept.items()}


def _parameter_noise(
    tape: Tape, cotangents: dict[str, Head], moments: dict[Pattern, Moments]
) -> float | None:
    """The std, if the policy is open-loop with one std and a parameter for each action.

    That holds when all trajectories share their means, and the pull-back keeps every norm.
    """
    if not isinstance(tape.family.base, Gaussian) or "score" not in cotangents:
        return None
    mean, std = tape.heads[0], torch.as_tensor(tape.family.base.std(tape.heads))
    if not (mean == mean[:1]).all() or std.min() != std.max():
        return None
    in_parameters = sum(part.products[:, 0, 0].sum() for part in moments.values())
    in_actions = cotangents["score"][0][: len(tape)].double().square().flatten(1).sum(1)
    same = np.isclose(in_parameters, in_actions.nan_to_num(0, 0).sum().item(), rtol=1e-4, atol=0)
    return std.max().item() if same else None
