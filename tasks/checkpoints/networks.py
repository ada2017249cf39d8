"""The parts from which the trainers' actors are rebuilt."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Normal, transforms

from ..actors import ClampTransform
from ..policies import Observation, features

_SOFTPLUS = re.compile(r"biased_softplus_([\d.]+)(?:_([\d.]+))?")
_SOFTPLUS_FLOOR = 0.01  # TorchRL's


class Join(nn.Module):
    """These entries of a dict observation side by side. A tensor or a lone entry needs no key."""

    def __init__(self, keys: Sequence[str] | None = None) -> None:
        super().__init__()
        self.keys = keys

    def forward(self, observation: Observation) -> Tensor:
        if not isinstance(observation, Mapping) or (not self.keys and len(observation) == 1):
            return features(observation)
        if not self.keys:
            raise ValueError(
                f"the observation has the entries {list(observation)}, and the checkpoint does "
                "not say which the actor reads; give `keys`, in the order of training"
            )
        if not set(self.keys) <= set(observation):
            raise ValueError(
                f"the actor reads {list(self.keys)}, but the observation has {list(observation)}"
            )
        return torch.cat([features(observation[key]) for key in self.keys], -1)


@dataclass(frozen=True)
class Std:
    """From a network's raw number to a standard deviation between `low` and `high`."""

    mapping: str = "exp"
    low: float = 0.0
    high: float = math.inf

    def __post_init__(self) -> None:
        plain = ("exp", "none", "softplus", "sigmoid_range", "tanh_range")
        if self.mapping not in plain and not _SOFTPLUS.fullmatch(self.mapping):
            raise ValueError(
                f"std_mapping {self.mapping!r} is not known; use exp, none, softplus, or "
                "biased_softplus_1.0 with any std at 0 in place of 1.0"
            )
        if not 0 <= self.low <= self.high:
            raise ValueError(f"std_range needs 0 <= low <= high, found {[self.low, self.high]}")

    def __call__(self, raw: Tensor) -> Tensor:
        log_low, log_high = (math.log(x) if x else -math.inf for x in (self.low, self.high))
        if self.mapping == "exp":
            return (raw.clamp(log_low, log_high) if self._is_bounded else raw).exp()
        if self.mapping == "sigmoid_range":  # DreamerV3's
            return self.low + (self.high - self.low) * (raw + 2).sigmoid()
        if self.mapping == "tanh_range":
            return (log_low + (log_high - log_low) / 2 * (1 + raw.tanh())).exp()
        if match := _SOFTPLUS.fullmatch(self.mapping):
            at_zero, floor = float(match[1]), float(match[2] or _SOFTPLUS_FLOOR)
            raw = nn.functional.softplus(raw + math.log(math.expm1(at_zero - floor))) + floor
        elif self.mapping == "softplus":
            raw = nn.functional.softplus(raw)
        return raw.clamp(self.low, self.high) if self._is_bounded else raw

    @property
    def _is_bounded(self) -> bool:
        return self.low > 0 or self.high < math.inf


class Squash(nn.Module):
    """Takes a sample through tanh into the box from `low` to `high`."""

    box: Tensor

    def __init__(self, low: Any = -1.0, high: Any = 1.0) -> None:
        super().__init__()
        ends = (torch.as_tensor(end, dtype=torch.float64).flatten() for end in (low, high))
        self.register_buffer("box", torch.stack(torch.broadcast_tensors(*ends)))
        if not (self.box[0] <= self.box[1]).all():
            raise ValueError(f"bounds needs low <= high, found {low} and {high}")
        # The fast backends take a transform only if it holds plain numbers.
        self._numbers = self.box[:, 0].tolist() if (self.box == self.box[:, :1]).all() else None

    def transforms(self) -> list[transforms.Transform]:
        if self._numbers == [-1, 1]:
            return [transforms.TanhTransform()]
        low, high = self._numbers or self.box
        scaling = transforms.AffineTransform((high + low) / 2, (high - low) / 2)
        return [transforms.TanhTransform(), scaling]

    def forward(self, sample: Tensor) -> Tensor:
        for transform in self.transforms():
            sample = transform(sample)
        return sample


class Clamp(Squash):
    """Clamps a sample to the box, as on-policy trainers do before the simulator sees it."""

    def transforms(self) -> list[transforms.Transform]:
        return [ClampTransform(*(self._numbers or self.box))]


class GaussianActor(nn.Module):
    """A Normal, and the `bounds` that follow it.

    `std` is a free vector, a second head on `body`, or None if `mean` gives the raw std in the
    second half of its output. Parameters have the order that they have in the trainers' actors.
    """

    def __init__(
        self,
        body: nn.Module,
        mean: nn.Module,
        std: Tensor | nn.Module | None,
        to_std: Callable[[Tensor], Tensor],
        bounds: Sequence[Squash] = (),
    ) -> None:
        super().__init__()
        self.body, self.mean, self.to_std = body, mean, to_std
        self.std = nn.Parameter(std) if isinstance(std, Tensor) else std
        self.bounds = nn.ModuleList(bounds).to(next(mean.parameters()).dtype)

    def forward(self, inputs: Tensor) -> Distribution:
        hidden = self.body(inputs)
        mean = self.mean(hidden)
        if self.std is None:
            mean, raw = mean.chunk(2, -1)
        else:
            raw = self.std if isinstance(self.std, Tensor) else self.std(hidden)
        normal = Normal(mean, self.to_std(raw), validate_args=False)
        maps = [t for bound in self.bounds if isinstance(bound, Squash) for t in bound.transforms()]
        if not maps:
            return normal
        return torch.distributions.TransformedDistribution(normal, maps, validate_args=False)


class CategoricalActor(nn.Module):
    def __init__(self, body: nn.Module, logits: nn.Module) -> None:
        super().__init__()
        self.body, self.logits = body, logits

    def forward(self, inputs: Tensor) -> Categorical:
        return Categorical(logits=self.logits(self.body(inputs)), validate_args=False)


def has_own_noise(policy: nn.Module) -> bool:
    """Whether it is one of these actors. What a pickled module returns shows only when it runs."""
    return any(isinstance(part, GaussianActor | CategoricalActor) for part in policy.modules())
