import math
from typing import ClassVar

import torch
from pydantic.dataclasses import dataclass
from torch import Tensor

from .base import CHECKED, NonNegative, Positive, Step
from .cartpole import CartPole


@dataclass(config=CHECKED)
class Balance:
    """A cart-pole with two discrete actions, push left and push right, so score only.

    Each step earns 1, until the pole leans past `max_angle` or the cart passes `max_position`.
    """

    max_angle: Positive = math.radians(12)
    max_position: Positive = 2.4
    spread: NonNegative = 0.05

    action_size: ClassVar[int] = 2
    differentiable: ClassVar[bool] = False

    def __post_init__(self) -> None:
        self._physics = CartPole(spread=self.spread)

    def init(self, n: int, generator: torch.Generator) -> Tensor:
        return self._physics.init(n, generator)

    def observe(self, state: Tensor) -> Tensor:
        return state

    def transition(self, state: Tensor, action: Tensor) -> Step:
        if action.is_floating_point():
            raise TypeError("balance has discrete actions: use the `categorical` policy")
        push = 2 * action.reshape(-1, 1).to(state.dtype) - 1
        state = self._physics.transition(state, push)[0]
        fallen = (state[:, 0].abs() > self.max_position) | (state[:, 1].abs() > self.max_angle)
        return state, torch.ones_like(state[:, 0]), fallen
