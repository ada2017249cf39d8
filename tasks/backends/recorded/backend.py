"""Rollouts by a recorded step, which stands in for the user's code."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from cachetools import LRUCache, cached
from torch import Tensor

from ...compiler.cuda_graphs import captured
from ...compiler.jet_rules import jet_of
from ...compiler.jets import Taylor, moving
from ...core.autograd import quiet_vmap
from ...core.backend import Derivatives
from ...core.backward import Adjoint, BackwardRule, StateGate, StepMixer
from ...core.declining import refusals_as
from ...core.precision import Precision
from ...core.problem import Problem
from ...core.step import Carry, Start
from ...core.trajectories import Trajectories, costs_of
from ...core.trees import Tree, refilled, tensors, tree_map
from ...spec.errors import FailedError, UnsupportedError
from ..recording.recorder import Recorder
from ..recording.step import RecordedStep
from .loops import Inputs, Kept, KeptSteps, Loops

LOOPS = LRUCache[Hashable, Loops](32)


@cached(LOOPS, key=lambda step, compile: (step.key, compile))
def _loops_of(step: RecordedStep, compile: bool) -> Loops:
    return Loops(step, compile)


class RecordedBackend:
    """Runs the recorded programs one torch operation at a time, with no autograd graph."""

    name = "recorded"

    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.problem = recorder, recorder.problem

    def compiles(self, start: Start) -> bool:
        return False

    def rollout(self, start: Start, rule: BackwardRule | None) -> "RecordedRollout":
        step = self.recorder.step(start)
        loops = _loops_of(step, self.compiles(start))
        carry, memory = start.begin(self.problem.actor)
        inputs = self._inputs(step, start, carry, memory)
        history, kept = _run(loops, loops.forward, inputs, rule is not None)
        return RecordedRollout(self.problem, start, step, loops, memory, inputs, history, kept)

    def side_by_side(self, start: Start, offsets: Sequence[Tensor]) -> list["RecordedRollout"]:
        """A rollout for each offset of the weights, in the launches of one, or [] if one after
        another is as fast."""
        actor = self.problem.actor
        if actor.device.type == "cpu" or self.compiles(start) or len(offsets) < 2:
            return []
        step = self.recorder.step(start)
        loops, memories, each = _loops_of(step, False), [], []
        for offset in offsets:
            with actor.shifted(offset):
                carry, memory = start.begin(actor)
                memories.append(memory)
                each.append(self._inputs(step, start, carry, memory))
        whole = _run(loops, _mapped, loops, each)
        histories = (tree_map(lambda x, k=k: x[k], whole) for k in range(len(offsets)))
        return [
            RecordedRollout(self.problem, start, step, loops, *own, [])
            for own in zip(memories, each, histories, strict=True)
        ]

    def jet(self, start: Start, direction: Sequence[Tensor]) -> Derivatives:
        step, actor = self.recorder.step(start), self.problem.actor
        loops = _loops_of(step, self.compiles(start))
        with moving(list(actor.weights.values()), [(part, None) for part in direction]), Taylor():
            carry, memory = start.begin(actor)
            moved = [[jet_of(x)[order] for x in tensors(memory)] for order in range(2)]
        inputs = self._inputs(step, start, carry, memory)
        history, rewards = _run(loops, loops.jets, inputs, direction, moved)
        rollout = RecordedRollout(self.problem, start, step, loops, memory, inputs, history, [])
        slope, curvature = (x if x is None else rollout.costs_of(x).sum(1) for x in rewards)
        return Derivatives.of_jet(slope, curvature, rollout)

    def recorded(self, start: Start) -> RecordedStep:
        return self.recorder.step(start)

    def precision(self, start: Start) -> tuple[Precision, None]:
        return self.recorder.step(start).precision, None

    def _inputs(self, step: RecordedStep, start: Start, carry: Carry, memory: Tree) -> Inputs:
        policy, *simulators = (recording.constants for recording in step.recordings)
        return Inputs(
            [x.detach() for x in tensors(carry)],
            [x.detach() for x in tensors(memory)],
            start.noise,
            [*map(Tensor.detach, self.problem.actor.weights.values()), *policy],
            simulators,
            step.observe.constants,
        )


class InductorBackend(RecordedBackend):
    """Has TorchInductor fuse each program."""

    name = "inductor"

    def compiles(self, start: Start) -> bool:
        # A short last block would need kernels of its own, for one use.
        return start.key.size == self.problem.key(0, start.key.purpose).size


@dataclass
class RecordedRollout:
    problem: Problem
    start: Start
    step: RecordedStep
    loops: Loops
    first_memory: Tree
    inputs: Inputs
    history: KeptSteps
    kept: Kept

    @cached_property
    def costs(self) -> Tensor:
        return self.costs_of(self.history.outcome[1])

    def costs_of(self, rewards: Tensor) -> Tensor:
        return costs_of(rewards.T, self.history.seen[-1].T, self.problem.cost_weights)

    def trajectories(self) -> Trajectories:
        (*seen, alive), memories, dist_params, (samples, _) = map(_by_trajectory, self.history)
        return Trajectories(
            self.step.distribution,
            refilled(self.start.observation, seen),
            dist_params,
            samples,
            self.start.noise.transpose(0, 1),
            alive,
            self.costs,
            refilled(self.first_memory, memories),
            any(x.requires_grad for x in tensors(self.first_memory)),
        )

    def vjp(self, rule: BackwardRule) -> Adjoint:
        if not self.kept:
            raise UnsupportedError("the rollout kept nothing for a backward pass")
        history, loops = self.history, self.loops
        factors = torch.where(history.seen[-1], self.problem.cost_weights[:, None], 0.0)
        mixer = StepMixer(rule, len(self.costs)) if rule.mix else None
        arguments = self.inputs, history, self.kept, factors.to(history.outcome[1]), mixer
        states = ()
        if rule.acts_on_state:
            with torch.no_grad(), refusals_as(FailedError):
                closing = loops.closing(self.inputs, self.kept, rule)
                gate = StateGate(rule, history.seen[-1].T, closing)
                found = loops.backward_by_rule(*arguments, gate)
            states = gate.states(self.start.state) if rule.record_norms else ()
        else:
            found = _run(loops, loops.backward, *arguments)
        if mixer:
            return Adjoint(mixer.mixed, mixer.alphas, states=states)
        if all(x is None for x in found):
            return Adjoint(None, states=states)
        pairs = zip(found, history.dist_params, strict=True)
        parts = [torch.zeros_like(y) if x is None else x for x, y in pairs]
        return Adjoint(_by_trajectory(parts), states=states)


@torch.no_grad()
def _run(loops: Loops, loop: Callable[..., Any], *arguments: Any) -> Any:
    with refusals_as(FailedError):
        return captured(loop, *arguments) if loops.compile else loop(*arguments)


def _mapped(loops: Loops, each: list[Inputs]) -> KeptSteps:
    """`loops.forward` on inputs that share only the simulator's constants, as [input, ...]."""
    # A kernel is recorded at its first call, which must be on plain tensors.
    loops.forward((first := each[0])._replace(noise=first.noise[:2]), keep=False)

    def forward(own: Any) -> KeptSteps:
        return loops.forward(Inputs._make([*own, *first[4:]]), keep=False)[0]

    stacked = tree_map(lambda *xs: torch.stack(xs), *(x[:4] for x in each))
    kept: KeptSteps = quiet_vmap(forward, stacked)
    return kept


def _by_trajectory(by_step: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return tuple(x.transpose(0, 1) for x in by_step)
