"""`score_cv`: the score estimator with a control variate made from pathwise gradients."""

import torch

from ..rollouts.families import Gaussian, Head
from ..rollouts.tape import Tape
from .channels import to_go, weigh


def score_cv(tape: Tape, pathwise: Head) -> Head:
    assert isinstance(tape.family.base, Gaussian)
    std = tape.family.base.std(tape.heads)
    slopes = (pathwise[0] * std).flatten(2).double()
    alive = tape.alive.double()
    noise = tape.noise.double() * alive[..., None]
    returns = to_go(tape.costs)
    usable = tape.loss.isfinite() & slopes.isfinite().flatten(1).all(1)
    advantage, added = returns.clone(), torch.zeros_like(slopes)
    odd = torch.arange(len(tape), device=usable.device) % 2 == 1
    for own in (odd, ~odd):
        other = usable & ~own
        if not other.any():
            continue
        count = alive[other].sum(0).clamp(min=1)
        u = slopes[other].sum(0) / count[:, None]
        control = to_go((noise * u).sum(2))
        x, y = control[other, 0], returns[other, 0]
        x = x - x.mean()
        beta = ((x * y).sum() / (x * x).sum()).nan_to_num(0).clamp(0, 1)
        residual = returns - beta * control
        advantage[own] = residual[own] - (residual * alive)[other].sum(0) / count
        added[own] = beta * u * alive[own, :, None]
    mean, *rest = weigh(tape.score, advantage)
    return mean + added.to(mean.dtype).view(mean.shape) / std, *rest
