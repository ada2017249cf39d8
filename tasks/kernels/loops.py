"""The three loops over a recorded step: values, their adjoint, and jets.

They see only flat groups of tensors, so all cells with the same programs share them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..rollouts.tape import Mix, costs_of
from ..rollouts.trees import tensors
from .columns import Columns
from .kernel import Function, Group, Kernel
from .step import RecordedStep
from .step_functions import StepFunctions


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


class Outputs(NamedTuple):
    """The tensors of a tape, [trajectory, step, ...]."""

    observations: Sequence[Tensor]
    memories: Sequence[Tensor]
    heads: Sequence[Tensor]
    samples: Tensor
    alive: Tensor
    costs: Tensor


class _History:
    def __init__(self, inputs: Inputs) -> None:
        self.discounts = inputs.discounts
        self.seen, self.memory, self.head, self.outcome = (
            Columns(len(inputs.noise)) for _ in range(4)
        )

    def write(self, step: int, *groups: Group) -> None:
        for columns, group in zip(
            (self.seen, self.memory, self.head, self.outcome), groups, strict=True
        ):
            columns.write(step, group)

    def outputs(self) -> Outputs:
        *observations, alive = self.seen.by_trajectory()
        samples, rewards = self.outcome.by_trajectory()
        memories, heads = self.memory.by_trajectory(), self.head.by_trajectory()
        costs = costs_of(rewards, alive, self.discounts)
        return Outputs(observations, memories, heads, samples, alive, costs)


class Loops:
    def __init__(self, step: RecordedStep, compile: bool) -> None:
        functions = {StepFunctions(step, step.simulator.program, compile): compile}
        # A terminal value gives the last step a program of its own, which runs once.
        if step.last is not step.simulator:
            functions[StepFunctions(step, step.last.program, compile)] = False
        self.programs = [recording.program for recording in step.recordings]
        self.states = len(tensors(step.simulator.result[0].state))
        self.value = [Kernel(x.value, fused, carried=2) for x, fused in functions.items()]
        self.adjoint = [Kernel(x.adjoint, fused, carried=3) for x, fused in functions.items()]
        self.jet = [Kernel(x.jet, fused, carried=6) for x, fused in functions.items()]

    @property
    def failure(self) -> str:
        return self.value[0].failure or self.adjoint[0].failure or self.jet[0].failure

    def values(
        self, inputs: Inputs, backward: bool, mix: Mix | None = None
    ) -> tuple[Outputs, Group]:
        """Also the head gradients, if `backward`."""
        now: Group = inputs.now
        memory: Group = inputs.memory
        history, kept = _History(inputs), []
        for t, step in enumerate(_steps(self.value, inputs)):
            following, remembered, head, outcome, *saved = step(now, memory, [inputs.noise[t]])
            history.write(t, now[self.states :], memory, head, outcome)
            if backward:
                kept.append([now[: self.states], *saved])
            now, memory = following, remembered
        return history.outputs(), self._backward(inputs, history, kept, mix) if backward else ()

    def jets(
        self, inputs: Inputs, direction: Sequence[Tensor], memory: Sequence[Group]
    ) -> tuple[Outputs, Group]:
        """Also each loss's two derivatives, from the weights' first and the memory's two."""
        still = [None] * len(inputs.now)
        carry: Sequence[Group] = [inputs.now, still, still, inputs.memory, *memory]
        history, rewards = _History(inputs), Columns(len(inputs.noise))
        for t, step in enumerate(_steps(self.jet, inputs, direction)):
            *following, head, outcome, moved = step(*carry, [inputs.noise[t]])
            history.write(t, carry[0][self.states :], carry[3], head, outcome)
            rewards.write(t, moved)
            carry = following
        outputs = history.outputs()
        return outputs, [
            x if x is None else costs_of(x, outputs.alive, inputs.discounts).sum(1)
            for x in rewards.by_trajectory()
        ]

    def _backward(
        self, inputs: Inputs, history: _History, kept: list[list[Group]], mix: Mix | None
    ) -> Group:
        alive, rewards = history.seen.by_trajectory()[-1], history.outcome.by_trajectory()[1]
        factors = torch.where(alive.T, inputs.discounts[:, None], 0.0).to(rewards.dtype)
        steps, found = _steps(self.adjoint, inputs), Columns(len(kept))
        # Nothing comes back from beyond the last step, so its own values can stand there.
        later = [*history.seen.read(-1)[:-1], *history.memory.read(-1)], kept[-1][1]
        carry: list[Group] = [
            [None] * len(x) for x in (inputs.now, inputs.memory, history.head.read(0))
        ]
        for t in reversed(range(len(kept))):
            (state, by_policy, by_simulator), seen = kept.pop(), history.seen.read(t)
            here = [*state, *seen, *history.head.read(t)]
            carry = [*steps[t](*carry, *later, here, by_simulator, [inputs.noise[t], factors[t]])]
            if mix:
                carry[2] = [x if x is None else mix(t, k, x) for k, x in enumerate(carry[2])]
            found.write(t, carry[2])
            later = [*seen[:-1], *history.memory.read(t)], by_policy
        return found.by_trajectory()


def _steps(kernels: list[Kernel], inputs: Inputs, *more: Sequence[Tensor]) -> list[Function]:
    steps = [kernels[0].bind(inputs.policy, inputs.simulator, *more)] * len(inputs.noise)
    if kernels[1:]:
        steps[-1] = kernels[1].bind(inputs.policy, inputs.last, *more)
    return steps
