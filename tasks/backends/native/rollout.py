"""The three passes over a native step: values, their adjoint, and jets.

Arrays are [step, entry, trajectory], with trajectories padded to whole tiles. One that is carried
from step to step and not kept has no step dimension, and each step overwrites it.
"""

from array import array
from collections.abc import Callable, Sequence
from functools import cached_property, partial

import torch
from torch import Tensor

from ...compiler.kernel import Group
from ...compiler.native.contraction import by_step
from ...compiler.native.function import Function
from ...compiler.native.graph import DIRECTION, WEIGHTS
from ...compiler.native.kernel import Kernel, Stage, call, in_lanes, padded, run, workspace
from ...compiler.native.probe import Probe, by_entry, flat
from ...compiler.native.toolchain import hand_written
from ...compiler.program import TensorType
from ...core.backward import Adjoint, BackwardRule
from ...core.problem import Problem
from ...core.step import Carry, Start
from ...core.trajectories import Trajectories, costs_of
from ...core.trees import Tree, refilled, tensors
from ...spec.errors import UnsupportedError
from .pullback import NativePullback
from .step import Half, NativeStep

Ports = dict[str, Tensor]


class NativeRollout:
    """Call `simulate` or `differentiate` first."""

    def __init__(
        self, problem: Problem, start: Start, step: NativeStep, carry: Carry, memory: Tree
    ) -> None:
        self.problem, self.start, self.step, self.first_memory = problem, start, step, memory
        self.rows, self.steps = step.rows, len(start.noise)
        self.width = padded(self.rows, step.real)
        self.weights = [x.detach() for x in problem.actor.weights.values()]
        self.shared = {WEIGHTS: flat(self.weights)}
        self.noise = in_lanes(start.noise.mT, step.real)
        self.carry, self.memory = (list(map(self._history, tensors(x))) for x in (carry, memory))
        policy, simulator = step.policy.function, step.simulators[0].function
        self.dist_params = self._arrays(policy.output_types[: step.parts], self.steps)
        self.sample, self.reward = self._arrays(simulator.output_types[-2:], self.steps)
        self.seen = [self.carry[k] for k in step.seen]
        self.policy_inputs = [*self.seen, *self.memory]
        self.simulator_inputs = [*self.carry, *self.dist_params, self.noise]

    def simulate(self) -> None:
        self._forward(lambda function: function.values, {}, {})
        self._verify("values", Probe.verify_values)

    def differentiate(self, direction: Sequence[Tensor], memory: Sequence[Group]) -> list[Tensor]:
        """Each loss's two derivatives, from the weights' first and the first memory's two."""
        policy, simulator, rewards = {DIRECTION: flat(direction)}, Ports(), []
        for prefix, moved in zip(("d", "dd"), memory, strict=True):
            carry, remembered, dist_params = map(
                _carried, (self.carry, self.memory, self.dist_params)
            )
            for port, x in zip(remembered, moved, strict=True):
                if x is not None:
                    port[:, : self.rows] = by_entry(x, self.rows)
            rewards.append(torch.empty_like(self.reward))
            seen = [carry[k] for k in self.step.seen]
            policy |= _named(prefix, seen + remembered, dist_params + remembered)
            simulator |= _named(prefix, carry + dist_params, [*carry, None, rewards[-1]])
        self._forward(lambda function: function.jet, policy, simulator)
        self._verify("jet", Probe.verify_jet)
        return [self._costs_of(x).sum(1) for x in rewards]

    @cached_property
    def costs(self) -> Tensor:
        return self._costs_of(self.reward)

    def trajectories(self) -> Trajectories:
        step, policy = self.step, self.step.policy.function
        inputs = list(map(self._by_trajectory, self.policy_inputs, policy.input_types))
        learned_memory = any(x.requires_grad for x in tensors(self.first_memory))
        # These two have parts of their gradient that the recorded policy does not show.
        compiles = not learned_memory and not policy.lowered.columns
        return Trajectories(
            step.distribution,
            refilled(self.start.observation, inputs[: len(self.seen)]),
            tuple(map(self._by_trajectory, self.dist_params, policy.output_types)),
            self._by_trajectory(self.sample, step.simulators[0].function.output_types[-2]),
            self.noise.permute(2, 0, 1)[: self.rows],
            self._alive,
            self.costs,
            refilled(self.first_memory, inputs[len(self.seen) :]),
            learned_memory,
            pullback=NativePullback(step.policy, len(self.memory)) if compiles else None,
        )

    def vjp(self, rule: BackwardRule) -> Adjoint:
        if rule.acts_on_state:
            raise UnsupportedError("it cannot apply this backward rule")
        step = self.step
        self._verify("adjoint", Probe.verify_adjoint)
        factors = self.problem.cost_weights.to(self.reward.dtype)[:, None, None]
        factors = torch.where(self.carry[-1][:-1], factors, 0.0)
        found = list(map(torch.zeros_like, self.dist_params))
        reached = [torch.zeros(self.steps, 1, self.width, dtype=torch.bool) for _ in found]
        always = torch.ones(1, self.width, dtype=torch.bool)

        policy, simulator = _named("", self.policy_inputs), _named("", self.simulator_inputs)
        for prefix, make, parts, reward in (
            ("g", _carried, found, factors),
            ("h", _flags, reached, always),
        ):
            carry, memory = make(self.carry), make(self.memory)
            policy |= _named(prefix, [carry[k] for k in step.seen] + memory, parts + memory)
            simulator |= _named(prefix, carry + parts, [*carry, None, reward])
        behind, simulators = self._stages(lambda function: function.adjoint, policy, simulator)

        alphas = None
        if rule.mix:
            alphas = self._mixed_pass(rule, [simulators[0], simulators[-1], behind], found, reached)
        else:
            run([simulators[-1], behind], range(self.steps - 1, self.steps), self.rows)
            run([simulators[0], behind], range(self.steps - 2, -1, -1), self.rows)
            if not any(x.any() for x in reached):
                return Adjoint(None)
        types = step.policy.function.output_types
        return Adjoint(tuple(map(self._by_trajectory, found, types)), alphas)

    def _mixed_pass(
        self, rule: BackwardRule, stages: list[Stage], found: list[Tensor], reached: list[Tensor]
    ) -> Tensor:
        count, others, parts = len(rule.mix[0]), list(map(torch.zeros_like, found)), array("q")
        for x, pathwise, other, flags in zip(rule.mix, found, others, reached, strict=True):
            other[..., :count] = by_step(x, self.step.real)[..., :count]
            parts.extend([pathwise.data_ptr(), other.data_ptr(), flags.data_ptr(), other.shape[1]])
        alphas = torch.ones(self.steps, dtype=torch.float64)
        call(
            hand_written(__package__, "mix.c", self.step.real).mixed_pass,
            *(array("q", [k for x in stages for k in x.addresses]), parts, len(found)),
            *(self.steps, self.width, count, alphas, workspace(stages)),
        )
        return alphas

    def _forward(
        self, kernel: Callable[[Function], Kernel], policy: Ports, simulator: Ports
    ) -> None:
        carry, memory = ([x[1:] for x in group] for group in (self.carry, self.memory))
        policy |= _named("", self.policy_inputs, self.dist_params + memory)
        simulator |= _named("", self.simulator_inputs, [*carry, self.sample, self.reward])
        ahead, simulators = self._stages(kernel, policy, simulator)
        run([ahead, simulators[0]], range(self.steps - 1), self.rows)
        run([ahead, simulators[-1]], range(self.steps - 1, self.steps), self.rows)

    def _stages(
        self, kernel: Callable[[Function], Kernel], policy: Ports, simulator: Ports
    ) -> tuple[Stage, list[Stage]]:
        def stage(half: Half, ports: Ports) -> Stage:
            return kernel(half.function).bind(ports | half.tables | self.shared)

        return stage(self.step.policy, policy), [stage(x, simulator) for x in self.step.simulators]

    def _verify(self, job: str, check: Callable[[Probe], None]) -> None:
        def on_this_rollout(half: Half, arrays: list[Tensor], weights: list[Tensor]) -> None:
            # Each trajectory lends a different step.
            rows = torch.arange(self.rows)
            steps, inputs = rows * max(self.steps // self.rows, 1) % self.steps, []
            for x, (shape, _, _) in zip(arrays, half.function.input_types, strict=True):
                picked = x[steps, :, rows] if shape[:1] == (self.rows,) else x[0, :, 0]
                inputs.append(picked.reshape(shape).clone(memory_format=torch.contiguous_format))
            check(Probe(half.function, inputs, weights, half.constants))

        policy = self.step.policy
        policy.compiled.require(
            job, partial(on_this_rollout, policy, self.policy_inputs, self.weights)
        )
        for half in self.step.simulators:
            half.compiled.require(job, partial(on_this_rollout, half, self.simulator_inputs, []))

    @cached_property
    def _alive(self) -> Tensor:
        return self.carry[-1][:-1, 0, : self.rows].T

    def _costs_of(self, rewards: Tensor) -> Tensor:
        return costs_of(rewards[:, 0, : self.rows].T, self._alive, self.problem.cost_weights)

    def _history(self, first: Tensor) -> Tensor:
        entries = by_entry(first.detach(), self.rows)
        history = torch.empty(self.steps + 1, len(entries), self.width, dtype=first.dtype)
        history[0] = entries if self.width == self.rows else in_lanes(entries, self.step.real)
        return history

    def _arrays(self, types: Sequence[TensorType], steps: int) -> list[Tensor]:
        return [torch.empty(steps, x.shape[1:].numel(), self.width, dtype=x.dtype) for x in types]

    def _by_trajectory(self, x: Tensor, like: TensorType) -> Tensor:
        x = x[: self.steps, :, : self.rows].permute(2, 0, 1)
        return x.view(self.rows, self.steps, *like.shape[1:])


def _named(prefix: str, inputs: Group, outputs: Group = ()) -> Ports:
    groups = (f"{prefix}x", inputs), (f"{prefix}y", outputs)
    return {f"{name}{k}": x for name, group in groups for k, x in enumerate(group) if x is not None}


def _carried(histories: Sequence[Tensor]) -> list[Tensor]:
    return [x.new_zeros(x.shape[1:]) for x in histories]


def _flags(histories: Sequence[Tensor]) -> list[Tensor]:
    return [torch.zeros(1, x.shape[2], dtype=torch.bool) for x in histories]
