"""Ridge regressions for every step at once, fitted on some trajectories and applied to all."""

from functools import cache

import torch
from torch import Tensor

# Relative to the number of rows. The last one leaves only the mean.
PENALTIES = (1e-9, 1e-6, 1e-4, 1e-3, 1e-2, 1e-1, 1.0, 1e9)
# Factors on their errors. Ties go to the larger penalty, or rounding would decide them.
HANDICAPS = tuple(1 - 1e-3 * k for k in range(len(PENALTIES)))


def standardized(x: Tensor, fitted: Tensor, limit: float) -> Tensor:
    """To mean 0 and std 1 on the fitted trajectories, within ±limit. A constant becomes 0."""
    x = x.nan_to_num(0, 0, 0)
    count = fitted.sum(2, keepdim=True).clamp(min=1)
    mean = x @ fitted.mT / count
    x -= mean
    std = (x.square() @ fitted.mT / count).sqrt()
    scale = torch.where(std > 1e-6 * mean.abs(), 1 / std, 0.0)
    return x.mul_(scale).clamp_(-limit, limit)


class Ridge:
    """Features are [step, feature, trajectory]. `fitted` is [step, 1, trajectory], of 0 and 1.

    Each step takes the penalty with the least leave-one-out error.
    """

    def __init__(self, features: Tensor, fitted: Tensor) -> None:
        self.fitted = fitted
        self.count = fitted.sum(2, keepdim=True).clamp(min=1)
        self.centre = features @ fitted.mT / self.count
        features = features - self.centre
        spectrum, self.axes = torch.linalg.eigh((fitted * features) @ features.mT)
        self.rotated = self.axes.mT @ features
        penalties, self.handicap = _tables(features.device)
        self.inverse = 1 / (spectrum.clamp(min=0)[:, None] + self.count * penalties[:, None])
        self.leverage = (self.inverse @ self.rotated.square()).add_(1 / self.count)
        # A fit that passes through a row says nothing about leaving it out.
        self.blind = (self.leverage * fitted).amax(2) >= 1 - 1e-4
        self.inflation = fitted / (1 - self.leverage).clamp_(min=1e-4)

    def coefficients(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The weights [step, target, feature] and the intercept [step, target, 1]."""
        weights, mean, _ = self._fit(targets)
        weights = weights @ self.axes.mT
        return weights, mean - weights @ self.centre

    def residuals(self, targets: Tensor) -> Tensor:
        """Far from the fitted rows, an imperfect fit fades to the mean and does not extrapolate."""
        weights, mean, trust = self._fit(targets)
        return targets - mean.addcmul(trust, weights @ self.rotated)

    def _fit(self, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        targets = torch.where(self.fitted > 0, targets, 0.0)
        mean = targets.sum(2, keepdim=True) / self.count
        targets = (targets - mean) * self.fitted
        projected = targets @ self.rotated.mT
        candidates = (self.inverse[:, :, None] * projected[:, None]).flatten(1, 2)
        fits = (candidates @ self.rotated).unflatten(1, (len(PENALTIES), -1))
        left_out = fits.sub_(targets[:, None]).mul_(self.inflation[:, :, None])
        errors = left_out.square_().sum((2, 3)).nan_to_num(torch.inf, torch.inf)
        errors = errors.masked_fill(self.blind, torch.inf)
        least, best = (errors * self.handicap).flip(1).min(1)
        chosen = torch.arange(len(best), device=best.device), len(PENALTIES) - 1 - best
        unexplained = (least / errors[:, -1]).nan_to_num(1)[:, None, None]
        distance = (self.leverage[chosen][:, None] - 1).clamp(min=0)
        return projected * self.inverse[chosen][:, None], mean, 1 / (1 + unexplained * distance)


@cache
def _tables(device: torch.device) -> Tensor:
    """Once for each device, since a copy to a GPU waits for it."""
    return torch.tensor([PENALTIES, HANDICAPS], dtype=torch.float64, device=device)


class Regressions:
    """The uses of this module that `NativeRegressions` can take over."""

    def standardized(self, x: Tensor, fitted: Tensor, limit: float) -> Tensor:
        return standardized(x, fitted, limit)

    def coefficients(
        self, features: Tensor, fitted: Tensor, targets: Tensor
    ) -> tuple[Tensor, Tensor]:
        return Ridge(features, fitted).coefficients(targets)

    def residuals(self, features: Tensor, fitted: Tensor, *targets: Tensor) -> tuple[Tensor, ...]:
        """The targets have one shape, and each takes its own penalty."""
        return tuple(map(Ridge(features, fitted).residuals, targets))
