"""Estimators that mix score and pathwise at every step, by their inverse variances."""

import torch

from ..core.backward import BackwardRule, batch_variance, inverse_variance_weight, mixed
from ..spec.capabilities import Capabilities
from ..spec.errors import UnsupportedError
from .batch import Batch
from .protocol import Estimator, StepwiseMix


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
            parts.append(mixed(alpha, score, pathwise))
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
        adjoint, reached = batch.vjp(BackwardRule(mix=batch.score)), batch.trajectories.alive.any(0)
        alpha = 1.0 if adjoint.alphas is None else adjoint.alphas[reached].mean().item()
        return StepwiseMix(adjoint.cotangent or (), alpha)
