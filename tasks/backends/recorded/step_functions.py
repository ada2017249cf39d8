"""A whole step's values, adjoint and jet, put together from its two programs.

Each is the function of a `Kernel`, so it runs once, to be recorded.
"""

from collections.abc import Sequence
from typing import Any

from ...compiler.derivatives import Split, adjoint, jet
from ...compiler.jet_rules import plus
from ...compiler.kernel import Group
from ...compiler.program import Program
from ...core.trees import tensors
from ..recording.step import RecordedStep


class StepFunctions:
    def __init__(self, step: RecordedStep, simulator: Program, fused: bool) -> None:
        self.policy = Split(step.policy.program, saves=True)
        self.observe = step.observe.program
        # Once fused, a simulator's many small results cost less to compute again than to keep.
        self.simulator = Split(simulator, saves=not fused)
        carry, dist_params = step.simulator.result[0], step.policy.result[0]
        self.learned = [part.requires_grad for part in dist_params]
        self.seen = slice(len(tensors(carry.state)), len(tensors(carry)) - 1)

    def value(self, *groups: Any) -> Sequence[Group]:
        carry, memory, noise, weights, constants = groups
        decided, by_policy = self.policy.forward([*carry[self.seen], *memory], weights)
        dist_params, memory = self._parted(decided)
        moved, by_simulator = self.simulator.forward([*carry, *dist_params], [*noise, *constants])
        return moved[:-2], memory, dist_params, moved[-2:], by_policy, by_simulator

    def adjoint(self, *groups: Any) -> Sequence[Group]:
        """Back through the later step's policy and this step's simulator."""
        carry, memory, dist_params, later, by_policy, here, by_simulator, *rest = groups
        own, *fixed = rest
        carry, memory = self.policy_adjoint(carry, memory, dist_params, later, by_policy, *fixed)
        carry, dist_params = self.simulator_adjoint(carry, here, by_simulator, own, *fixed)
        return carry, memory, dist_params

    def policy_adjoint(self, *groups: Any) -> Sequence[Group]:
        carry, memory, dist_params, inputs, saved, weights, _ = groups
        through = self.policy.backward(inputs, weights, saved, [*dist_params, *memory])
        edge = len(inputs) - len(memory)
        carry[self.seen] = map(plus, carry[self.seen], through[:edge])
        return carry, through[edge:]

    def simulator_adjoint(self, *groups: Any) -> Sequence[Group]:
        carry, here, saved, (noise, reward), _, constants = groups
        found = self.simulator.backward(here, [noise, *constants], saved, [*carry, None, reward])
        parts = zip(found[len(carry) :], self.learned, strict=True)
        return found[: len(carry)], [x if learned else None for x, learned in parts]

    def observe_adjoint(self, *groups: Any) -> Sequence[Group]:
        """The state's whole cotangent, from its own and its observation's."""
        carry, state, constants = groups
        through = adjoint(self.observe, state, constants, carry[self.seen])
        return [list(map(plus, carry[: len(state)], through))]

    def jet(self, *groups: Any) -> Sequence[Group]:
        """The carry and the memory each come as values and two derivatives."""
        *jets, noise, weights, constants, direction = groups
        carries, memories = jets[:3], jets[3:]
        orders = zip(carries, memories, [weights, direction, [None] * len(direction)], strict=True)
        decided = jet(
            self.policy.program,
            *([*carry[self.seen], *memory, *own] for carry, memory, own in orders),
        )
        orders_of_params, following = zip(*map(self._parted, decided), strict=True)
        orders = zip(carries, orders_of_params, [[*noise, *constants], [], []], strict=True)
        moved = jet(
            self.simulator.program,
            *([*carry, *dist_params, *rest] for carry, dist_params, rest in orders),
        )
        rewards = [x[-1] for x in moved[1:]]
        return *(x[:-2] for x in moved), *following, orders_of_params[0], moved[0][-2:], rewards

    def _parted(self, decided: Group) -> tuple[Group, Group]:
        return decided[: len(self.learned)], decided[len(self.learned) :]
