"""The terminal value of a JAX rollout. It is due once in each trajectory, so torch computes it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...adapters.jax_policy import JaxPolicy
from ...compiler.precision_watch import PrecisionWatch
from ...core.autograd import has_custom_backward, pull_back
from ...core.problem import Problem
from ...core.trees import Tree, choose, floats, tree_map
from ...spec.errors import UnsupportedError


class TerminalValue:
    """`reward` is what it adds to each trajectory's last reward, which is 0 unless it is `due`."""

    @torch.enable_grad()
    def __init__(self, problem: Problem, observation: Tree, due: Tensor) -> None:
        assert problem.value is not None
        self.due = due
        seen = tree_map(lambda x: x.detach().requires_grad_(x.is_floating_point()), observation)
        self.leaves = floats(seen)
        with (
            problem.actor.snapshots.watching(problem.value),
            problem.stepper.held,
            PrecisionWatch(self.leaves) as watch,
        ):
            value = problem.value(tree_map(Tensor.clone, seen))
        self.dtype = watch.dtype
        self.reward = problem.settings.discount * torch.where(due, value.reshape(due.shape), 0.0)
        in_jax = isinstance(problem.value, JaxPolicy)
        self.custom_backward = not in_jax and has_custom_backward([self.reward])

    @torch.enable_grad()
    def cotangent(self, weights: Tensor) -> list[Tensor]:
        """Of the observation's floats, from each `reward`'s."""
        return self._due(pull_back([self.reward], [weights.to(self.reward)], self.leaves))

    @torch.enable_grad()
    def jet(self, first: Sequence[Tensor], second: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """The two derivatives of `reward`, from those of the observation's floats."""
        if self.custom_backward:
            raise UnsupportedError("the value function has a hand-written backward")
        if not self.reward.requires_grad:
            return torch.zeros_like(self.reward), torch.zeros_like(self.reward)
        gradient = torch.autograd.grad(
            self.reward.sum(), self.leaves, create_graph=True, materialize_grads=True
        )
        bend = pull_back(gradient, first, self.leaves)
        return self._dot(gradient, first), self._dot(gradient, second) + self._dot(bend, first)

    def _due(self, parts: Sequence[Tensor | None]) -> list[Tensor]:
        pairs = zip(parts, self.leaves, strict=True)
        return [torch.zeros_like(y) if x is None else choose(self.due, x, 0.0) for x, y in pairs]

    def _dot(self, left: Sequence[Tensor | None], right: Sequence[Tensor]) -> Tensor:
        pairs = zip(self._due(left), self._due(right), strict=True)
        return torch.stack([(x * y).reshape(len(x), -1).sum(1) for x, y in pairs]).sum(0).detach()
