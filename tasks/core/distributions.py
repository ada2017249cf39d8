"""Action distributions, split into their parameters and an object that says what those mean."""

import math
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor
from torch.distributions.transforms import Transform

DistParams = tuple[Tensor, ...]
"""The parameters of an action distribution, with trajectories first: the policy's output."""


class BaseDistribution(Protocol):
    """A distribution before any transform. Log-probabilities are not summed over actions."""

    @property
    def no_pathwise(self) -> str:
        """Why no gradient passes through a sample, or ""."""

    def sample(self, dist_params: DistParams, noise: Tensor) -> Tensor: ...

    def mode(self, dist_params: DistParams) -> Tensor: ...

    def log_prob(self, dist_params: DistParams, sample: Tensor) -> Tensor: ...

    def score(self, dist_params: DistParams, sample: Tensor, noise: Tensor) -> DistParams:
        """The gradient of the log-probability in the distribution's parameters."""


@dataclass(frozen=True)
class Gaussian:
    """The parameters are (mean,) if `sigma` is set, and else (mean, std)."""

    sigma: float | None
    no_pathwise = ""

    def std(self, dist_params: DistParams) -> Tensor | float:
        return dist_params[1] if self.sigma is None else self.sigma

    def sample(self, dist_params: DistParams, noise: Tensor) -> Tensor:
        return dist_params[0] + self.std(dist_params) * noise.reshape(dist_params[0].shape)

    def mode(self, dist_params: DistParams) -> Tensor:
        return dist_params[0].clone()

    def log_prob(self, dist_params: DistParams, sample: Tensor) -> Tensor:
        std = self.std(dist_params)
        log_std = std.log() if isinstance(std, Tensor) else math.log(std)
        return -((sample - dist_params[0]) / std).square() / 2 - log_std - math.log(2 * math.pi) / 2

    def score(self, dist_params: DistParams, sample: Tensor, noise: Tensor) -> DistParams:
        # The noise is exact, where sample - mean would be rounded.
        noise, std = noise.reshape(dist_params[0].shape), self.std(dist_params)
        return (noise / std, (noise.square() - 1) / std)[: len(dist_params)]


@dataclass(frozen=True)
class ActionDistribution:
    """A base distribution and the fixed maps after it, which no gradient estimator notices."""

    base: BaseDistribution
    transforms: tuple[Transform, ...] = ()
    squash: float | None = None

    @property
    def gaussian(self) -> bool:
        return isinstance(self.base, Gaussian)

    def action(self, sample: Tensor) -> Tensor:
        for transform in self.transforms:
            sample = transform(sample)
        return sample if self.squash is None else self.squash * sample.tanh()
