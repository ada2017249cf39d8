"""The policy's and the simulator's half of a step, recorded from the user's code."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...compiler.recorder import record
from ...core.autograd import has_custom_backward
from ...core.distributions import DistParams
from ...core.step import Carry, Plan, Start, Stepper
from ...core.torch_private import pytree_leaves
from ...core.trees import Tree, refilled, tensors
from ...spec.errors import UnsupportedError


class Recording:
    """One call of a function from trees to trees."""

    def __init__(self, function: Callable[..., Tree], trees: Tree, weights: list[Tensor]) -> None:
        leaves = _flatten(trees)
        # Copies, since one tensor may be both the state and the observation.
        leaves = [x.detach().clone(memory_format=torch.contiguous_format) for x in leaves]
        leaves = [x.requires_grad_(x.is_floating_point()) for x in leaves]

        def flat() -> list[Tensor]:
            self.result = function(*refilled(trees, leaves))
            return _flatten(self.result)

        self.program, constants = record(flat, leaves + weights, user_code=True)
        self.sources = set(map(id, constants))
        # Copies, since the next `init` may write into them.
        self.constants = [x.detach().clone() for x in constants]
        if has_custom_backward(tensors(self.result)):
            raise UnsupportedError("it has a hand-written backward")


class RecordedStep:
    """The first step's programs. Nothing here shows that later steps run the same ones."""

    def __init__(self, stepper: Stepper, start: Start) -> None:
        self.stepper, weights = stepper, list(stepper.actor.weights.values())
        now, memory = start.begin(stepper.actor)
        self.policy = Recording(self._decide, (now.observation, memory), weights)
        arguments = now, self.policy.result[0], start.noise[0]
        self.simulator = Recording(self._advance, arguments, [])
        self.recordings = [self.policy, self.simulator]
        # A terminal value gives the last step a program of its own.
        if stepper.value is not None:
            self.recordings.append(Recording(partial(self._advance, valued=True), arguments, []))
        self.key: Hashable = tuple(recording.program.key for recording in self.recordings)
        if not self.recordings[-1].sources.isdisjoint(map(id, weights)):
            raise UnsupportedError("the simulator reads the policy's weights")

    def _decide(self, observation: Tree, memory: Tree) -> tuple[DistParams, Tree]:
        rows = len(tensors(observation)[0])
        self.distribution, params, memory = self.stepper.actor.forward(observation, memory, rows)
        if any(map(_holds_tensors, self.distribution.transforms)):
            raise UnsupportedError("a transform of the policy's distribution holds tensors")
        return params, memory

    def _advance(self, now: Carry, params: DistParams, noise: Tensor, valued: bool = False) -> Tree:
        plan = Plan(self.distribution, noisy=True, masked=True, valued=valued)
        return self.stepper.advance(plan, now, params, noise)


def _flatten(tree: Tree) -> list[Tensor]:
    leaves: list[Any] = pytree_leaves(tree)
    for leaf in leaves:
        if not isinstance(leaf, Tensor):
            raise UnsupportedError(f"the state holds a {type(leaf).__name__}")
    return leaves


def _holds_tensors(transform: Any) -> bool:
    return bool(tensors(vars(transform))) or any(
        map(_holds_tensors, getattr(transform, "parts", ()))
    )
