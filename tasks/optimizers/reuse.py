"""Several steps on one window's cotangents, after RPO (arXiv:2508.06214).

A cotangent says how the loss responds to an action, and that stays true when the policy moves a
little. So it serves again, weighted by how much likelier its action has become, and a penalty on
the KL divergence holds the policy near the one that took the actions. Nothing here needs autograd.
"""

from typing import NamedTuple

import torch
from torch import Tensor

MOST_STEPS = 5
FURTHEST_KL = 0.1
"""For each action dimension."""
PENALTY = 0.3
TRUSTED_RATIOS = 0.2, 2.0


class Normals(NamedTuple):
    """A mean and a std, or a cotangent on each. Both are [sample, action]."""

    mean: Tensor
    std: Tensor


def kl_divergence(first: Normals, now: Normals) -> float:
    """The mean over samples."""
    spread = (first.std.square() + (now.mean - first.mean).square()) / now.std.square()
    return float((spread - 1).sum(1).mean() / 2 + (now.std / first.std).log().sum(1).mean())


def goes_on(steps: int, divergence: float, actions: int) -> bool:
    """Whether another step should follow."""
    return steps < MOST_STEPS and divergence < FURTHEST_KL * actions


def reused(first: Normals, now: Normals, noise: Tensor, cotangent: Normals) -> Normals:
    """The cotangent on `now`, from that on `first`, whose samples had this `noise`."""
    moved, shrunk = now.mean - first.mean, first.std / now.std
    noise_now = noise * shrunk - moved / now.std
    ratio = (shrunk.log() + (noise.square() - noise_now.square()) / 2).sum(1, keepdim=True).exp()
    ratio = torch.where((ratio > TRUSTED_RATIOS[0]) & (ratio < TRUSTED_RATIOS[1]), ratio, 0.0)
    # In the loss's own units, so that the scale of the rewards does not matter.
    penalty = PENALTY * (cotangent.mean * first.std).double().square().mean().sqrt()
    return Normals(
        ratio * cotangent.mean + penalty * moved / now.std.square(),
        ratio * cotangent.std * shrunk
        + penalty * (1 - shrunk.square() - (moved / now.std).square()) / now.std,
    )
