"""Action distributions, split into a head of tensors and a family that says what they mean."""

import math
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.distributions import Distribution, Independent, Normal, TransformedDistribution
from torch.distributions.transforms import ComposeTransform, Transform

from ..settings import Settings

Head = tuple[Tensor, ...]

# Other ways to give `logits` or `scale_tril`.
_SECOND_FORMS = ("probs", "covariance_matrix", "precision_matrix")


class Base(Protocol):
    """A distribution before any transform. Log-probabilities are not summed over actions."""

    @property
    def reparameterized(self) -> bool: ...

    def sample(self, head: Head, noise: Tensor) -> Tensor: ...

    def mode(self, head: Head) -> Tensor: ...

    def log_prob(self, head: Head, sample: Tensor) -> Tensor: ...

    def score(self, head: Head, sample: Tensor, noise: Tensor) -> Head:
        """The gradient of the log-probability with respect to the head."""


@dataclass(frozen=True)
class Gaussian:
    """The head is (mean,) if `sigma` is set, and else (mean, std)."""

    sigma: float | None
    reparameterized = True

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
class Rebuilt:
    """Any other distribution. The head is its arguments, and it uses the global generator."""

    kind: type[Distribution]
    names: tuple[str, ...]

    @property
    def reparameterized(self) -> bool:
        return self.kind.has_rsample

    def build(self, head: Head) -> Distribution:
        arguments: dict[str, Any] = dict(zip(self.names, head, strict=True))
        return self.kind(**arguments)

    def sample(self, head: Head, noise: Tensor) -> Tensor:
        return self.build(head).rsample() if self.reparameterized else self.build(head).sample()

    def mode(self, head: Head) -> Tensor:
        # Draw all the same, so that a simulator on the global generator sees its usual numbers.
        self.build(head).sample()
        return self.build(head).mode

    def log_prob(self, head: Head, sample: Tensor) -> Tensor:
        return self.build(head).log_prob(sample)

    def score(self, head: Head, sample: Tensor, noise: Tensor) -> Head:
        leaves = tuple(part.detach().requires_grad_() for part in head)
        total = self.log_prob(leaves, sample).sum()
        return torch.autograd.grad(total, leaves, materialize_grads=True)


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

    def log_prob(self, head: Head, sample: Tensor) -> Tensor:
        """Of the squashed action, from the raw sample, which stays finite where tanh saturates."""
        log_prob = self.base.log_prob(head, sample)
        if self.squash is None:
            return log_prob
        log_slope = 2 * (math.log(2) - sample - torch.nn.functional.softplus(-2 * sample))
        log_slope = (log_slope + math.log(self.squash)).reshape(*log_prob.shape, -1).sum(-1)
        return log_prob - log_slope


def read_output(output: Any, rows: int, width: int, settings: Settings) -> tuple[Family, Head]:
    """Interpret what a policy returned for `rows` observations and `width` actions."""
    parts = output if isinstance(output, tuple | list) else (output,)
    distribution = next((part for part in parts if isinstance(part, Distribution)), None)
    transforms: list[Transform] = []
    while isinstance(distribution, Independent | TransformedDistribution):
        transforms[:0] = getattr(distribution, "transforms", [])
        distribution = distribution.base_dist

    base: Base
    if distribution is not None and type(distribution).rsample is not Normal.rsample:
        base, head = _rebuild(distribution)
    else:
        if isinstance(distribution, Normal):
            parts = (distribution.loc, distribution.scale)
        base = Gaussian(settings.sigma if len(parts) == 1 else None)
        head = _gaussian_head(parts, rows, width)
    if settings.squash is not None:
        _refuse_second_squash(base, transforms)
    # Fresh nodes, so that each part's gradient leaves out the paths through the others.
    return Family(base, tuple(transforms), settings.squash), tuple(x.view_as(x) for x in head)


def _gaussian_head(parts: Any, rows: int, width: int) -> Head:
    if len(parts) not in (1, 2) or not isinstance(parts[0], Tensor):
        found = ", ".join(type(part).__name__ for part in parts)
        raise TypeError(
            f"a policy must return a mean, (mean, std) or a distribution, found {found}"
        )
    mean = parts[0]
    if mean.ndim < 2 or len(mean) != rows:
        mean = _as_rows(mean, rows, width, "mean")
    if mean.shape[1:].numel() != width:
        raise ValueError(
            f"the environment takes {width} actions, but the policy's mean has shape "
            f"{list(mean.shape)}"
        )
    if len(parts) == 1:
        return (mean,)
    std = parts[1] if isinstance(parts[1], Tensor) else mean.new_full((), parts[1])
    if std.ndim == 1:
        std = _as_rows(std, rows, width, "std")
    return mean, std.expand_as(mean)


def _as_rows(x: Tensor, rows: int, width: int, name: str) -> Tensor:
    if x.numel() == rows * width and (width == 1 or rows == 1):
        return x.reshape(rows, width)
    if x.numel() in (1, width):
        return x.reshape(1, -1).expand(rows, x.numel() if name == "mean" else width)
    raise ValueError(f"the policy's {name} needs shape [{rows}, {width}], found {list(x.shape)}")


def _rebuild(distribution: Distribution) -> tuple[Rebuilt, Head]:
    kind, support = type(distribution), distribution.support
    bounds = [getattr(support, side, None) for side in ("lower_bound", "upper_bound")]
    if kind.has_rsample and any(isinstance(bound, Tensor) for bound in bounds):
        raise ValueError(
            f"the support of {kind.__name__} moves with its parameters, which biases the score "
            "estimator; squash a Normal instead"
        )
    # Another constructor may take arguments that the head would lose.
    if not kind.__init__.__module__.startswith("torch.distributions"):
        raise TypeError(
            f"cannot rebuild {kind.__name__} from its parameters; return a distribution of "
            "torch.distributions, or a transform of one"
        )
    names = tuple(name for name in distribution.arg_constraints if name not in _SECOND_FORMS)
    return Rebuilt(kind, names), tuple(getattr(distribution, name) for name in names)


def _refuse_second_squash(base: Base, transforms: list[Transform]) -> None:
    if not base.reparameterized:
        raise ValueError("squash needs continuous actions, but this policy's are discrete")
    for transform in transforms:
        if isinstance(transform, ComposeTransform):
            _refuse_second_squash(base, transform.parts)
        elif "tanh" in type(transform).__name__.lower():
            raise ValueError(
                "the policy's distribution already applies tanh, so squash would apply it twice; "
                "leave squash out"
            )
