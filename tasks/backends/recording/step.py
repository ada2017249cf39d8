"""The policy's and the simulator's half of a step, recorded from the user's code."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...compiler.jet_rules import CONSTANT
from ...compiler.program import Operation, Program, Slot
from ...compiler.recorder import record
from ...core.autograd import has_custom_backward
from ...core.distributions import DistParams
from ...core.precision import Precision, coarsest
from ...core.step import Carry, Plan, Start, Stepper
from ...core.torch_private import pytree_leaves, writes_in_place
from ...core.trees import Tree, refilled, tensors
from ...spec.errors import UnsupportedError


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

        torch.clear_autocast_cache()  # A cast that was made earlier would go unseen.
        self.program, constants = record(flat, leaves + weights, user_code=True)
        self.dtypes = _moving_dtypes(self.program, len(leaves + weights))
        self.sources = set(map(id, constants))
        self.learned = tuple(k for k, x in enumerate(constants) if isinstance(x, nn.Parameter))
        """The constants that training is likely to change, such as a critic's weights."""
        # Copies, since the next `init` may write into them.
        self.constants = [x.detach().clone() for x in constants]
        if has_custom_backward(tensors(self.result)):
            raise UnsupportedError("the step has a hand-written backward")
        # A long step's graph is large, and nothing more is asked of it.
        bare = [x.detach().requires_grad_(x.requires_grad) for x in _flatten(self.result)]
        self.result = refilled(self.result, bare)

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        outputs: Sequence[Tensor] = self.program.module(*inputs, *self.constants)
        return outputs

    def first_change(self, other: "Recording") -> Operation | None:
        """The first of the other's operations that differs, or reads a constant that does."""
        names = other.program.arguments[len(other.program.arguments) - len(other.constants) :]
        constants = zip(names, self.constants, other.constants, strict=False)
        changed = {name for name, x, y in constants if not x.equal(y)}
        pairs = zip(self.program.operations, other.program.operations, strict=False)
        return next((y for x, y in pairs if [*x] != [*y] or changed.intersection(y.reads)), None)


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
        programs = [x.program for x in (*self.recordings, self.observe)]
        self.key: Hashable = tuple(x.key for x in programs)
        self.outline: Hashable = tuple(x.outline for x in programs)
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


def _moving_dtypes(program: Program, inputs: int) -> set[torch.dtype]:
    """The floating-point types of the leading arguments, and of all that is computed from them."""

    def floats(slots: Iterable[Slot]) -> list[Slot]:
        return [
            x for x in slots if (y := program.layouts[x].dtype).is_floating_point or y.is_complex
        ]

    moving, bases = set(floats(program.arguments[:inputs])), dict[Slot, Slot]()
    for step in program.operations:
        # Values are followed by their memory, which covers views and writes in place.
        read = [bases.get(x, x) for x in step.reads]
        if step.func.is_view or writes_in_place(step.func):
            bases |= dict.fromkeys(step.makes, read[-1 if "out" in step.kwargs else 0])
        computes = not step.func.is_view and step.func.overloadpacket.__name__ not in CONSTANT
        if computes and not moving.isdisjoint(read):
            moving.update([bases.get(x, x) for x in floats(step.makes)])
    return {program.layouts[x].dtype for x in moving}


def _flatten(tree: Tree) -> list[Tensor]:
    for leaf in pytree_leaves(tree):
        if not isinstance(leaf, Tensor | None):
            raise UnsupportedError(
                f"the state holds a Python {type(leaf).__name__}. If it changes, make it a tensor "
                "with a row for each trajectory, and otherwise keep it on the simulator"
            )
    return tensors(tree)


def _holds_tensors(transform: Any) -> bool:
    return bool(tensors(vars(transform))) or any(
        map(_holds_tensors, getattr(transform, "parts", ()))
    )
