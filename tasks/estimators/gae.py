"""The score estimator with generalised advantage estimation (Schulman et al. 2016)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..core.distributions import DistParams
from .batch import Batch, less_the_others
from .protocol import Estimator
from .score_cv import fitted_values


@dataclass
class Gae(Estimator):
    """With costs c and values V, both discounted to step 0, the advantage is G[t] - V[t], where

    G[t] = c[t] + (1 - rate) * V[t + 1] + rate * G[t + 1]

    V is the user's critic, or else one that was fitted on the other half of the block.
    """

    name: str
    rate: float
    needs_pathwise = False

    def __post_init__(self) -> None:
        self.unbiased = self.rate == 1

    def cotangent(self, batch: Batch) -> DistParams:
        return batch.weighted_score(gae_advantages(batch, self.rate))


def gae_advantages(batch: Batch, rate: float) -> Tensor:
    """[trajectory, step]"""
    trajectories = batch.trajectories
    continues = trajectories.alive.clone()
    continues[:, 0] = False
    if trajectories.ends is not None:
        continues[:, 1:] &= ~trajectories.ends[:, :-1]
    if (values := trajectories.values) is None:
        values = batch.critic.values if batch.critic else fitted_values(batch)
    returns = lambda_returns(trajectories.costs, values, continues, rate)
    # A window's loop may not have said what an episode's first step is worth.
    unknown = values.isnan() & ~continues
    centred = less_the_others(returns, returns.isfinite(), batch.blocks)
    return torch.where(unknown, centred, returns - values)


def lambda_returns(costs: Tensor, values: Tensor, continues: Tensor, rate: float) -> Tensor:
    """`continues` says whether a step belongs to the episode of the step before it."""
    returns = costs.clone()
    for t in reversed(range(1, costs.shape[1])):
        later = torch.lerp(values[:, t], returns[:, t], rate)
        returns[:, t - 1] += torch.where(continues[:, t], later, 0.0)
    return returns
