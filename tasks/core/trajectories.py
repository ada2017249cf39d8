"""What a rollout leaves behind: a `Trace` with its graph, or a `Tape` of plain tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Protocol

import torch
from torch import Tensor

from .autograd import has_custom_backward
from .custom_distributions import Reparameterized, ScoreOnly
from .distributions import ActionDistribution, DistParams
from .step import Carry
from .trees import Tree, choose, tensors, tree_map

Mix = Callable[[int, int, Tensor], Tensor]
"""From a step, a part of its head and the gradient there, to what flows on backward instead."""


@dataclass(frozen=True)
class Trajectories:
    """Every tensor is [trajectory, step, ...]."""

    distribution: ActionDistribution
    observations: Tree
    memories: Tree
    heads: DistParams
    samples: Tensor
    noise: Tensor
    alive: Tensor
    """Whether the step counts."""
    costs: Tensor
    """Discounted negative rewards in float64, and 0 after the end."""
    learned_memory: bool
    """Whether the policy's first memory depends on its parameters."""
    own_score: DistParams = ()
    """The score, where only each step's own distribution can give it."""

    def __len__(self) -> int:
        return len(self.alive)

    def __getitem__(self, rows: slice) -> "Trajectories":
        return self._combine(lambda x: x[rows])

    @property
    def inputs(self) -> Tree:
        """What a replay of the policy needs. A score-only head is of the sample that was drawn."""
        drawn = (self.samples,) if isinstance(self.distribution.base, ScoreOnly) else ()
        return self.observations, self.memories, drawn

    @cached_property
    def loss(self) -> Tensor:
        return self.costs.sum(1)

    @cached_property
    def score(self) -> DistParams:
        parts = self.own_score or self.distribution.base.score(self.heads, self.samples, self.noise)
        return tuple(choose(self.alive, part, 0.0) for part in parts)

    @staticmethod
    def join(batches: Sequence["Trajectories"]) -> "Trajectories":
        return (
            batches[0]._combine(lambda *xs: torch.cat(xs), *batches[1:])
            if batches[1:]
            else batches[0]
        )

    def _combine(self, function: Callable[..., Tensor], *others: "Trajectories") -> "Trajectories":
        names: tuple[str, ...] = (
            "observations",
            "memories",
            "heads",
            "samples",
            "noise",
            "alive",
            "costs",
        )
        names += ("own_score",)
        columns = {
            name: [getattr(trajectories, name) for trajectories in (self, *others)]
            for name in names
        }
        return replace(
            self, **{name: tree_map(function, *trees) for name, trees in columns.items()}
        )


class Rollout(Protocol):
    """A `Trace`, or its like from a recorded step."""

    @property
    def costs(self) -> Tensor: ...

    @property
    def loss(self) -> Tensor: ...

    @property
    def custom_backward(self) -> bool: ...

    def trajectories(self) -> Trajectories: ...

    def head_gradients(
        self, *, keep_graph: bool = False, mix: Mix | None = None
    ) -> DistParams | None:
        """The one backward pass: each loss's gradient in each head, or None if it has none."""


@dataclass
class AutogradRollout:
    """One entry a step in each list."""

    noise: Tensor
    weights: Tensor
    """The factor from each step's reward to its cost."""
    distributions: list[ActionDistribution] = field(default_factory=list)
    moments: list[Carry] = field(default_factory=list)
    memories: list[Tree] = field(default_factory=list)
    heads: list[DistParams] = field(default_factory=list)
    samples: list[Tensor] = field(default_factory=list)
    alive: list[Tensor] = field(default_factory=list)
    rewards: list[Tensor] = field(default_factory=list)

    @property
    def distribution(self) -> ActionDistribution:
        return self.distributions[0]

    @property
    def costs(self) -> Tensor:
        return costs_of(stack_steps(self.rewards), stack_steps(self.alive), self.weights)

    @cached_property
    def loss(self) -> Tensor:
        return self.costs.sum(1)

    @property
    def custom_backward(self) -> bool:
        return has_custom_backward([self.loss])

    def head_gradients(
        self, *, keep_graph: bool = False, mix: Mix | None = None
    ) -> DistParams | None:
        """Trajectories are independent, so the gradient of their sum holds each one's own."""
        for t, params in enumerate(self.heads):
            for k, part in enumerate(params):
                if mix and part.requires_grad:
                    part.register_hook(partial(mix, t, k))
        parts = [part for params in self.heads for part in params if part.requires_grad]
        if not parts or not self.loss.requires_grad:
            return None
        found = torch.autograd.grad(self.loss.sum(), parts, None, keep_graph, allow_unused=True)
        if all(gradient is None for gradient in found):
            return None
        known = {id(x): g for x, g in zip(parts, found, strict=True) if g is not None}
        gradients: DistParams = stack_steps(
            [
                tuple(known[id(x)] if id(x) in known else torch.zeros_like(x) for x in params)
                for params in self.heads
            ]
        )
        return gradients

    @torch.no_grad()
    def trajectories(self) -> Trajectories:
        steps = zip(self.distributions, self.heads, self.samples, self.noise, strict=True)
        own = isinstance(self.distribution.base, Reparameterized)
        return Trajectories(
            self.distribution,
            stack_steps([now.observation for now in self.moments]),
            stack_steps(self.memories),
            stack_steps(self.heads),
            stack_steps(self.samples),
            self.noise.transpose(0, 1),
            stack_steps(self.alive),
            self.costs.detach(),
            any(x.requires_grad for x in tensors(self.memories[0])),
            stack_steps([distribution.base.score(*step) for distribution, *step in steps])
            if own
            else (),
        )


def costs_of(rewards: Tensor, alive: Tensor, weights: Tensor) -> Tensor:
    return torch.where(alive, rewards.double() * weights, 0.0)


def stack_steps(steps: Sequence[Tree]) -> Tree:
    return tree_map(lambda *xs: torch.stack(xs).transpose(0, 1), *steps)
