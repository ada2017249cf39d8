"""What an estimator sees of one block of trajectories, or of a bundle of blocks."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from ..core.actor import Actor
from ..core.backward import Adjoint, BackwardRule
from ..core.distributions import DistParams
from ..core.trajectories import Trajectories, by_block, to_go
from ..per_sample.replay import Replay
from ..spec.capabilities import Capabilities
from ..spec.settings import Settings
from .critic import Critic


@dataclass(frozen=True)
class Batch:
    """Cotangents have the form of `trajectories.dist_params`, and are 0 after an episode's end."""

    trajectories: Trajectories
    settings: Settings
    capabilities: Capabilities
    pathwise: DistParams
    """The cotangent of plain backpropagation. Empty if no estimator needs it, or there is none."""
    vjp: Callable[[BackwardRule], Adjoint]
    """Another backward pass through the same trajectories. It may raise `UnsupportedError`."""
    zero_noise_costs: Tensor | None = None
    """The costs of a rollout with no noise, if that is the baseline."""
    critic: Critic | None = None
    """The user's `value`, if there is one."""
    actor: Actor = field(kw_only=True)
    blocks: int = field(default=1, kw_only=True)
    """How many equal blocks the trajectories are. Only built-in estimators get more than one."""

    @cached_property
    def advantages(self) -> Tensor:
        """[trajectory, step]: the cost that an action is credited with, less its baseline."""
        costs, ends = self.trajectories.costs, self.trajectories.ends
        return advantages(costs, self.zero_noise_costs, self.settings, ends, self.blocks)

    @cached_property
    def score(self) -> DistParams:
        """The cotangent of the score estimator."""
        return self.weighted_score(self.advantages)

    @cached_property
    def pathwise_norms(self) -> Tensor:
        """[trajectory]: the norm of each pathwise gradient in the parameters, in float64."""
        trajectories, actor = self.trajectories, self.actor
        cotangent = tuple(map(torch.add, self.pathwise, trajectories.direct)) or self.pathwise
        replay, norms = Replay(actor, trajectories), []
        dtype = torch.promote_types(actor.dtype, torch.float32)
        for rows in replay.chunks():
            shape = 1, rows.stop - rows.start, sum(actor.sizes)
            gradients = torch.empty(shape, dtype=dtype, device=actor.device)
            replay.gradients(rows, [trajectories.masked(cotangent)], gradients)
            norms.append(torch.linalg.vector_norm(gradients[0], dim=1, dtype=torch.float64))
        return torch.cat(norms)

    def weighted_score(self, weights: Tensor) -> DistParams:
        """Each step's gradient of the log-probability, times `weights` [trajectory, step]."""
        return tuple(
            part * weights.to(part.dtype).reshape(weights.shape + (1,) * (part.ndim - 2))
            for part in self.trajectories.score
        )


def advantages(
    costs: Tensor,
    zero_noise_costs: Tensor | None,
    settings: Settings,
    ends: Tensor | None = None,
    blocks: int = 1,
) -> Tensor:
    """What multiplies each step's score: a return, less a baseline that its noise cannot move."""

    def returns(x: Tensor) -> Tensor:
        if settings.reward_to_go:
            return to_go(x, 1, ends)
        if ends is None:
            return x.sum(1, keepdim=True).expand_as(x)
        episode = ends.cumsum(1) - ends.long()
        return torch.zeros_like(x).scatter_add(1, episode, x).gather(1, episode)

    own = returns(costs)
    if zero_noise_costs is not None:
        return own - returns(zero_noise_costs)
    if settings.baseline == "none":
        return own
    return less_the_others(own, costs.sum(1, keepdim=True).isfinite(), blocks)


def less_the_others(x: Tensor, finite: Tensor, blocks: int) -> Tensor:
    """Each row, less the mean of the other rows of its block that are `finite`."""
    x, finite = by_block(x, blocks), by_block(finite, blocks)
    count = finite.sum(1, keepdim=True)
    centred = x - torch.where(finite, x, 0.0).sum(1, keepdim=True) / count
    return torch.where(count > 1, centred * count / (count - 1), x).flatten(0, 1)
