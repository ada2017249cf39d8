"""The policy's and the simulator's half of a step, recorded from the user's code."""

from collections.abc import Callable, Hashable
from contextlib import closing
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import TreeSpec, tree_flatten

from ..fallback import UnsupportedError
from ..rollouts.families import Head
from ..rollouts.graphs import has_custom_backward
from ..rollouts.step import Moment, Plan, Start, Stepper
from ..rollouts.trees import Tree, refilled, tensors
from ..taylor.mode import without_dynamo
from .program import Program
from .recorder import record
from .watch import Watch


class Recording:
    """One call of a function from trees to trees."""

    def __init__(self, function: Callable[..., Tree], trees: Tree, weights: list[Tensor]) -> None:
        leaves, self.takes = _flatten(trees)
        # Copies, since one tensor may be both the state and the observation.
        leaves = [x.detach().clone(memory_format=torch.contiguous_format) for x in leaves]
        leaves = [x.requires_grad_(x.is_floating_point()) for x in leaves]

        def flat() -> list[Tensor]:
            self.result = function(*refilled(trees, leaves))
            return _flatten(self.result)[0]

        self.inputs = leaves + weights
        self.program, constants = record(flat, self.inputs, user_code=True)
        self.sources = set(map(id, constants))
        # Copies, since the next `init` may write into them.
        self.constants = [x.detach().clone() for x in constants]
        if has_custom_backward(tensors(self.result)):
            raise UnsupportedError("it has a hand-written backward")

    @torch.no_grad()
    def require_replay(self, program: Program) -> None:
        """An equal program must give the same results, or some work escaped the recording."""
        pairs = zip(
            program.module(*self.inputs, *self.constants), _flatten(self.result)[0], strict=True
        )
        if not all(torch.allclose(a, b, equal_nan=True) for a, b in pairs):
            raise UnsupportedError("it computes something outside torch")

    def same_as(self, other: "Recording") -> bool:
        return (self.program.key, self.takes) == (other.program.key, other.takes) and all(
            x.equal(y) for x, y in zip(self.constants, other.constants, strict=True)
        )


class RecordedStep:
    """Raises `UnsupportedError` at any sign that steps may run different programs.

    Code that passed these checks `earlier` is recorded only once more, for its constants.
    """

    def __init__(self, stepper: Stepper, start: Start, earlier: "RecordedStep | None") -> None:
        self.stepper, self.noise = stepper, start.noise
        first = start.begin(stepper.actor)
        if earlier:
            self._record_all(*first)
        self.is_new = not earlier or earlier.key != self.key
        if self.is_new:
            with without_dynamo():
                self._record_with_checks(*first)
        if not self.recordings[-1].sources.isdisjoint(map(id, stepper.actor.weights.values())):
            raise UnsupportedError("the simulator reads the policy's weights")

    def _record_with_checks(self, now: Moment, memory: Tree) -> None:
        actor = self.stepper.actor
        with closing(Watch(actor.device, self.stepper.world.env, *actor.policy.modules())) as watch:
            # One plain step first, for code that fills a cache when it is first called.
            watch.follow(
                lambda: self._advance(now, self._decide(now.observation, memory)[0], self.noise[0])
            )
            before = watch.marks()
            self._record_all(now, memory)
            second = self._record(self.simulator.result[0], self.policy.result[1], self.noise[1])
            if watch.drew or watch.marks() != before:
                raise UnsupportedError("a step changes Python state or draws random numbers")
        if not all(map(Recording.same_as, self.recordings, second)):
            raise UnsupportedError("the first two steps run different operations")

    def _record_all(self, now: Moment, memory: Tree) -> None:
        self.policy, self.simulator = self._record(now, memory, self.noise[0])
        self.recordings = [self.policy, self.simulator]
        # A terminal value gives the last step a program of its own.
        if self.stepper.value is not None:
            arguments = now, self.policy.result[0], self.noise[0]
            self.recordings.append(Recording(partial(self._advance, valued=True), arguments, []))
        self.key: Hashable = tuple(recording.program.key for recording in self.recordings)

    def _record(self, now: Moment, memory: Tree, noise: Tensor) -> tuple[Recording, Recording]:
        weights = list(self.stepper.actor.weights.values())
        policy = Recording(self._decide, (now.observation, memory), weights)
        return policy, Recording(self._advance, (now, policy.result[0], noise), [])

    def _decide(self, observation: Tree, memory: Tree) -> tuple[Head, Tree]:
        rows = len(tensors(observation)[0])
        self.family, head, memory = self.stepper.actor.forward(observation, memory, rows)
        if any(map(_holds_tensors, self.family.transforms)):
            raise UnsupportedError("a transform of the policy's distribution holds tensors")
        return head, memory

    def _advance(self, now: Moment, head: Head, noise: Tensor, valued: bool = False) -> Tree:
        plan = Plan(self.family, noisy=True, masked=True, valued=valued)
        return self.stepper.advance(plan, now, head, noise)


def _flatten(tree: Tree) -> tuple[list[Tensor], TreeSpec]:
    leaves, spec = tree_flatten(tree)
    for leaf in leaves:
        if not isinstance(leaf, Tensor):
            raise UnsupportedError(f"the state holds a {type(leaf).__name__}")
    return leaves, spec


def _holds_tensors(transform: Any) -> bool:
    return bool(tensors(vars(transform))) or any(
        map(_holds_tensors, getattr(transform, "parts", ()))
    )
