"""What a rollout leaves behind, as plain tensors with no autograd graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor

from .custom_distributions import ScoreOnly
from .distributions import ActionDistribution, DistParams
from .trees import Tree, choose, tree_map

_BY_TRAJECTORY = (
    *("observations", "dist_params", "samples", "noise", "alive", "costs"),
    *("memories", "own_score", "ends", "values", "direct"),
)


class CompiledPolicy(Protocol):
    """A backend's own form of the policy. `inputs` are the tensors of `policy_inputs`. A
    method that computes may raise `UnsupportedError`, and the policy itself then runs."""

    def for_rows(self, rows: range) -> "CompiledPolicy":
        """For the inputs of these trajectories only."""

    def outputs(self, inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> DistParams:
        """What these weights make of the same observations, from the same first memory."""

    def gradients(
        self,
        inputs: Sequence[Tensor],
        weights: Sequence[Tensor],
        cotangents: Sequence[DistParams],
        out: Tensor,
    ) -> None:
        """Fill `out`, which is [cotangent, trajectory, parameter]."""


@dataclass(frozen=True)
class Trajectories:
    """A batch of trajectories. Every tensor is [trajectory, step, ...]."""

    distribution: ActionDistribution
    observations: Tree
    dist_params: DistParams
    """The parameters of each step's action distribution: (mean,) or (mean, std) if Gaussian."""
    samples: Tensor
    """Drawn from that distribution, before any squash."""
    noise: Tensor
    """The standard normal numbers behind a Gaussian's samples."""
    alive: Tensor
    """Whether the step counts, which it does up to and including an episode's last."""
    costs: Tensor
    """Discounted negative rewards in float64, terminal values included, and 0 after the end."""
    memories: Tree = ()
    """What a recurrent policy remembered before each step."""
    learned_memory: bool = False
    """Whether the policy's first memory depends on its parameters."""
    own_score: DistParams = ()
    """The score, where only each step's own distribution object can give it."""
    compiled_policy: CompiledPolicy | None = None

    ends: Tensor | None = None
    """In a `Window`, where an episode ends. The row goes on into the next one, with the discount
    and the policy's memory restarted. Elsewhere a row is one episode, and this is None."""
    values: Tensor | None = None
    """In a `Window` with a critic, the cost that it expects from each step on: negated, and
    discounted like that step's reward. It is NaN at an episode's first step, if not known there."""
    direct: DistParams = ()
    """The loss's own derivative in `dist_params` at fixed samples, as from an entropy bonus.
    It is added to every estimator's cotangent, so no estimator includes it."""

    def __len__(self) -> int:
        return len(self.alive)

    def __getitem__(self, rows: slice) -> "Trajectories":
        if (chosen := range(len(self))[rows]) == range(len(self)):
            return self
        policy = self.compiled_policy and self.compiled_policy.for_rows(chosen)
        return self._combine(lambda x: x[rows], compiled_policy=policy)

    def where(self, kept: Tensor) -> "Trajectories":
        """The trajectories that this mask keeps."""
        return self._combine(lambda x: x[kept], compiled_policy=None)

    @property
    def horizon(self) -> int:
        return self.alive.shape[1]

    @property
    def policy_inputs(self) -> Tree:
        """What running the policy again needs. A score-only distribution needs its samples."""
        drawn = (self.samples,) if isinstance(self.distribution.base, ScoreOnly) else ()
        return self.observations, self.memories, drawn, self.ends

    @cached_property
    def loss(self) -> Tensor:
        return self.costs.sum(1)

    @cached_property
    def score(self) -> DistParams:
        """The gradient of each sample's log-probability in `dist_params`."""
        base = self.distribution.base
        return self.masked(self.own_score or base.score(self.dist_params, self.samples, self.noise))

    def masked(self, parts: DistParams) -> DistParams:
        """With 0 at the steps that do not count."""
        return tuple(choose(self.alive, part, 0.0) for part in parts)

    def require_positive_std(self) -> None:
        """Otherwise the score would come out finite but wrong."""
        if self.distribution.gaussian and len(self.dist_params) == 2:
            std = self.dist_params[1][self.alive]
            if (std < 0).any() or (std == 0).all():
                least = std.nan_to_num().min().item()
                raise ValueError(
                    f"the policy's std must be positive, found {least:.3g}; "
                    "if this is a log-std, return its exp()"
                )

    @staticmethod
    def join(parts: Sequence["Trajectories"]) -> "Trajectories":
        return parts[0]._combine(lambda *xs: torch.cat(xs), *parts[1:]) if parts[1:] else parts[0]

    def _combine(
        self, function: Callable[..., Tensor], *others: "Trajectories", **changes: Any
    ) -> "Trajectories":
        trees = {name: [getattr(x, name) for x in (self, *others)] for name in _BY_TRAJECTORY}
        changes |= {name: tree_map(function, *xs) for name, xs in trees.items()}
        return replace(self, **changes)


def costs_of(rewards: Tensor, alive: Tensor, cost_weights: Tensor) -> Tensor:
    return torch.where(alive, rewards.double() * cost_weights, 0.0)


def by_block(x: Tensor, blocks: int) -> Tensor:
    """From [trajectory, ...] to [block, trajectory, ...]."""
    return torch.unflatten(x, 0, (blocks, -1))


def to_go(x: Tensor, steps: int, ends: Tensor | None = None) -> Tensor:
    """The sum from each step to its episode's end, along the dimension `steps`."""
    if ends is None:
        return x.flip(steps).cumsum(steps).flip(steps)
    sums = [torch.zeros_like(x.select(steps, 0))]
    for own, ended in zip(x.unbind(steps)[::-1], ends.unbind(steps)[::-1], strict=True):
        sums.append(own + torch.where(ended, 0.0, sums[-1]))
    return torch.stack(sums[:0:-1], steps)


def stack_steps(steps: Sequence[Tree]) -> Tree:
    """From one tree a step to a tree of [trajectory, step, ...]."""
    return tree_map(lambda *xs: torch.stack(xs).transpose(0, 1), *steps)
