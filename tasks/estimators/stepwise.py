"""Estimators that mix score and pathwise at every step, by their inverse variances."""

import torch
from torch import Tensor

from ..core.backward import BackwardRule, block_variance, inverse_variance_weight, mixed
from ..core.distributions import DistParams
from ..core.trajectories import by_block
from ..spec.capabilities import Capabilities
from ..spec.errors import UnsupportedError
from .batch import Batch, less_the_others
from .gae import gae_advantages
from .protocol import Estimator, StepwiseMix

LAMBDA = 0.95


class _Stepwise(Estimator):
    def skip_reason(self, capabilities: Capabilities) -> str:
        return capabilities.no_pathwise or capabilities.no_score


class IvwH(_Stepwise):
    """A weight for each step and action dimension, applied after the backward pass."""

    name = "ivw_h"

    def cotangent(self, batch: Batch) -> StepwiseMix:
        parts, alphas = [], []
        for score, pathwise in zip(batch.score, batch.pathwise, strict=True):
            variances = [block_variance(x, batch.blocks) for x in (score, pathwise)]
            if not batch.capabilities.gaussian:  # Its entries cannot be mixed one by one.
                variances = [x.sum(2, keepdim=True) for x in variances]
            alpha = inverse_variance_weight(*variances)
            parts.append(mixed(alpha, score, pathwise))
            alphas.append(alpha.reshape(*alpha.shape[:2], -1))
        return StepwiseMix(tuple(parts), _mean_over_steps(batch, torch.cat(alphas, 2).mean(2)))


class TotalPropagation(_Stepwise):
    """A weight for each step, applied inside the backward pass, which sends the mix on."""

    name = "total_propagation"

    def __init__(self, thrifty: bool = False) -> None:
        self.thrifty = thrifty
        """Whether to decline where it would take a costly simulator a second rollout."""

    def cotangent(self, batch: Batch) -> StepwiseMix:
        if self.thrifty and batch.capabilities.single_pass:
            raise UnsupportedError(
                "skipped, since it takes this simulator a second rollout; list it in `estimators`"
            )
        return _sent_on(batch, batch.score)


class Adaptive(TotalPropagation):
    """Total propagation whose score part has generalised advantages, and so far less variance.

    That score stands alone wherever pathwise gives nothing.
    """

    name = "adaptive"

    def skip_reason(self, capabilities: Capabilities) -> str:
        return capabilities.no_score

    def cotangent(self, batch: Batch) -> StepwiseMix:
        advantages = gae_advantages(batch, LAMBDA)
        # An error that the critic makes in all rows would only add variance.
        counts = batch.trajectories.alive & advantages.isfinite()
        score = batch.weighted_score(less_the_others(advantages, counts, batch.blocks))
        if batch.capabilities.no_pathwise:
            return StepwiseMix(score, 0.0)
        mix = _sent_on(batch, score)
        if not mix.cotangent:
            return StepwiseMix(score, 0.0)
        # Where the loss is flat in every row, pathwise has no variance and has taken all weight.
        parts, moves = [], []
        for found, own in zip(mix.cotangent, score, strict=True):
            x = by_block(found, batch.blocks)
            moves.append(x.any((1, *range(3, x.ndim)), keepdim=True))
            parts.append(x.where(moves[-1], by_block(own, batch.blocks)).flatten(0, 1))
        flat = 1 - _mean_over_steps(batch, moves[0].flatten(1).double())
        return StepwiseMix(tuple(parts), (mix.alpha - flat).clamp(min=0))


def _sent_on(batch: Batch, score: DistParams) -> StepwiseMix:
    adjoint = batch.vjp(BackwardRule(mix=score, blocks=batch.blocks))
    if adjoint.alphas is None:
        return StepwiseMix(adjoint.cotangent or (), 1.0)
    alphas = adjoint.alphas.reshape(-1, batch.blocks).T
    return StepwiseMix(adjoint.cotangent or (), _mean_over_steps(batch, alphas))


def _mean_over_steps(batch: Batch, x: Tensor) -> Tensor:
    """From [block, step] to [block], over the steps that some trajectory reached."""
    reached = by_block(batch.trajectories.alive, batch.blocks).any(1)
    return x.where(reached, 0.0).sum(1) / reached.sum(1)
