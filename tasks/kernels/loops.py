"""The three loops over a recorded step: values, their adjoint, and jets.

They see only flat groups of tensors, so all cells with the same programs share them.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..rollouts.tape import Mix, costs_of
from ..rollouts.trees import tensors
from ..taylor.rules import plus
from .derivatives import Split, adjoint, jet
from .kernel import Function, Group, Kernel
from .program import Program
from .step import RecordedStep


class Inputs(NamedTuple):
    now: Sequence[Tensor]
    """The state, the observation and whether each trajectory is alive."""
    memory: Sequence[Tensor]
    noise: Tensor
    discounts: Tensor
    policy: Sequence[Tensor]
    """The weights, and then the constants of the policy's program."""
    simulator: Sequence[Tensor]
    last: Sequence[Tensor]


class Columns(NamedTuple):
    """The tensors of a tape, [trajectory, step, ...]."""

    observations: Sequence[Tensor]
    memories: Sequence[Tensor]
    heads: Sequence[Tensor]
    samples: Tensor
    alive: Tensor
    costs: Tensor


class _Visit(NamedTuple):
    now: Any
    memory: Any
    head: Any
    outcome: Any
    """The sample and the reward."""
    saved: Group = ()


class Loops:
    def __init__(self, step: RecordedStep) -> None:
        self.policy = step.policy.program
        self.split: Split | None = None
        now, head = step.simulator.result[0], step.policy.result[0]
        self.learned = [part.requires_grad for part in head]
        self.seen = slice(len(tensors(now.state)), len(tensors(now)) - 1)
        # A terminal value gives the last step a program of its own.
        programs = [step.simulator.program, step.last.program][
            : 1 + (step.last is not step.simulator)
        ]
        self.kernels = {
            function: [Kernel(partial(function, program), carried) for program in programs]
            for function, carried in {self._value: 2, self._adjoint: 3, self._jet: 6}.items()
        }

    @property
    def failure(self) -> str:
        return next((x.failure for pair in self.kernels.values() for x in pair if x.failure), "")

    def values(
        self, inputs: Inputs, backward: bool, mix: Mix | None = None
    ) -> tuple[Columns, Group]:
        """Also the head gradients, if `backward`."""
        now, memory, visits = inputs.now, inputs.memory, []
        for step, noise in zip(self._steps(self._value, inputs, True), inputs.noise, strict=True):
            *carry, head, outcome, saved = step(now, memory, [noise])
            visits.append(_Visit(now, memory, head, outcome, saved if backward else ()))
            now, memory = carry
        columns = self._columns(visits, inputs)
        return columns, self._backward(visits, columns, inputs, mix) if backward else ()

    def jets(
        self, inputs: Inputs, direction: Sequence[Tensor], memory: Sequence[Group], compile: bool
    ) -> tuple[Columns, Group]:
        """Also each loss's two derivatives, from the weights' first and the memory's two."""
        still = [None] * len(inputs.now)
        carry: Sequence[Group] = [inputs.now, still, still, inputs.memory, *memory]
        visits, rewards = [], []
        steps = self._steps(self._jet, inputs, compile, direction)
        for step, noise in zip(steps, inputs.noise, strict=True):
            *following, head, outcome, moved = step(*carry, [noise])
            visits.append(_Visit(carry[0], carry[3], head, outcome))
            rewards.append(moved)
            carry = following
        columns = self._columns(visits, inputs)
        return columns, [
            x if x is None else costs_of(x, columns.alive, inputs.discounts).sum(1)
            for x in _stacked(rewards)
        ]

    def _backward(
        self, visits: list[_Visit], columns: Columns, inputs: Inputs, mix: Mix | None
    ) -> Group:
        dtype = visits[0].outcome[1].dtype
        rewards = (
            torch.where(columns.alive.T, inputs.discounts[:, None], 0.0).to(dtype).contiguous()
        )
        steps, later = self._steps(self._adjoint, inputs, True), visits[-1]
        now, memory, head = ([None] * len(group) for group in later[:3])
        heads = []
        for t, here in reversed(list(enumerate(visits))):
            policy = [*later.now[self.seen], *later.memory]
            simulator = [*here.now, *here.head, inputs.noise[t]]
            now, memory, head = steps[t](
                now, memory, head, policy, later.saved, simulator, [rewards[t]]
            )
            if mix:
                head = [x if x is None else mix(t, k, x) for k, x in enumerate(head)]
            heads.append(head)
            later = here
        return _stacked(heads[::-1])

    def _steps(self, function: Any, inputs: Inputs, compile: bool, *more: Any) -> list[Function]:
        usual, *last = self.kernels[function]
        steps = [usual.bind(inputs.policy, inputs.simulator, *more, compile=compile)] * len(
            inputs.noise
        )
        if last:
            steps[-1] = last[0].bind(inputs.policy, inputs.last, *more, compile=False)
        return steps

    def _columns(self, visits: list[_Visit], inputs: Inputs) -> Columns:
        *observations, alive = _stacked([x.now[self.seen.start :] for x in visits])
        samples, rewards = _stacked([x.outcome for x in visits])
        memories, heads = _stacked([x.memory for x in visits]), _stacked([x.head for x in visits])
        costs = costs_of(rewards, alive, inputs.discounts)
        return Columns(observations, memories, heads, samples, alive, costs)

    # The rest is recorded, and so runs once.

    def _value(self, simulator: Program, *groups: Any) -> Sequence[Group]:
        now, memory, noise, weights, constants = groups
        assert self.split is not None
        outputs = self.split.forward(*now[self.seen], *memory, *weights)
        heads, count = len(self.learned), len(self.policy.outputs)
        *now, sample, reward = simulator.module(*now, *outputs[:heads], *noise, *constants)
        return now, outputs[heads:count], outputs[:heads], [sample, reward], outputs[count:]

    def _adjoint(self, simulator: Program, *groups: Any) -> Sequence[Group]:
        """Back through the later step's policy and this one's simulator, from head to head."""
        now, memory, head, policy, saved, arguments, reward, weights, constants = groups
        assert self.split is not None
        through = self.split.backward(policy, weights, saved, [*head, *memory])
        seen, memory = through[: len(policy) - len(memory)], through[len(policy) - len(memory) :]
        now = list(now)
        now[self.seen] = map(plus, now[self.seen], seen)
        found = adjoint(
            simulator, arguments[:-1], [arguments[-1], *constants], [*now, None, *reward]
        )
        head = [
            x if learned else None
            for x, learned in zip(found[len(now) :], self.learned, strict=True)
        ]
        return found[: len(now)], memory, head

    def _jet(self, simulator: Program, *groups: Any) -> Sequence[Group]:
        *carry, noise, weights, constants, direction = groups
        nows, memories, heads = carry[:3], carry[3:], len(self.learned)
        orders = zip(nows, memories, [weights, direction, [None] * len(direction)], strict=True)
        decided = jet(
            self.policy, *([*now[self.seen], *memory, *own] for now, memory, own in orders)
        )
        orders = zip(nows, decided, [[*noise, *constants], [], []], strict=True)
        moved = jet(simulator, *([*now, *outputs[:heads], *rest] for now, outputs, rest in orders))
        carry = [x[:-2] for x in moved] + [x[heads:] for x in decided]
        return *carry, decided[0][:heads], moved[0][-2:], [x[-1] for x in moved[1:]]


def _stacked(steps: Sequence[Group]) -> list[Any]:
    """Each tensor over the steps, with zeros for None, or None if it always is."""

    def stack(column: Group) -> Tensor | None:
        like = next((x for x in column if x is not None), None)
        if like is None:
            return None
        return torch.stack([torch.zeros_like(like) if x is None else x for x in column], 1)

    return list(map(stack, zip(*steps, strict=True)))
