"""Several steps on one window's cotangents, after RPO (arXiv:2508.06214).

A cotangent says how the loss responds to an action, and that stays true when the policy moves a
little. So it serves again, weighted by how much likelier its action has become, and a penalty on
the KL divergence holds the mean near the one that took the actions.

Less noise nearly always pays at once, so over many steps the std would collapse, and take with it
the exploration and the distance that an update may go. So the penalty also draws the std to the one
that the training began with, and to a wider one while the mean moves fast. It shrinks far only
where the noise makes up much of the cotangents.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

MOST_STEPS = 10
FURTHEST_KL = 0.1
"""For each action dimension."""
PENALTY = 0.3
WIDENING = 20.0
"""A mean that moves as far as `FURTHEST_KL` allows draws the variance to five times the usual."""
TRUSTED_RATIOS = 0.2, 2.0


class Normals(NamedTuple):
    """A mean and a std, or a cotangent on each. Both are [sample, action]."""

    mean: Tensor
    std: Tensor


@dataclass
class UsualStd:
    """Each action's std in the first window of a training, as a geometric mean."""

    value: Tensor | None = None

    def given(self, std: Tensor) -> Tensor:
        """`std` is the present window's."""
        self.value = std.log().mean(0).exp() if self.value is None else self.value.to(std)
        return self.value


def kl_divergence(first: Normals, now: Normals) -> float:
    """The mean over samples."""
    spread = (first.std.square() + (now.mean - first.mean).square()) / now.std.square()
    return float((spread - 1).sum(1).mean() / 2 + (now.std / first.std).log().sum(1).mean())


def goes_on(steps: int, divergence: float, actions: int) -> bool:
    """Whether another step should follow."""
    return steps < MOST_STEPS and divergence < FURTHEST_KL * actions


def reused(
    first: Normals, now: Normals, noise: Tensor, cotangent: Normals, usual_std: Tensor
) -> Normals:
    """The cotangent on `now`, from that on `first`, whose samples had this `noise`. `usual_std` is
    [action]."""
    moved, shrunk = now.mean - first.mean, first.std / now.std
    noise_now = noise * shrunk - moved / now.std
    ratio = (shrunk.log() + (noise.square() - noise_now.square()) / 2).sum(1, keepdim=True).exp()
    ratio = torch.where((ratio > TRUSTED_RATIOS[0]) & (ratio < TRUSTED_RATIOS[1]), ratio, 0.0)
    # In the loss's own units, so that the scale of the rewards does not matter.
    penalty = PENALTY * (cotangent.mean * first.std).double().square().mean().sqrt()
    # The std's cotangent is the mean's times the noise, which is `noise_now` for the same action.
    on_std = cotangent.std * shrunk - cotangent.mean * moved / now.std
    wanted = 1 + WIDENING * (moved / now.std).square()
    return Normals(
        ratio * cotangent.mean + penalty * moved / first.std.square(),
        ratio * on_std + penalty * ((now.std / usual_std).square() - wanted) / now.std,
    )
