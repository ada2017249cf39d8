"""Action distributions, split into a head of tensors and a family that says what they mean."""

import math
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor
from torch.distributions.transforms import Transform

Head = tuple[Tensor, ...]


class Base(Protocol):
    """A distribution before any transform. Log-probabilities are not summed over actions."""

    @property
    def no_pathwise(self) -> str:
        """Why no gradient passes through a sample, or ""."""

    def sample(self, head: Head, noise: Tensor) -> Tensor: ...

    def mode(self, head: Head) -> Tensor: ...

    def log_prob(self, head: Head, sample: Tensor) -> Tensor: ...

    def score(self, head: Head, sample: Tensor, noise: Tensor) -> Head:
        """The gradient of the log-probability with respect to the head."""


@dataclass(frozen=True)
class Gaussian:
    """The head is (mean,) if `sigma` is set, and else (mean, std)."""

    sigma: float | None
    no_pathwise = ""

    def std(self, head: Head) -> Tensor | float:
        return head[1] if self.sigma is None else self.sigma

    def sample(self, head: Head, noise: Tensor) -> Tensor:
        return head[0] + self.std(head) * noise.reshape(head[0].shape)

    def mode(self, head: Head) -> Tensor:
        return head[0].clone()

    def log_prob(self, head: Head, sample: Tensor) -> Tensor:
        std = self.std(head)
        log_std = std.log() if isinstance(std, Tensor) else math.log(std)
        return -((sample - head[0]) / std).square() / 2 - log_std - math.log(2 * math.pi) / 2

    def score(self, head: Head, sample: Tensor, noise: Tensor) -> Head:
        # The noise is exact, where sample - mean would be rounded.
        noise, std = noise.reshape(head[0].shape), self.std(head)
        return (noise / std, (noise.square() - 1) / std)[: len(head)]


@dataclass(frozen=True)
class Family:
    """A base distribution and the fixed maps after it, which no gradient estimator notices."""

    base: Base
    transforms: tuple[Transform, ...] = ()
    squash: float | None = None

    def action(self, sample: Tensor) -> Tensor:
        for transform in self.transforms:
            sample = transform(sample)
        return sample if self.squash is None else self.squash * sample.tanh()
