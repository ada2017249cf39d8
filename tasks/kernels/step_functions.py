"""A whole step's values, adjoint and jet, put together from its two programs.

Each is the function of a `Kernel`, so it runs once, to be recorded.
"""

from collections.abc import Sequence
from typing import Any

from ..rollouts.trees import tensors
from ..taylor.rules import plus
from .derivatives import Split, adjoint, jet
from .kernel import Group
from .program import Program
from .step import RecordedStep


class StepFunctions:
    def __init__(self, step: RecordedStep, simulator: Program) -> None:
        self.policy, self.simulator = step.policy.program, simulator
        self.halves = Split(self.policy)
        now, head = step.simulator.result[0], step.policy.result[0]
        self.learned = [part.requires_grad for part in head]
        self.seen = slice(len(tensors(now.state)), len(tensors(now)) - 1)

    def value(self, *groups: Any) -> Sequence[Group]:
        now, memory, noise, weights, constants = groups
        decided, saved = self.halves.forward([*now[self.seen], *memory], weights)
        head, memory = self._parted(decided)
        *now, sample, reward = self.simulator.module(*now, *head, *noise, *constants)
        return now, memory, head, [sample, reward], saved

    def adjoint(self, *groups: Any) -> Sequence[Group]:
        """From head to head: back through the later step's policy and this step's simulator."""
        now, memory, head, later, saved, (*here, noise), reward, weights, constants = groups
        through = self.halves.backward(later, weights, saved, [*head, *memory])
        edge = len(later) - len(memory)
        now[self.seen] = map(plus, now[self.seen], through[:edge])
        found = adjoint(self.simulator, here, [noise, *constants], [*now, None, *reward])
        parts = zip(found[len(now) :], self.learned, strict=True)
        return found[: len(now)], through[edge:], [x if learned else None for x, learned in parts]

    def jet(self, *groups: Any) -> Sequence[Group]:
        """The carry is the moment and the memory, each as values and two derivatives."""
        *carry, noise, weights, constants, direction = groups
        nows, memories = carry[:3], carry[3:]
        orders = zip(nows, memories, [weights, direction, [None] * len(direction)], strict=True)
        decided = jet(
            self.policy, *([*now[self.seen], *memory, *own] for now, memory, own in orders)
        )
        heads, following = zip(*map(self._parted, decided), strict=True)
        orders = zip(nows, heads, [[*noise, *constants], [], []], strict=True)
        moved = jet(self.simulator, *([*now, *head, *rest] for now, head, rest in orders))
        rewards = [x[-1] for x in moved[1:]]
        return *(x[:-2] for x in moved), *following, heads[0], moved[0][-2:], rewards

    def _parted(self, decided: Group) -> tuple[Group, Group]:
        return decided[: len(self.learned)], decided[len(self.learned) :]
