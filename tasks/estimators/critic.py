"""The user's value function at every step of a batch, as a cost."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from ..core.autograd import pull_back, with_autograd
from ..core.backward import BackwardRule
from ..core.trajectories import Trajectories, stack_steps
from ..core.trees import Tree, choose, floats, tree_map, with_floats
from ..core.value import Value


@dataclass(frozen=True)
class Critic:
    value: Value
    trajectories: Trajectories
    cost_weights: Tensor
    """[step]: -discount**step."""

    @cached_property
    @torch.no_grad()
    def values(self) -> Tensor:
        """[trajectory, step]: the cost that it expects from each step on, in float64."""
        steps = range(self.trajectories.horizon)
        found = torch.stack([self._cost(t, self._observation(t)) for t in steps], 1)
        return torch.where(self.trajectories.alive, found, 0.0)

    @cached_property
    @torch.enable_grad()
    def slopes(self) -> Tree:
        """The derivatives of `values` in the observations."""
        return stack_steps([self._slope(t) for t in range(self.trajectories.horizon)])

    def _slope(self, step: int) -> Tree:
        seen, alive = self._observation(step), self.trajectories.alive[:, step]
        leaves = [x.requires_grad_() for x in floats(seen)]
        cost = self._cost(step, tree_map(Tensor.clone, seen))
        pairs = zip(pull_back([cost], [torch.ones_like(cost)], leaves), leaves, strict=True)
        return with_floats(
            seen, [torch.zeros_like(y) if x is None else choose(alive, x, 0.0) for x, y in pairs]
        )

    def _observation(self, step: int) -> Tree:
        return tree_map(lambda x: x[:, step].clone(), self.trajectories.observations)

    def _cost(self, step: int, observation: Tree) -> Tensor:
        value: Tensor = with_autograd(self.value, observation)
        return self.cost_weights[step] * value.reshape(len(self.trajectories)).double()


def closed(rule: BackwardRule, critic: Critic | None) -> BackwardRule:
    """The rule, with the critic's derivatives at the ends of its truncated windows."""
    return replace(rule, closing=critic.slopes) if critic and rule.truncate else rule
