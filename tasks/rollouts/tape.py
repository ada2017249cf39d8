"""What a rollout leaves behind: a `Trace` with its graph, or a `Tape` of plain tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Protocol

import torch
from torch import Tensor

from .families import Family, Head
from .graphs import has_custom_backward
from .trees import Tree, choose, each, tensors

Mix = Callable[[int, int, Tensor], Tensor]
"""From a step, a part of its head and the gradient there, to what flows on backward instead."""


@dataclass(frozen=True)
class Tape:
    """Every tensor is [trajectory, step, ...]."""

    family: Family
    observations: Tree
    memories: Tree
    heads: Head
    samples: Tensor
    noise: Tensor
    alive: Tensor
    """Whether the step counts."""
    costs: Tensor
    """Discounted negative rewards in float64, and 0 after the end."""
    learned_memory: bool
    """Whether the policy's first memory depends on its parameters."""

    def __len__(self) -> int:
        return len(self.alive)

    def __getitem__(self, rows: slice) -> "Tape":
        return self._combine(lambda x: x[rows])

    @cached_property
    def loss(self) -> Tensor:
        return self.costs.sum(1)

    @cached_property
    def score(self) -> Head:
        parts = self.family.base.score(self.heads, self.samples, self.noise)
        return tuple(choose(self.alive, part, 0.0) for part in parts)

    @staticmethod
    def join(tapes: Sequence["Tape"]) -> "Tape":
        return tapes[0]._combine(lambda *xs: torch.cat(xs), *tapes[1:]) if tapes[1:] else tapes[0]

    def _combine(self, function: Callable[..., Tensor], *others: "Tape") -> "Tape":
        names = ("observations", "memories", "heads", "samples", "noise", "alive", "costs")
        columns = {name: [getattr(tape, name) for tape in (self, *others)] for name in names}
        return replace(self, **{name: each(function, *trees) for name, trees in columns.items()})


class Rollout(Protocol):
    """A `Trace`, or its like from a recorded step."""

    @property
    def costs(self) -> Tensor: ...

    @property
    def loss(self) -> Tensor: ...

    @property
    def custom_backward(self) -> bool: ...

    def tape(self) -> Tape: ...

    def head_gradients(self, *, keep_graph: bool = False, mix: Mix | None = None) -> Head | None:
        """The one backward pass: each loss's gradient in each head, or None if it has none."""


@dataclass
class Trace:
    """One entry a step in each list."""

    noise: Tensor
    weights: Tensor
    """The factor from each step's reward to its cost."""
    family: Family = field(init=False)
    observations: list[Tree] = field(default_factory=list)
    memories: list[Tree] = field(default_factory=list)
    heads: list[Head] = field(default_factory=list)
    samples: list[Tensor] = field(default_factory=list)
    alive: list[Tensor] = field(default_factory=list)
    rewards: list[Tensor] = field(default_factory=list)

    @property
    def costs(self) -> Tensor:
        return costs_of(stack_steps(self.rewards), stack_steps(self.alive), self.weights)

    @cached_property
    def loss(self) -> Tensor:
        return self.costs.sum(1)

    @property
    def custom_backward(self) -> bool:
        return has_custom_backward([self.loss])

    def head_gradients(self, *, keep_graph: bool = False, mix: Mix | None = None) -> Head | None:
        """Trajectories are independent, so the gradient of their sum holds each one's own."""
        for t, head in enumerate(self.heads):
            for k, part in enumerate(head):
                if mix and part.requires_grad:
                    part.register_hook(partial(mix, t, k))
        parts = [part for head in self.heads for part in head if part.requires_grad]
        if not parts or not self.loss.requires_grad:
            return None
        found = torch.autograd.grad(self.loss.sum(), parts, None, keep_graph, allow_unused=True)
        if all(gradient is None for gradient in found):
            return None
        known = {id(x): g for x, g in zip(parts, found, strict=True) if g is not None}
        gradients: Head = stack_steps(
            [
                tuple(known[id(x)] if id(x) in known else torch.zeros_like(x) for x in head)
                for head in self.heads
            ]
        )
        return gradients

    @torch.no_grad()
    def tape(self) -> Tape:
        return Tape(
            self.family,
            stack_steps(self.observations),
            stack_steps(self.memories),
            stack_steps(self.heads),
            stack_steps(self.samples),
            self.noise.transpose(0, 1),
            stack_steps(self.alive),
            self.costs.detach(),
            any(x.requires_grad for x in tensors(self.memories[0])),
        )


def costs_of(rewards: Tensor, alive: Tensor, weights: Tensor) -> Tensor:
    return torch.where(alive, rewards.double() * weights, 0.0)


def stack_steps(steps: Sequence[Tree]) -> Tree:
    return each(lambda *xs: torch.stack(xs).transpose(0, 1), *steps)
