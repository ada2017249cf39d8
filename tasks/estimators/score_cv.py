"""`score_cv`: the score estimator, with a control variate learned from pathwise gradients.

A model predicts how each step's noise e moves the loss, as u(observation)·e + (e'He - tr H) / 2.
The score estimator is applied to what the model leaves unexplained, and the model's own gradient
is known exactly. Each half of a block uses the model fitted on the other half, so the result is
unbiased however wrong the model or the pathwise gradient is.

Arrays here are [step, block, feature, trajectory], in float64.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..core.distributions import DistParams, Gaussian
from ..core.trajectories import Trajectories, by_block, to_go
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
        by_step = partial(_by_step, blocks=batch.blocks)
        assert isinstance(trajectories.distribution.base, Gaussian)
        std = trajectories.distribution.base.std(trajectories.dist_params)
        columns = (
            batch.pathwise[0] * std,
            trajectories.noise,
            trajectories.costs,
            trajectories.alive,
        )
        slopes, noise, costs, alive = map(by_step, columns)
        seen = by_step(_observed(trajectories))
        ends = None if trajectories.ends is None else by_step(trajectories.ends) > 0
        returns = to_go(costs if baseline is None else costs - by_step(baseline), 0, ends)
        # A trajectory with no finite pathwise gradient still serves the baseline.
        slopes = torch.where(slopes.square().sum((0, 2), keepdim=True).isfinite(), slopes, 0.0)

        odd, masks = _halves(alive, returns)
        fit = regressions_for(trajectories)
        halves = [_model(fit, seen, noise, slopes, returns, alive, x, ends) for x in masks]
        advantage, *exact = (_by_row(torch.where(odd, a, b)) for a, b in zip(*halves, strict=True))
        parts = zip(batch.weighted_score(advantage[..., 0]), exact, strict=False)
        return tuple(x + known.reshape(x.shape).to(x.dtype) / std for x, known in parts)


def fitted_values(batch: Batch) -> Tensor:
    """[trajectory, step]: the cost from there on, as the other half of the block predicts it."""
    trajectories, fit = batch.trajectories, regressions_for(batch.trajectories)
    costs = to_go(trajectories.costs, 1, trajectories.ends)
    columns = costs, _observed(trajectories), trajectories.alive
    returns, seen, alive = (_by_step(x, batch.blocks) for x in columns)

    def unexplained(seen: Tensor, fitted: Tensor, returns: Tensor) -> tuple[Tensor, ...]:
        return _unexplained(fit, fit.standardized(seen, fitted, REACH), fitted, returns)

    odd, masks = _halves(alive, returns)
    left = [_in_spans(unexplained, seen, fitted, returns)[0] for fitted in masks]
    return _by_row(returns - torch.where(odd, left[0], left[1]))[..., 0]


def _halves(alive: Tensor, returns: Tensor) -> tuple[Tensor, list[Tensor]]:
    """Which trajectories are odd, and those to fit on for the odd ones and for the even ones."""
    odd, usable = (
        torch.arange(alive.shape[3], device=alive.device) % 2 == 1,
        returns.sum(0).isfinite(),
    )
    return odd, [alive * (usable & other) for other in (~odd, odd)]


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
    products = (torch.where(fitted > 0, explained * x, 0.0) for x in (plain, explained))
    top, bottom = (x.sum((0, 2, 3), keepdim=True) for x in products)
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
    """`function` takes [regression, feature, trajectory], with one for each step of each block.

    It gets a few at a time, which keeps a CPU's work in its cache.
    """
    steps, blocks, _, trajectories = arrays[0].shape
    span = max(SPAN_ROWS // trajectories, 1) if arrays[0].is_cpu else steps * blocks
    parts = list(map(function, *(x.flatten(0, 1).split(span) for x in arrays)))
    whole = map(torch.cat, zip(*parts, strict=True)) if len(parts) > 1 else parts[0]
    return [x.unflatten(0, (steps, blocks)) for x in whole]


def _by_step(x: Tensor, blocks: int) -> Tensor:
    """From [trajectory, step, ...]."""
    x = by_block(x.reshape(*x.shape[:2], -1), blocks).permute(2, 0, 3, 1)
    return x.to(torch.float64, memory_format=torch.contiguous_format)


def _by_row(x: Tensor) -> Tensor:
    """Back to [trajectory, step, feature]."""
    return x.permute(1, 3, 0, 2).flatten(0, 1)


def _observed(trajectories: Trajectories) -> Tensor:
    parts = [x for x in tensors(trajectories.observations) if x.numel()] or [trajectories.alive]
    columns = torch.cat([x.reshape(*x.shape[:2], -1) for x in parts], 2)
    return columns[..., :: -(-columns.shape[2] // MOST_FEATURES)]


def _products(x: Tensor) -> Tensor:
    if x.shape[1] > MOST_PAIRED:
        return x.square()
    return torch.cat([x[:, k : k + 1] * x[:, k:] for k in range(x.shape[1])], 1)
