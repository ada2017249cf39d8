"""One draw's rollout by a recorded step, which stands in for the user's code."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ...compiler.cuda_graphs import captured
from ...compiler.jet_rules import jet_of
from ...compiler.jets import Taylor, moving
from ...compiler.kernel import Group
from ...compiler.recent import Recent
from ...core.declining import refusals_as
from ...core.distributions import DistParams
from ...core.step import Carry, Start
from ...core.trajectories import Mix, Trajectories, costs_of
from ...core.trees import Tree, refilled, tensors
from ...spec.errors import FailedError
from ..recording.step import RecordedStep
from .loops import History, Inputs, Kept, Loops

if TYPE_CHECKING:
    from ..simulator import Simulation

LOOPS = Recent[Loops](32)


class Scan:
    def __init__(
        self, simulation: "Simulation", start: Start, step: RecordedStep, compile: bool
    ) -> None:
        # The simulation keeps its scans, and a cycle would keep their tensors.
        self.simulation: Simulation = weakref.proxy(simulation)
        self.actor, self.start, self.step, self.compile = simulation.actor, start, step, compile
        self.loops = LOOPS.get((step.key, compile), lambda: Loops(step, compile))

    def roll(self, noisy: bool, backward: bool) -> "Scanned":
        now, memory = self.start.begin(self.actor)
        inputs = self._inputs(now, memory, noisy)
        rollout = Scanned(self, memory, inputs, *self.run(self.loops.forward, inputs, backward))
        # Now, while a failure can still send the whole rollout to the user's code.
        if backward:
            rollout.gradients = rollout.adjoint(None)
        self.simulation.steps_taken += inputs.noise.shape[:2].numel()
        return rollout

    def differentiate(self, direction: Sequence[Tensor]) -> tuple["Scanned", Group]:
        """Also each loss's first and second derivative along the direction."""
        weights = list(self.actor.weights.values())
        with moving(weights, [(part, None) for part in direction]), Taylor():
            now, memory = self.start.begin(self.actor)
            moved = [[jet_of(x)[order] for x in tensors(memory)] for order in range(2)]
        inputs = self._inputs(now, memory, noisy=True)
        history, rewards = self.run(self.loops.jets, inputs, direction, moved)
        rollout = Scanned(self, memory, inputs, history, [])
        self.simulation.steps_taken += inputs.noise.shape[:2].numel()
        return rollout, [x if x is None else rollout.costs_of(x).sum(1) for x in rewards]

    @torch.no_grad()
    def run(self, loop: Callable[..., Any], *arguments: Any) -> Any:
        with refusals_as(FailedError):
            return captured(loop, *arguments) if self.compile else loop(*arguments)

    def _inputs(self, now: Carry, memory: Tree, noisy: bool) -> Inputs:
        policy, *simulators = (recording.constants for recording in self.step.recordings)
        return Inputs(
            [x.detach() for x in tensors(now)],
            [x.detach() for x in tensors(memory)],
            self.start.noise if noisy else torch.zeros_like(self.start.noise),
            [*map(Tensor.detach, self.actor.weights.values()), *policy],
            simulators,
        )


@dataclass
class Scanned:
    """A `Rollout` with no autograd graph."""

    scan: Scan
    first_memory: Tree
    inputs: Inputs
    history: History
    kept: Kept
    gradients: DistParams | None = None
    custom_backward = False

    @cached_property
    def costs(self) -> Tensor:
        return self.costs_of(self.history.outcome[1])

    @cached_property
    def loss(self) -> Tensor:
        return self.costs.sum(1)

    def costs_of(self, rewards: Tensor) -> Tensor:
        return costs_of(rewards.T, self.history.seen[-1].T, self.scan.simulation.weights)

    def trajectories(self) -> Trajectories:
        (*observations, alive), memories, heads, (samples, _) = map(_by_trajectory, self.history)
        return Trajectories(
            self.scan.step.distribution,
            refilled(self.scan.start.observation, observations),
            refilled(self.first_memory, memories),
            heads,
            samples,
            self.scan.start.noise.transpose(0, 1),
            alive,
            self.costs,
            any(x.requires_grad for x in tensors(self.first_memory)),
        )

    def head_gradients(
        self, *, keep_graph: bool = False, mix: Mix | None = None
    ) -> DistParams | None:
        return self.adjoint(mix) if mix else self.gradients

    def adjoint(self, mix: Mix | None) -> DistParams | None:
        scan, history = self.scan, self.history
        factors = torch.where(history.seen[-1], scan.simulation.weights[:, None], 0.0)
        found = scan.run(
            scan.loops.backward,
            self.inputs,
            history,
            self.kept,
            factors.to(history.outcome[1]),
            mix,
        )
        if all(x is None for x in found):
            return None
        pairs = zip(found, history.params, strict=True)
        return _by_trajectory([torch.zeros_like(params) if x is None else x for x, params in pairs])


def _by_trajectory(by_step: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return tuple(x.transpose(0, 1) for x in by_step)
