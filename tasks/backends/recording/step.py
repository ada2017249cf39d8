"""The policy's and the simulator's half of a step, recorded from the user's code."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...compiler.recorder import record
from ...core.autograd import has_custom_backward
from ...core.distributions import DistParams
from ...core.precision import Precision, coarsest
from ...core.step import Carry, Plan, Start, Stepper
from ...core.torch_private import pytree_leaves
from ...core.trees import Tree, refilled, tensors
from ...spec.errors import UnsupportedError
from ...tools.precision import PrecisionWatch


class Recording:
    """One call of a function from trees to trees.

    The program takes the trees' tensors, then `weights`, then `constants`.
    """

    def __init__(self, function: Callable[..., Tree], trees: Tree, weights: list[Tensor]) -> None:
        # Copies, since one tensor may be both the state and the observation.
        leaves = [x.detach().clone(memory_format=torch.contiguous_format) for x in _flatten(trees)]
        # Autograd would raise for a write into a leaf, before the recorder could decline it.
        leaves = [x.requires_grad_(x.is_floating_point()).clone() for x in leaves]

        def flat() -> list[Tensor]:
            self.result = function(*refilled(trees, leaves))
            return _flatten(self.result)

        with PrecisionWatch(leaves + weights) as watch:
            self.program, constants = record(flat, leaves + weights, user_code=True)
        self.dtypes = watch.dtypes
        self.sources = set(map(id, constants))
        self.learned = tuple(k for k, x in enumerate(constants) if isinstance(x, nn.Parameter))
        """The constants that training is likely to change, such as a critic's weights."""
        # Copies, since the next `init` may write into them.
        self.constants = [x.detach().clone() for x in constants]
        if has_custom_backward(tensors(self.result)):
            raise UnsupportedError("the step has a hand-written backward")


class RecordedStep:
    """The first step's programs. `verify` shows that later steps run the same ones.

    `policy` maps (observation, memory) to (dist_params, memory). `simulator` maps (carry,
    dist_params, noise) to (carry, sample, reward). `last` does so for the last step. `observe`
    maps a state to its observation, for rules that need the state's whole cotangent.
    """

    def __init__(self, stepper: Stepper, start: Start) -> None:
        weights = list(stepper.actor.weights.values())
        carry, memory = start.begin(stepper.actor)
        self.policy = Recording(
            partial(self._decide, stepper), (carry.observation, memory), weights
        )
        arguments = carry, self.policy.result[0], start.noise[0]
        self.simulator = self.last = Recording(partial(self._advance, stepper), arguments, [])
        self.observe = Recording(stepper.adapter.env.observe, (carry.state,), [])
        self.recordings = [self.policy, self.simulator]
        if stepper.value is not None:
            self.last = Recording(partial(self._advance, stepper, valued=True), arguments, [])
            self.recordings.append(self.last)
        if not self.last.sources.isdisjoint(map(id, weights)):
            raise UnsupportedError("the simulator reads the policy's weights")
        self.key: Hashable = tuple(x.program.key for x in (*self.recordings, self.observe))
        self.copies_weights = not self.last.sources.isdisjoint(map(id, stepper.held.held.values()))
        """Whether the value function shares weights with the policy, which are then constants."""

    @property
    def precision(self) -> Precision:
        everywhere = (dtype for recording in self.recordings for dtype in recording.dtypes)
        return Precision(coarsest(*self.policy.dtypes), coarsest(*everywhere))

    def _decide(self, stepper: Stepper, observation: Tree, memory: Tree) -> tuple[DistParams, Tree]:
        rows = len(tensors(observation)[0])
        self.distribution, dist_params, memory = stepper.actor.forward(observation, memory, rows)
        if any(map(_holds_tensors, self.distribution.transforms)):
            raise UnsupportedError("a transform of the policy's distribution holds tensors")
        return dist_params, memory

    def _advance(
        self,
        stepper: Stepper,
        carry: Carry,
        dist_params: DistParams,
        noise: Tensor,
        valued: bool = False,
    ) -> Tree:
        plan = Plan(self.distribution, noisy=True, masked=True, valued=valued)
        return stepper.advance(plan, carry, dist_params, noise)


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
