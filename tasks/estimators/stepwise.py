"""Estimators that mix score and pathwise at every step, by their inverse variances."""

import torch

from ..core.backward import BackwardRule, batch_variance, finite_or, inverse_variance_weight, mixed
from ..core.distributions import DistParams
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
            variances = [batch_variance(score), batch_variance(pathwise)]
            if not batch.capabilities.gaussian:  # Its entries cannot be mixed one by one.
                variances = [x.sum(1, keepdim=True) for x in variances]
            alpha = inverse_variance_weight(*variances)
            parts.append(mixed(alpha, score, finite_or(pathwise, score)))
            alphas.append(alpha.reshape(len(alpha), -1))
        reached = batch.trajectories.alive.any(0)
        return StepwiseMix(tuple(parts), torch.cat(alphas, 1)[reached].mean().item())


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
        score = batch.weighted_score(less_the_others(advantages, counts))
        if batch.capabilities.no_pathwise:
            return StepwiseMix(score, 0.0)
        mix = _sent_on(batch, score)
        if not mix.cotangent:
            return StepwiseMix(score, 0.0)
        # Where the loss is flat in every row, pathwise has no variance and has taken all weight.
        pairs = zip(mix.cotangent, score, strict=True)
        parts = (x.where(x.any((0, *range(2, x.ndim)), keepdim=True), own) for x, own in pairs)
        moves = mix.cotangent[0].transpose(0, 1).flatten(1).any(1).sum()
        share = (moves / batch.trajectories.alive.any(0).sum()).item()
        return StepwiseMix(tuple(parts), max(mix.alpha - (1 - share), 0.0))


def _sent_on(batch: Batch, score: DistParams) -> StepwiseMix:
    adjoint, reached = batch.vjp(BackwardRule(mix=score)), batch.trajectories.alive.any(0)
    alpha = 1.0 if adjoint.alphas is None else adjoint.alphas[reached].mean().item()
    return StepwiseMix(adjoint.cotangent or (), alpha)
