"""A whole step's values, adjoint and jet, put together from its two programs.

Each is the function of a `Kernel`, so it runs once, to be recorded.
"""

from collections.abc import Sequence
from typing import Any

from ...compiler.derivatives import Split, jet
from ...compiler.jet_rules import plus
from ...compiler.kernel import Group
from ...compiler.program import Program
from ...core.trees import tensors
from ..recording.step import RecordedStep


class StepFunctions:
    def __init__(self, step: RecordedStep, simulator: Program, fused: bool) -> None:
        self.policy = Split(step.policy.program, saves=True)
        # Once fused, a simulator's many small results cost less to compute again than to keep.
        self.simulator = Split(simulator, saves=not fused)
        now, params = step.simulator.result[0], step.policy.result[0]
        self.learned = [part.requires_grad for part in params]
        self.seen = slice(len(tensors(now.state)), len(tensors(now)) - 1)

    def value(self, *groups: Any) -> Sequence[Group]:
        now, memory, noise, weights, constants = groups
        decided, by_policy = self.policy.forward([*now[self.seen], *memory], weights)
        params, memory = self._parted(decided)
        moved, by_simulator = self.simulator.forward([*now, *params], [*noise, *constants])
        return moved[:-2], memory, params, moved[-2:], by_policy, by_simulator

    def adjoint(self, *groups: Any) -> Sequence[Group]:
        """From head to head: back through the later step's policy and this step's simulator."""
        now, memory, params, later, by_policy, here, by_simulator, *rest = groups
        (noise, reward), weights, constants = rest
        through = self.policy.backward(later, weights, by_policy, [*params, *memory])
        edge = len(later) - len(memory)
        now[self.seen] = map(plus, now[self.seen], through[:edge])
        found = self.simulator.backward(
            here, [noise, *constants], by_simulator, [*now, None, reward]
        )
        parts = zip(found[len(now) :], self.learned, strict=True)
        return found[: len(now)], through[edge:], [x if learned else None for x, learned in parts]

    def jet(self, *groups: Any) -> Sequence[Group]:
        """The carry is the moment and the memory, each as values and two derivatives."""
        *carry, noise, weights, constants, direction = groups
        nows, memories = carry[:3], carry[3:]
        orders = zip(nows, memories, [weights, direction, [None] * len(direction)], strict=True)
        decided = jet(
            self.policy.program, *([*now[self.seen], *memory, *own] for now, memory, own in orders)
        )
        heads, following = zip(*map(self._parted, decided), strict=True)
        orders = zip(nows, heads, [[*noise, *constants], [], []], strict=True)
        moved = jet(
            self.simulator.program, *([*now, *params, *rest] for now, params, rest in orders)
        )
        rewards = [x[-1] for x in moved[1:]]
        return *(x[:-2] for x in moved), *following, heads[0], moved[0][-2:], rewards

    def _parted(self, decided: Group) -> tuple[Group, Group]:
        return decided[: len(self.learned)], decided[len(self.learned) :]
