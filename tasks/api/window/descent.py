"""From one window's cotangent to the optimizer's steps."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count

import torch
from torch import Tensor
from torch.optim import Optimizer

from ...core.actor import Actor
from ...core.distributions import DistParams, Gaussian
from ...core.flags import exact_arithmetic
from ...core.trajectories import Trajectories
from ...optimizers import AutoAdam
from ...optimizers.reuse import Normals, UsualStd, goes_on, kl_divergence, reused
from ...optimizers.updates import apply_gradient
from ...per_sample.replay import Replay
from ..landscapes import landscape_of


@dataclass(frozen=True)
class Descent:
    optimizer: Optimizer
    max_norm: float | None
    reuse: bool
    transform: Callable[[Tensor], Tensor] | None = None

    def __post_init__(self) -> None:
        if self.max_norm is not None and not self.max_norm > 0:
            raise ValueError(f"max_norm must be positive or None, found {self.max_norm!r}")

    def __call__(
        self, actor: Actor, trajectories: Trajectories, cotangent: DistParams, usual: UsualStd
    ) -> dict[str, float]:
        """Step on the loss's mean over rows and steps. Gives the results that say how far."""
        replay, base = Replay(actor, trajectories), trajectories.distribution.base
        with actor.isolated():
            gradient = replay.total(cotangent)
        step = partial(self._step, actor, trajectories, float(trajectories.loss.mean()))
        step(gradient)
        if not isinstance(base, Gaussian):
            return {"update_steps": 1, "update_kl": math.nan}

        # Indices, since each use of a mask would wait for a GPU.
        alive = trajectories.alive.flatten().nonzero()[:, 0]

        def samples(x: Tensor) -> Tensor:
            return x.detach().reshape(trajectories.alive.numel(), -1).index_select(0, alive)

        def normals(parts: DistParams, std: float | None) -> Normals:
            mean, *own = map(samples, parts)
            return Normals(mean, own[0] if std is None else torch.full_like(mean, std))

        first, noise = normals(trajectories.dist_params, base.sigma), samples(trajectories.noise)
        slopes = normals(cotangent, base.sigma and 0.0)
        usual_std = usual.given(first.std)
        # AutoAdam would take the steps on one window for proof that its rate is too low.
        reuse = self.reuse and not isinstance(self.optimizer, AutoAdam)
        for steps in count(1):
            with torch.enable_grad(), exact_arithmetic(actor.policy):
                outputs, pull_back = replay.linearised()
                divergence = kl_divergence(first, now := normals(outputs, base.sigma))
                if not (reuse and goes_on(steps, divergence, actor.width)):
                    break
                pairs = zip(outputs, reused(first, now, noise, slopes, usual_std), strict=False)
                gradient = pull_back(tuple(_spread(x, alive, like) for like, x in pairs))
            step(gradient)
        return {"update_steps": steps, "update_kl": divergence}

    @torch.enable_grad()
    def _step(self, actor: Actor, trajectories: Trajectories, loss: float, total: Tensor) -> None:
        weights, parts = list(actor.weights.values()), actor.unflatten(total).values()
        # This runs the weights' own hooks, as a backward pass into `.grad` would.
        hooked = torch.autograd.grad(
            weights, weights, [x / trajectories.alive.numel() for x in parts]
        )
        gradient = actor.flatten(hooked).double()
        if not gradient.isfinite().all():
            raise FloatingPointError("the policy's gradient is NaN or infinite; no step was taken")
        if self.transform is not None:
            gradient = self.transform(gradient)
        if self.max_norm is not None:  # As in torch's `clip_grad_norm_`.
            gradient = gradient * (self.max_norm / (gradient.norm() + 1e-6)).clamp(max=1)
        auto = isinstance(self.optimizer, AutoAdam)
        extra = {"landscape": landscape_of(actor, trajectories)} if auto else {}
        apply_gradient(self.optimizer, weights, gradient, loss, extra)


def _spread(samples: Tensor, alive: Tensor, like: Tensor) -> Tensor:
    """Back to [trajectory, step, ...]."""
    flat = samples.new_zeros(like.shape[:2].numel(), samples.shape[1])
    return flat.index_copy(0, alive, samples).view(like.shape)
