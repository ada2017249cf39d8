"""A simulation's two functions of a step, replaced by kernels."""

from collections.abc import Callable
from itertools import islice
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils._pytree import TreeSpec, tree_flatten

from ..fallback import UnsupportedError
from ..rollouts.actor import Decision
from ..rollouts.families import Head
from ..rollouts.graphs import has_custom_backward
from ..rollouts.randomness import Draw, global_state
from ..rollouts.step import Moment, Plan
from ..rollouts.trees import Tree, refilled, tensors
from .kernel import Kernel
from .program import record

if TYPE_CHECKING:
    from ..rollouts.simulation import Simulation

# How far to look into an environment for state of its own.
DEEPEST, WIDEST = 3, 8


class _Recording:
    """One call of a function from trees to trees."""

    def __init__(self, function: Callable[..., Tree], trees: Tree, weights: list[Tensor]) -> None:
        leaves, self.takes = _flatten(trees)
        # Copies, since one tensor may be both the state and the observation.
        leaves = [x.detach().clone(memory_format=torch.contiguous_format) for x in leaves]
        leaves = [x.requires_grad_(x.is_floating_point()) for x in leaves]

        def flat() -> list[Tensor]:
            self.result = function(*refilled(trees, leaves))
            return _flatten(self.result)[0]

        self.inputs, self.weights = leaves + weights, weights
        self.program, self.constants = record(flat, self.inputs, user_code=True)
        if has_custom_backward(tensors(self.result)):
            raise UnsupportedError("it has a hand-written backward")

    def same_as(self, other: "_Recording") -> bool:
        return (
            (self.program.text, self.takes) == (other.program.text, other.takes)
            and [(x.shape, x.dtype) for x in self.inputs]
            == [(x.shape, x.dtype) for x in other.inputs]
            and all(
                x is y or x.equal(y) for x, y in zip(self.constants, other.constants, strict=True)
            )
        )

    def kernel(self, compile: bool) -> Kernel:
        return Kernel(
            self.program, self.inputs, self.constants, weights=len(self.weights), compile=compile
        )


class KernelStepper:
    """Raises `UnsupportedError` at any sign that steps may run different programs."""

    def __init__(self, simulation: "Simulation", draw: Draw, compile: bool) -> None:
        if simulation.world.fixed_size:
            raise UnsupportedError("the environment is stateful")
        self.plain, actor = simulation.stepper, simulation.actor
        self.weights: list[Tensor] = list(actor.weights.values())
        start = simulation.start(draw)
        memory = actor.initial_memory(draw.count) if start.memory is None else start.memory
        now = Moment(start.state, start.observation, start.noise.new_ones(draw.count).bool())
        # One plain step first, for code that fills a cache when it is first called.
        self._advance(now, self._decide(now.observation, memory)[0], start.noise[0])
        owners = [simulation.world.env, *actor.policy.modules()]
        before = [*map(_mark, owners)], global_state(actor.device)

        steps = []
        for noise in start.noise[:2]:
            decision = _Recording(self._decide, (now.observation, memory), self.weights)
            head, memory = decision.result
            step = _Recording(self._advance, (now, head, noise), [])
            now = step.result[0]
            steps.append((decision, step))
        if ([*map(_mark, owners)], global_state(actor.device)) != before:
            raise UnsupportedError("a step changes Python state or draws random numbers")
        if not all(first.same_as(second) for first, second in zip(*steps, strict=True)):
            raise UnsupportedError("the first two steps run different operations")
        self.gives = decision.result, step.result
        self.kernels = decision.kernel(compile), step.kernel(compile)

    @property
    def failure(self) -> str:
        return self.kernels[0].failure or self.kernels[1].failure

    def begin(self) -> bool:
        # Which calls are compiled must not depend on what ran before, or rounding would.
        for kernel in self.kernels:
            kernel.previous = None
        return True

    def decide(self, observation: Tree, memory: Tree, rows: int) -> Decision:
        outputs = self.kernels[0](*tensors((observation, memory)), *self.weights)
        head, memory = refilled(self.gives[0], outputs)
        return self.family, head, memory

    def advance(
        self, plan: Plan, now: Moment, head: Head, noise: Tensor
    ) -> tuple[Moment, Tensor, Tensor]:
        if plan.valued or not plan.noisy:
            return self.plain.advance(plan, now, head, noise)
        outputs = self.kernels[1](*tensors((now, head, noise)))
        return refilled(self.gives[1], outputs)  # type: ignore[no-any-return]

    def _decide(self, observation: Tree, memory: Tree) -> tuple[Head, Tree]:
        rows = len(tensors(observation)[0])
        self.family, head, memory = self.plain.decide(observation, memory, rows)
        if any(map(_holds_tensors, self.family.transforms)):
            raise UnsupportedError("a transform of the policy's distribution holds tensors")
        return head, memory

    def _advance(self, now: Moment, head: Head, noise: Tensor) -> Tree:
        plan = Plan(self.family, noisy=True, masked=True, valued=False)
        return self.plain.advance(plan, now, head, noise)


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


def _mark(x: Any, depth: int = DEEPEST) -> Any:
    """Enough of an object to notice a counter, a cache or a log in it, or in one that it wraps."""
    if isinstance(x, bool | int | float | str):
        return repr(x)
    if isinstance(x, dict | list | set):
        items = x.values() if isinstance(x, dict) else x
        return len(x), [_mark(item, depth - 1) for item in islice(items, WIDEST if depth else 0)]
    if depth and hasattr(x, "__dict__") and not isinstance(x, type | ModuleType):
        return id(x), [_mark(item, depth - 1) for item in vars(x).values()]
    return id(x)
