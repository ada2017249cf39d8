"""What the built-in environments share.

They keep three rules so that one compiled kernel serves a whole sweep: numeric settings are float
attributes that appear only in tensor arithmetic, nothing is written in place, and nothing
branches on a value.
"""

from typing import Annotated, ClassVar

import torch
from pydantic import ConfigDict, Field
from torch import Tensor

from ..spec.settings import Real

CHECKED = ConfigDict(extra="forbid", allow_inf_nan=False)
Positive = Annotated[Real, Field(gt=0)]
NonNegative = Annotated[Real, Field(ge=0)]
Step = tuple[Tensor, Tensor, Tensor]

GRAVITY = 9.81


def uniform(n: int, size: int, generator: torch.Generator) -> Tensor:
    """Draws from [-1, 1), in float64 so that every dtype starts from the same states."""
    return 2 * torch.rand(n, size, generator=generator, dtype=torch.float64) - 1


def endless(state: Tensor, cost: Tensor) -> Step:
    """The transition of a task that only the horizon ends."""
    return state, -cost, torch.zeros_like(cost, dtype=torch.bool)


class OneShot:
    """A loss of one scalar action, as an episode that ends after its first step."""

    action_size: ClassVar[int] = 1

    def loss(self, action: Tensor) -> Tensor:
        raise NotImplementedError

    def init(self, n: int, generator: torch.Generator) -> Tensor:
        return torch.zeros(n, 1, dtype=torch.float64)

    def observe(self, state: Tensor) -> Tensor:
        return state

    def transition(self, state: Tensor, action: Tensor) -> Step:
        loss = self.loss(action[:, 0])
        return state, -loss, torch.ones_like(loss, dtype=torch.bool)
