"""Action distributions, split into a head of tensors and a family that says what they mean."""

import math
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor
from torch.distributions.transforms import Transform

DistParams = tuple[Tensor, ...]


class BaseDistribution(Protocol):
    """A distribution before any transform. Log-probabilities are not summed over actions."""

    @property
    def no_pathwise(self) -> str:
        """Why no gradient passes through a sample, or ""."""

    def sample(self, params: DistParams, noise: Tensor) -> Tensor: ...

    def mode(self, params: DistParams) -> Tensor: ...

    def log_prob(self, params: DistParams, sample: Tensor) -> Tensor: ...

    def score(self, params: DistParams, sample: Tensor, noise: Tensor) -> DistParams:
        """The gradient of the log-probability with respect to the head."""


@dataclass(frozen=True)
class Gaussian:
    """The head is (mean,) if `sigma` is set, and else (mean, std)."""

    sigma: float | None
    no_pathwise = ""

    def std(self, params: DistParams) -> Tensor | float:
        return params[1] if self.sigma is None else self.sigma

    def sample(self, params: DistParams, noise: Tensor) -> Tensor:
        return params[0] + self.std(params) * noise.reshape(params[0].shape)

    def mode(self, params: DistParams) -> Tensor:
        return params[0].clone()

    def log_prob(self, params: DistParams, sample: Tensor) -> Tensor:
        std = self.std(params)
        log_std = std.log() if isinstance(std, Tensor) else math.log(std)
        return -((sample - params[0]) / std).square() / 2 - log_std - math.log(2 * math.pi) / 2

    def score(self, params: DistParams, sample: Tensor, noise: Tensor) -> DistParams:
        # The noise is exact, where sample - mean would be rounded.
        noise, std = noise.reshape(params[0].shape), self.std(params)
        return (noise / std, (noise.square() - 1) / std)[: len(params)]


@dataclass(frozen=True)
class ActionDistribution:
    """A base distribution and the fixed maps after it, which no gradient estimator notices."""

    base: BaseDistribution
    transforms: tuple[Transform, ...] = ()
    squash: float | None = None

    def action(self, sample: Tensor) -> Tensor:
        for transform in self.transforms:
            sample = transform(sample)
        return sample if self.squash is None else self.squash * sample.tanh()
