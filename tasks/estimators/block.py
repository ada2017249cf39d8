"""The rollout stage after the simulation: one block's gradients under every estimator."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..core.actor import Actor
from ..core.declining import Attempt
from ..core.distributions import DistParams, Gaussian
from ..core.trajectories import Trajectories, to_go
from ..per_sample.replay import Replay
from ..per_sample.summary import summarise
from ..spec.usage import Usage
from ..stats.covariance import Array
from ..stats.gradient_stats import GradientStats
from ..stats.losses import Losses
from ..stats.moments import FiniteMask, Moments
from .batch import Batch
from .policy_audit import refuse_moving_critic, unused_std, why_no_score
from .protocol import Estimator, StepwiseMix


def summarise_batch(
    actor: Actor, batch: Batch, estimators: Sequence[Estimator], rows: range, microbatches: int = 1
) -> GradientStats:
    """`rows` numbers the trajectories that count, within the whole analysis."""
    cotangents, alphas, declined = {}, {}, {}
    for estimator in estimators:
        with Attempt() as attempt:
            found = estimator.cotangent(batch)
        if attempt.failure:
            declined[estimator.name] = attempt.failure
            # Zeros keep its place, so that all blocks' moments line up.
            found = tuple(map(torch.zeros_like, batch.trajectories.dist_params))
        if isinstance(found, StepwiseMix):
            alpha = torch.as_tensor(found.alpha, dtype=torch.float64)
            alphas[estimator.name] = tuple(alpha.expand(batch.blocks).tolist())
            found = found.cotangent
        cotangents[estimator.name] = completed(estimator.name, found, batch.trajectories)

    trajectories, first = batch.trajectories[: len(rows)], rows.start == 0
    if first:
        refuse_moving_critic(actor, batch.critic)
    replay = Replay(actor, trajectories, microbatches)
    moments, kept = summarise(replay, cotangents, rows.start, batch.blocks)
    capabilities = replace(
        batch.capabilities,
        parameter_noise=_parameter_noise(trajectories, cotangents, moments),
        no_score=why_no_score(actor, trajectories) if first else "",
    )
    squares = _squared_slopes(trajectories, cotangents.get("pathwise"))
    return GradientStats(
        tuple(cotangents),
        moments,
        _losses(trajectories.loss, squares),
        alphas,
        declined,
        (kept,) if batch.settings.keep_gradients else (),
        capabilities,
        Usage(),
        unused_std(actor, trajectories) if first else (),
        slope_sums=_slope_sums(squares),
    )


def completed(name: str, cotangent: DistParams, trajectories: Trajectories) -> DistParams:
    """A user's estimator could broadcast into a wrong gradient, or count steps after the end."""
    wanted = [list(part.shape) for part in trajectories.dist_params]
    parts = (cotangent,) if isinstance(cotangent, Tensor) else cotangent
    found = [list(x.shape) if isinstance(x, Tensor) else type(x).__name__ for x in parts or ()]
    if found != wanted:
        raise ValueError(
            f"the cotangent of {name} must be tensors of shapes {wanted}, found {found}"
        )
    pairs = zip(parts, trajectories.dist_params, strict=True)
    parts = tuple(part.detach().to(like) for part, like in pairs)
    if trajectories.direct:
        parts = tuple(map(torch.add, parts, trajectories.direct))
    return trajectories.masked(parts)


def _squared_slopes(trajectories: Trajectories, pathwise: DistParams | None) -> Tensor:
    """[trajectory, step]: of the loss in that step's action. NaN where it was not taken."""
    shape = trajectories.alive.shape
    if not pathwise:
        return trajectories.alive.new_full(shape, math.nan, dtype=torch.float64)
    return pathwise[0][: shape[0]].reshape(*shape, -1).double().square().sum(2)


def _losses(loss: Tensor, squares: Tensor) -> Losses:
    both = torch.stack([loss, squares.sum(1).sqrt().to(loss)]).cpu().numpy()
    return Losses(*both[:, np.isfinite(both[0])])


def _slope_sums(squares: Tensor) -> Array:
    later = to_go(squares, 1, None)[:, 1:]
    both = torch.cat([squares, squares[:, :-1] / later], 1).nan_to_num(0.0, 0.0)
    return torch.stack([both.sign(), both, both.square()]).sum(1).cpu().numpy()


def _parameter_noise(
    trajectories: Trajectories,
    cotangents: Mapping[str, DistParams],
    moments: Mapping[FiniteMask, Moments],
) -> float | None:
    """The std, if the policy is open-loop with one std and a parameter for each action.

    That holds when all trajectories share their means, and the pull-back keeps every norm.
    """
    base, mean = trajectories.distribution.base, trajectories.dist_params[0]
    if not isinstance(base, Gaussian) or "score" not in cotangents or (mean != mean[:1]).any():
        return None
    std = torch.as_tensor(base.std(trajectories.dist_params))
    if std.min() != std.max():
        return None
    in_parameters = sum(part.products[:, 0, 0].sum() for part in moments.values())
    in_actions = cotangents["score"][0][: len(mean)].double().square().flatten(1).sum(1)
    same = np.isclose(in_parameters, in_actions.nan_to_num(0, 0).sum().item(), rtol=1e-4, atol=0)
    return std.max().item() if same else None
