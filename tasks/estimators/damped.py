"""The remedies that damp the pathwise gradient. They give up some bias for less variance."""

from dataclasses import dataclass

import torch

from ..backends.graph import NO_STATE
from ..core.backward import BackwardRule
from ..core.distributions import DistParams
from ..spec.capabilities import Capabilities
from .batch import Batch
from .critic import closed
from .protocol import Estimator


@dataclass
class ByRule(Estimator):
    """Backpropagation by a `BackwardRule`. The critic, if any, closes truncated windows."""

    name: str
    rule: BackwardRule

    def skip_reason(self, capabilities: Capabilities) -> str:
        hidden = capabilities.hides_state and self.rule.state_clip is not None
        return capabilities.no_pathwise or (NO_STATE if hidden else "")

    def cotangent(self, batch: Batch) -> DistParams:
        found = batch.vjp(closed(self.rule, batch.critic)).cotangent
        return found or tuple(map(torch.zeros_like, batch.trajectories.dist_params))


@dataclass
class TrajectoryClip(Estimator):
    """Each trajectory's pathwise gradient g, times min(1, limit / ‖g‖)."""

    name: str
    limit: float

    def cotangent(self, batch: Batch) -> DistParams:
        factor = (self.limit / batch.pathwise_norms).clamp(max=1)
        direct = batch.trajectories.direct or [x.new_zeros(()) for x in batch.pathwise]
        # `direct` is added to every cotangent later, and is part of the gradient that is clipped.
        return tuple(
            ((x + own) * factor.view(-1, *[1] * (x.ndim - 1)) - own).to(x.dtype)
            for x, own in zip(batch.pathwise, direct, strict=True)
        )
