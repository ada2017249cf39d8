"""The cotangents of the score estimator, and of the rules that mix with it step by step."""

import torch
from torch import Tensor

from ..core.distributions import DistParams, Gaussian
from ..core.trajectories import Rollout, Trajectories
from ..core.trees import choose
from ..spec.settings import Settings


def to_go(x: Tensor, steps: int) -> Tensor:
    """The sum from each step on, along the dimension `steps`."""
    return x.flip(steps).cumsum(steps).flip(steps)


def advantages(costs: Tensor, zero_noise_costs: Tensor | None, settings: Settings) -> Tensor:
    """What multiplies each step's score: a return, less a baseline that its noise cannot move."""

    def returns(x: Tensor) -> Tensor:
        return to_go(x, 1) if settings.reward_to_go else x.sum(1, keepdim=True).expand_as(x)

    own = returns(costs)
    if zero_noise_costs is not None:
        return own - returns(zero_noise_costs)
    if settings.baseline == "none":
        return own
    finite = costs.sum(1, keepdim=True).isfinite()
    count = finite.sum()
    centred = own - torch.where(finite, own, 0.0).sum(0) / count
    return torch.where(count > 1, centred * count / (count - 1), own)


def weigh(score: DistParams, advantage: Tensor) -> DistParams:
    """The score cotangent."""
    return tuple(
        part * advantage.to(part.dtype).reshape(advantage.shape + (1,) * (part.ndim - 2))
        for part in score
    )


def ivw_h(
    score: DistParams, pathwise: DistParams, trajectories: Trajectories
) -> tuple[DistParams, float]:
    """Inverse-variance weights for each step and action dimension, and their mean."""
    mixed, weights = [], []
    for zeroth, first in zip(score, pathwise, strict=True):
        variances = [_variance(zeroth), _variance(first)]
        if not isinstance(
            trajectories.distribution.base, Gaussian
        ):  # Its entries cannot be mixed one by one.
            variances = [x.sum(1, keepdim=True) for x in variances]
        weight = _inverse_variance(*variances)
        mixed.append(_mix(weight, zeroth, first))
        weights.append(weight.reshape(len(weight), -1))
    return tuple(mixed), torch.cat(weights, 1)[trajectories.alive.any(0)].mean().item()


def total_propagation(
    rollout: Rollout, score: DistParams, alive: Tensor, count: int
) -> tuple[DistParams, float]:
    """A backward pass that mixes at every head and sends the mix on, and its mean weight.

    The first `count` trajectories set the weights.
    """
    # A head that the loss never reaches has a pathwise gradient of 0, with no variance.
    weights = torch.ones(alive.shape[1], len(score), dtype=torch.float64, device=alive.device)
    mixed = tuple(map(torch.zeros_like, score))

    def mix(t: int, k: int, pathwise: Tensor) -> Tensor:
        own = score[k][:, t]
        weights[t, k] = _inverse_variance(*(_variance(x[:count]).sum() for x in (own, pathwise)))
        mixed[k][:, t] = onward = _mix(weights[t, k], own, pathwise)
        return onward

    rollout.head_gradients(mix=mix)
    return mixed, weights[alive.any(0), 0].mean().item()


def _variance(x: Tensor) -> Tensor:
    """Over trajectories, up to a factor that cancels in a weight. Non-finite ones count as 0."""
    x = x.double().nan_to_num(0, 0, 0)
    return (x - x.mean(0)).square().sum(0)


def _inverse_variance(zeroth: Tensor, first: Tensor) -> Tensor:
    return (zeroth / (zeroth + first)).nan_to_num(0)


def _mix(weight: Tensor, zeroth: Tensor, first: Tensor) -> Tensor:
    return (weight * first.double() + (1 - weight) * zeroth.double()).to(zeroth.dtype)


def masked(params: DistParams, trajectories: Trajectories) -> DistParams:
    return tuple(choose(trajectories.alive, part, 0.0) for part in params)
