"""`score_cv`: the score estimator, with a control variate learned from pathwise gradients.

A model predicts how each step's noise e moves the loss, as u(observation)·e + (e'He - tr H) / 2.
The score estimator is applied to what the model leaves unexplained, and the model's own gradient
is known exactly. Each half of a block uses the model fitted on the other half, so the result is
unbiased however wrong the model or the pathwise gradient is.
"""

import torch
from torch import Tensor

from ..rollouts.families import Gaussian, Head
from ..rollouts.tape import Tape
from ..rollouts.trees import tensors
from .channels import to_go, weigh
from .regression import Ridge, standardized

MOST_FEATURES = 32
MOST_PAIRED = 6
# In standard deviations. An outlier beyond it would spoil the fit for all the others.
REACH = 6.0


def score_cv(tape: Tape, pathwise: Head, zero_noise_costs: Tensor | None) -> Head:
    assert isinstance(tape.family.base, Gaussian)
    std = tape.family.base.std(tape.heads)
    slopes, noise, costs, alive = map(
        _by_step, (pathwise[0] * std, tape.noise, tape.costs, tape.alive)
    )
    seen = _observed(tape)
    returns = to_go(costs if zero_noise_costs is None else costs - _by_step(zero_noise_costs), 0)
    usable = (returns[0] + slopes.square().sum((0, 2))[:, None]).isfinite()

    odd = torch.arange(len(tape), device=usable.device)[:, None] % 2 == 1
    halves = [
        _model(seen, noise, slopes, returns, alive, alive * (usable & other))
        for other in (~odd, odd)
    ]
    merged = [torch.where(odd, a, b).transpose(0, 1) for a, b in zip(*halves, strict=True)]
    advantage, *exact = merged
    parts = zip(weigh(tape.score, advantage[..., 0]), exact, strict=False)
    return tuple(score + known.reshape(score.shape).to(score.dtype) / std for score, known in parts)


def _model(
    seen: Tensor, noise: Tensor, slopes: Tensor, returns: Tensor, alive: Tensor, fitted: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The advantage, and the model's gradients in the mean and the std, times the std."""
    seen = standardized(seen, fitted, REACH)
    weights, intercept = Ridge(torch.cat([seen, noise], 2), fitted).coefficients(slopes)
    on_seen, bend = weights.split([seen.shape[2], noise.shape[2]], 1)
    slope, diagonal = seen @ on_seen + intercept, bend.diagonal(dim1=1, dim2=2)[:, None]
    effects = ((slope + noise @ bend / 2) * noise - diagonal / 2).sum(2, keepdim=True)
    control = to_go(alive * effects, 0)

    # The baseline is quadratic in the observation, as an optimal cost-to-go is near its goal.
    baseline = Ridge(torch.cat([seen, standardized(_products(seen), fitted, REACH**2)], 2), fitted)
    plain = baseline.residuals(returns)
    explained = plain - baseline.residuals(returns - control)
    # Under chaos the model is noise, and this factor switches it off.
    top, bottom = (torch.where(fitted > 0, explained * x, 0.0).sum() for x in (plain, explained))
    factor = (top / bottom).nan_to_num(0).clamp(0, 1)

    def scaled(x: Tensor) -> Tensor:
        return torch.where((factor > 0) & (alive > 0), factor * x, 0.0)

    return torch.where(alive > 0, plain, 0.0) - scaled(explained), scaled(slope), scaled(diagonal)


def _by_step(x: Tensor) -> Tensor:
    """[step, trajectory, feature], in float64."""
    return (
        x.reshape(*x.shape[:2], -1)
        .transpose(0, 1)
        .to(torch.float64, memory_format=torch.contiguous_format)
    )


def _observed(tape: Tape) -> Tensor:
    parts = [x for x in tensors(tape.observations) if x.numel()] or [tape.alive]
    columns = torch.cat([x.reshape(*x.shape[:2], -1) for x in parts], 2)
    return _by_step(columns[..., :: -(-columns.shape[2] // MOST_FEATURES)])


def _products(x: Tensor) -> Tensor:
    if x.shape[2] > MOST_PAIRED:
        return x.square()
    return torch.cat([x[..., k : k + 1] * x[..., k:] for k in range(x.shape[2])], 2)
