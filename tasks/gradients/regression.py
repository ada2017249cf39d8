"""Ridge regressions for every step at once, fitted on some trajectories and applied to all."""

import torch
from torch import Tensor

# Relative to the number of rows. The last one leaves only the mean.
PENALTIES = (1e-9, 1e-6, 1e-4, 1e-3, 1e-2, 1e-1, 1.0, 1e9)


def standardized(x: Tensor, fitted: Tensor, limit: float) -> Tensor:
    """To mean 0 and std 1 on the fitted rows, within ±limit. A constant column becomes 0."""
    x = x.nan_to_num(0, 0, 0)
    count = fitted.sum(1, keepdim=True).clamp(min=1)
    mean = fitted.mT @ x / count
    x = x - mean
    std = (fitted.mT @ x.square() / count).sqrt()
    scale = torch.where(std > 1e-6 * mean.abs(), 1 / std, 0.0)
    return (x * scale).clamp(-limit, limit)


class Ridge:
    """Features are [step, trajectory, feature]. `fitted` is [step, trajectory, 1], of 0 and 1.

    Each step takes the penalty with the least leave-one-out error.
    """

    def __init__(self, features: Tensor, fitted: Tensor) -> None:
        self.fitted = fitted
        self.count = fitted.sum(1, keepdim=True).clamp(min=1)
        self.centre = fitted.mT @ features / self.count
        features = features - self.centre
        spectrum, self.axes = torch.linalg.eigh((fitted * features).mT @ features)
        self.rotated = features @ self.axes
        penalties = self.count * features.new_tensor(PENALTIES)
        self.inverse = 1 / (spectrum.clamp(min=0)[..., None] + penalties)
        self.handicap = 1 - 1e-3 * features.new_tensor(range(len(PENALTIES)))
        self.leverage = self.rotated.square() @ self.inverse + 1 / self.count

    def coefficients(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The weights [step, feature, target] and the intercept [step, 1, target]."""
        weights, mean, _ = self._fit(targets)
        weights = self.axes @ weights
        return weights, mean - self.centre @ weights

    def residuals(self, targets: Tensor) -> Tensor:
        """Far from the fitted rows, an imperfect fit fades to the mean and does not extrapolate."""
        weights, mean, trust = self._fit(targets)
        return targets - mean.addcmul(trust, self.rotated @ weights)

    def _fit(self, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        targets = torch.where(self.fitted > 0, targets, 0.0)
        mean = targets.sum(1, keepdim=True) / self.count
        targets = (targets - mean) * self.fitted
        projected = self.rotated.mT @ targets
        candidates = self.inverse[..., None] * projected[:, :, None]
        fits = (self.rotated @ candidates.flatten(2)).unflatten(2, candidates.shape[2:])
        squares = (targets[:, :, None] - fits).square().sum(3) / (1 - self.leverage).square()
        # A fit that passes through a row says nothing about leaving it out.
        squares = torch.where(self.leverage < 1 - 1e-4, squares, torch.inf)
        errors = torch.where(self.fitted > 0, squares, 0.0).sum(1).nan_to_num(torch.inf, torch.inf)
        # Ties go to the larger penalty, or rounding would decide them.
        least, best = (errors * self.handicap).flip(1).min(1)
        best = len(PENALTIES) - 1 - best
        best = best[:, None, None]
        unexplained = (least / errors[:, -1]).nan_to_num(1)[:, None, None]
        distance = (self.leverage.take_along_dim(best, 2) - 1).clamp(min=0)
        return (
            projected * self.inverse.take_along_dim(best, 2),
            mean,
            1 / (1 + unexplained * distance),
        )
