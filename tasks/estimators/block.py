"""The rollout stage: simulate one block, and summarise its gradients in every channel."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from ..backends.simulator import Simulation
from ..core.distributions import DistParams, Gaussian
from ..core.randomness import Purpose
from ..core.trajectories import Trajectories
from ..per_sample.accumulator import Accumulator, FiniteMask, Moments
from ..per_sample.replay import Replay
from ..stats.covariance import RunningCovariance
from .batch import find_cotangents
from .policy_audit import unused_std, why_no_score

KEPT_CHANNELS = ("score", "pathwise")


@dataclass(frozen=True)
class Capabilities:
    """What the rollouts showed about the problem. It decides which estimators and methods apply."""

    not_differentiable: str
    """Why there can be no pathwise gradient, or ""."""
    gaussian: bool
    connected: bool
    custom_backward: bool
    replays: bool
    parameter_noise: float | None
    """The noise's std, if noise on the actions is the same as noise on the parameters."""
    compile_failure: str
    no_score: str = ""
    """Why the score estimator would be biased, or ""."""
    policy_warning: str = ""

    def merge(self, other: Self) -> Self:
        return type(self)(
            self.not_differentiable,
            self.gaussian,
            self.connected or other.connected,
            self.custom_backward or other.custom_backward,
            self.replays and other.replays,
            self.parameter_noise if self.parameter_noise == other.parameter_noise else None,
            self.compile_failure or other.compile_failure,
            self.no_score or other.no_score,
            self.policy_warning or other.policy_warning,
        )

    @property
    def no_pathwise(self) -> str:
        if self.not_differentiable or self.connected:
            return self.not_differentiable
        return "disconnected: no gradient flows from the reward back to the action"


@dataclass(frozen=True)
class GradientStats:
    """The summary of one block, or of several."""

    channels: tuple[str, ...]
    """With `clip`, the moments hold each channel and then each one clipped."""
    moments: dict[FiniteMask, Moments]
    loss: RunningCovariance
    step_weights: dict[str, tuple[float, ...]]
    """Each block's mean weight on pathwise, for the channels that mix step by step."""
    kept: tuple[dict[str, NDArray[Any]], ...]
    capabilities: Capabilities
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
            self.capabilities.merge(other.capabilities),
            self.steps + other.steps,
        )


def roll_block(
    simulation: Simulation, block: int, wanted: Collection[str], microbatches: int = 1
) -> GradientStats:
    """Summarise those of the `wanted` channels that this kind of policy and simulator allows."""
    settings, steps, count = simulation.settings, simulation.steps_taken, simulation.kept(block)
    keys = simulation.microbatches(simulation.key(block, Purpose.GRADIENT), microbatches)
    found = find_cotangents(simulation, keys, max(count, 2), wanted)
    trajectories = found.trajectories[:count]
    replay = Replay(simulation.actor, trajectories, microbatches)
    scan = simulation.scan(keys[0])
    replay.record(len(found.channels), simulation.compiles, scan.step.policy if scan else None)
    moments, kept = _summarise(replay, found.channels, block * simulation.block)
    loss = trajectories.loss.cpu().numpy()
    capabilities = Capabilities(
        found.not_differentiable,
        isinstance(trajectories.distribution.base, Gaussian),
        found.connected,
        found.custom_backward,
        found.replays,
        _parameter_noise(trajectories, found.channels, moments),
        simulation.compile_failure or replay.compile_failure,
        "" if block else why_no_score(simulation.actor, trajectories),
        "" if block else unused_std(simulation.actor, trajectories),
    )
    return GradientStats(
        tuple(found.channels),
        moments,
        RunningCovariance.of_scalars(loss[np.isfinite(loss), None]),
        {name: (weight,) for name, weight in found.step_weights.items()},
        (kept | {"trajectory_loss": loss},) if settings.keep_gradients else (),
        capabilities,
        simulation.steps_taken - steps,
    )


def _summarise(
    replay: Replay, cotangents: dict[str, DistParams], first_index: int
) -> tuple[dict[FiniteMask, Moments], dict[str, NDArray[Any]]]:
    actor, trajectories, settings = replay.actor, replay.trajectories, replay.actor.settings
    size, channels = sum(actor.sizes), list(cotangents)
    names = [name for name in KEPT_CHANNELS if name in channels and settings.keep_gradients]
    dtype = torch.promote_types(actor.dtype, torch.float32)
    kept = torch.empty(len(names), len(trajectories), size, dtype=dtype, device="cpu")
    direct = names == channels and actor.device.type == "cpu"
    accumulator = Accumulator(actor.sizes, first_index)
    lost = ~trajectories.loss.isfinite()
    any_lost = bool(lost.any())
    chunks = list(replay.chunks())
    # One buffer for all chunks, because fresh pages cost more than the arithmetic on them.
    buffer = torch.empty(len(channels), chunks[0].stop, size, dtype=dtype, device=actor.device)
    for rows in chunks:
        gradients = kept[:, rows] if direct else buffer[:, : rows.stop - rows.start]
        replay.gradients(rows, list(cotangents.values()), gradients)
        if any_lost:
            gradients[:, lost[rows]] = torch.nan
        if not direct:
            kept[:, rows] = gradients[: len(names)]
        if settings.clip is not None:
            norms = torch.linalg.vector_norm(gradients, dim=2, keepdim=True, dtype=torch.float64)
            clipped = gradients * (settings.clip / norms).clamp(max=1)
            gradients = torch.cat([gradients, clipped.to(dtype)])
        accumulator.add(gradients)
    arrays = {f"{name}_gradients": x for name, x in zip(names, kept.numpy(), strict=True)}
    return accumulator.moments(), arrays


def _parameter_noise(
    trajectories: Trajectories,
    cotangents: dict[str, DistParams],
    moments: dict[FiniteMask, Moments],
) -> float | None:
    """The std, if the policy is open-loop with one std and a parameter for each action.

    That holds when all trajectories share their means, and the pull-back keeps every norm.
    """
    if not isinstance(trajectories.distribution.base, Gaussian) or "score" not in cotangents:
        return None
    mean, std = (
        trajectories.heads[0],
        torch.as_tensor(trajectories.distribution.base.std(trajectories.heads)),
    )
    if not (mean == mean[:1]).all() or std.min() != std.max():
        return None
    in_parameters = sum(part.products[:, 0, 0].sum() for part in moments.values())
    in_actions = cotangents["score"][0][: len(trajectories)].double().square().flatten(1).sum(1)
    same = np.isclose(in_parameters, in_actions.nan_to_num(0, 0).sum().item(), rtol=1e-4, atol=0)
    return std.max().item() if same else None
