"""`score_cv`: the score estimator, with a control variate learned from pathwise gradients.

A model predicts how each step's noise e moves the loss, as u(observation)·e + (e'He - tr H) / 2.
The score estimator is applied to what the model leaves unexplained, and the model's own gradient
is known exactly. Each half of a block uses the model fitted on the other half, so the result is
unbiased however wrong the model or the pathwise gradient is.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..core.distributions import DistParams, Gaussian
from ..core.trajectories import Trajectories, to_go
from ..core.trees import tensors
from ..spec.capabilities import Capabilities
from .batch import Batch
from .native_regression import regressions_for
from .protocol import Estimator
from .regression import Regressions

MOST_FEATURES = 32
MOST_PAIRED = 6
# In standard deviations. An outlier beyond it would spoil the fit for all the others.
REACH = 6.0
SPAN_ROWS = 2**15


class ScoreCv(Estimator):
    name = "score_cv"
    unbiased = True

    def skip_reason(self, capabilities: Capabilities) -> str:
        return capabilities.no_pathwise or (
            "" if capabilities.gaussian else "needs Gaussian action noise"
        )

    def cotangent(self, batch: Batch) -> DistParams:
        trajectories, baseline = batch.trajectories, batch.zero_noise_costs
        assert isinstance(trajectories.distribution.base, Gaussian)
        std = trajectories.distribution.base.std(trajectories.dist_params)
        columns = (
            batch.pathwise[0] * std,
            trajectories.noise,
            trajectories.costs,
            trajectories.alive,
        )
        slopes, noise, costs, alive = map(_by_step, columns)
        seen = _observed(trajectories)
        ends = None if trajectories.ends is None else _by_step(trajectories.ends) > 0
        returns = to_go(costs if baseline is None else costs - _by_step(baseline), 0, ends)
        # A trajectory with no finite pathwise gradient still serves the baseline.
        slopes = torch.where(slopes.square().sum((0, 1)).isfinite(), slopes, 0.0)
        usable = returns.sum(0).isfinite()

        odd = torch.arange(len(trajectories), device=usable.device) % 2 == 1
        fit = regressions_for(trajectories)
        halves = [
            _model(fit, seen, noise, slopes, returns, alive, alive * (usable & other), ends)
            for other in (~odd, odd)
        ]
        merged = [torch.where(odd, a, b).permute(2, 0, 1) for a, b in zip(*halves, strict=True)]
        advantage, *exact = merged
        parts = zip(batch.weighted_score(advantage[..., 0]), exact, strict=False)
        return tuple(x + known.reshape(x.shape).to(x.dtype) / std for x, known in parts)


def fitted_values(trajectories: Trajectories) -> Tensor:
    returns = _by_step(to_go(trajectories.costs, 1, trajectories.ends))
    seen, alive = _observed(trajectories), _by_step(trajectories.alive)
    odd = torch.arange(len(trajectories), device=alive.device) % 2 == 1
    masks = [alive * (returns.sum(0).isfinite() & other) for other in (~odd, odd)]
    fit = regressions_for(trajectories)
    left = [_unexplained(fit, fit.standardized(seen, x, REACH), x, returns)[0] for x in masks]
    return (returns - torch.where(odd, left[0], left[1]))[:, 0].T


def _model(
    fit: Regressions,
    seen: Tensor,
    noise: Tensor,
    slopes: Tensor,
    returns: Tensor,
    alive: Tensor,
    fitted: Tensor,
    ends: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The advantage, and the model's gradients in the mean and the std, times the std."""
    seen, slope, diagonal, effects = _in_spans(partial(_effects, fit), seen, noise, slopes, fitted)
    control = to_go(alive * effects, 0, ends)
    plain, left = _in_spans(partial(_unexplained, fit), seen, fitted, returns, returns - control)
    explained = plain - left
    # Under chaos the model is noise, and this factor switches it off.
    top, bottom = (torch.where(fitted > 0, explained * x, 0.0).sum() for x in (plain, explained))
    factor = (top / bottom).nan_to_num(0).clamp(0, 1)

    def scaled(x: Tensor) -> Tensor:
        return torch.where((factor > 0) & (alive > 0), factor * x, 0.0)

    return torch.where(alive > 0, plain, 0.0) - scaled(explained), scaled(slope), scaled(diagonal)


def _effects(
    fit: Regressions, seen: Tensor, noise: Tensor, slopes: Tensor, fitted: Tensor
) -> tuple[Tensor, ...]:
    """The standardized observations, u, the diagonal of H, and the model's prediction."""
    seen = fit.standardized(seen, fitted, REACH)
    weights, intercept = fit.coefficients(torch.cat([seen, noise], 1), fitted, slopes)
    on_seen, bend = weights.split([seen.shape[1], noise.shape[1]], 2)
    slope, diagonal = on_seen @ seen + intercept, bend.diagonal(dim1=1, dim2=2)[..., None]
    effects = ((slope + bend @ noise / 2) * noise - diagonal / 2).sum(1, keepdim=True)
    return seen, slope, diagonal, effects


def _unexplained(
    fit: Regressions, seen: Tensor, fitted: Tensor, *targets: Tensor
) -> tuple[Tensor, ...]:
    """The baseline is quadratic in the observation, as an optimal cost-to-go is near its goal."""
    squares = fit.standardized(_products(seen), fitted, REACH**2)
    return fit.residuals(torch.cat([seen, squares], 1), fitted, *targets)


def _in_spans(function: Callable[..., tuple[Tensor, ...]], *arrays: Tensor) -> list[Tensor]:
    """A few steps at a time, which keeps a CPU's work in its cache."""
    steps, _, trajectories = arrays[0].shape
    span = max(SPAN_ROWS // trajectories, 1) if arrays[0].is_cpu else steps
    if span >= steps:
        return list(function(*arrays))
    parts = map(function, *(x.split(span) for x in arrays))
    return [torch.cat(column) for column in zip(*parts, strict=True)]


def _by_step(x: Tensor) -> Tensor:
    """[step, feature, trajectory], in float64."""
    x = x.reshape(*x.shape[:2], -1).permute(1, 2, 0)
    return x.to(torch.float64, memory_format=torch.contiguous_format)


def _observed(trajectories: Trajectories) -> Tensor:
    parts = [x for x in tensors(trajectories.observations) if x.numel()] or [trajectories.alive]
    columns = torch.cat([x.reshape(*x.shape[:2], -1) for x in parts], 2)
    return _by_step(columns[..., :: -(-columns.shape[2] // MOST_FEATURES)])


def _products(x: Tensor) -> Tensor:
    if x.shape[1] > MOST_PAIRED:
        return x.square()
    return torch.cat([x[:, k : k + 1] * x[:, k:] for k in range(x.shape[1])], 1)
