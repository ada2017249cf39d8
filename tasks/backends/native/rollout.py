"""A native step's forward pass, with or without jets."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cached_property

import torch
from torch import Tensor

from ...compiler.kernel import Group
from ...compiler.native.function import flat
from ...compiler.native.graph import DIRECTION, WEIGHTS
from ...compiler.native.kernel import Stage, run
from ...compiler.native.probe import KernelProbe, by_entry
from ...core.backward import Adjoint, BackwardRule
from ...core.problem import Problem
from ...core.step import Carry, Start
from ...core.trajectories import Trajectories, costs_of
from ...core.trees import Tree, refilled, tensors
from .backward import backward
from .policy import Activations, NativePolicy
from .ports import Ports, by_trajectory, carried, named
from .step import NativeStep, Piece
from .tape import Tape


class NativeRollout:
    """Call `simulate` or `differentiate` first."""

    def __init__(
        self, problem: Problem, start: Start, step: NativeStep, carry: Carry, memory: Tree
    ) -> None:
        self.problem, self.start, self.step, self.first_memory = problem, start, step, memory
        self.tape = Tape(step, start, carry, memory, list(problem.actor.weights.values()))

    def simulate(self) -> None:
        self._forward("values", KernelProbe.verify_values, dict(self.tape.activations), {})

    def differentiate(self, direction: Sequence[Tensor], memory: Sequence[Group]) -> list[Tensor]:
        """Each loss's two derivatives, from the weights' first and the first memory's two."""
        tape, policy, simulator, rewards = self.tape, {DIRECTION: flat(direction)}, Ports(), []
        for prefix, moved in zip(("d", "dd"), memory, strict=True):
            carry, remembered, parts = map(carried, (tape.carry, tape.memory, tape.dist_params))
            for port, x in zip(remembered, moved, strict=True):
                if x is not None:
                    port[:, : tape.rows] = by_entry(x, tape.rows)
            rewards.append(torch.empty_like(tape.reward))
            policy |= named(prefix, carry[self.step.seen] + remembered, parts + remembered)
            simulator |= named(prefix, carry + parts, [*carry, None, rewards[-1]])
        self._forward("jet", KernelProbe.verify_jet, policy, simulator)
        return [self._costs_of(x).sum(1) for x in rewards]

    @cached_property
    def costs(self) -> Tensor:
        return self._costs_of(self.tape.reward)

    def trajectories(self) -> Trajectories:
        step, tape, policy = self.step, self.tape, self.step.policy.function
        inputs = tape.by_trajectory(tape.policy_inputs, policy.input_types)
        learned_memory = any(x.requires_grad for x in tensors(self.first_memory))
        # A learned first memory is outside the recorded policy, and columns fit no other rows.
        replays = not (learned_memory or policy.lowered.columns or step.target.on_gpu)
        kept = Activations(tape.activations, tape.flat_weights, range(tape.rows))
        sample = step.simulators[0].function.output_types[-2]
        return Trajectories(
            step.distribution,
            refilled(self.start.observation, inputs),
            tuple(tape.by_trajectory(tape.dist_params, policy.output_types)),
            by_trajectory(tape.sample, sample, tape.rows, tape.steps),
            tape.noise.permute(2, 0, 1)[: tape.rows],
            tape.alive,
            self.costs,
            refilled(self.first_memory, inputs[len(inputs) - len(tape.memory) :]),
            learned_memory,
            compiled_policy=NativePolicy(step.policy, len(tape.memory), kept) if replays else None,
        )

    def vjp(self, rule: BackwardRule) -> Adjoint:
        return backward(self.tape, rule, self.problem.cost_weights, self.start.state)

    def _forward(
        self, job: str, check: Callable[[KernelProbe], None], policy: Ports, simulator: Ports
    ) -> None:
        step, tape = self.step, self.tape
        carry, memory = ([x[1:] for x in group] for group in (tape.carry, tape.memory))
        policy |= named("", tape.policy_inputs, tape.dist_params + memory)
        simulator |= named("", tape.simulator_inputs, [*carry, tape.sample, tape.reward])
        policy[WEIGHTS] = tape.flat_weights
        with ExitStack() as watches:

            def stage(piece: Piece, ports: Ports) -> Stage:
                watch = piece.function.watching_faults(tape.steps, tape.rows)
                return piece.stage(job, ports | watches.enter_context(watch))

            decide = stage(step.policy, policy)
            pairs = zip(step.simulators, tape.substeps, strict=True)
            advance = [stage(x, simulator | kept) for x, kept in pairs]
            run([decide, advance[0]], range(tape.steps - 1), tape.rows)
            run([decide, advance[-1]], range(tape.steps - 1, tape.steps), tape.rows)
        tape.verify(job, check)

    def _costs_of(self, rewards: Tensor) -> Tensor:
        rewards = rewards[:, 0, : self.tape.rows].T
        return costs_of(rewards, self.tape.alive, self.problem.cost_weights)
