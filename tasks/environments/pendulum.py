import math
from typing import ClassVar

import torch
from pydantic.dataclasses import dataclass
from torch import Tensor

from .base import CHECKED, GRAVITY, NonNegative, Positive, Step, endless, uniform


@dataclass(config=CHECKED)
class Pendulum:
    """Swing a uniform rod of unit mass and length upright with a torque at its pivot.

    The angle is 0 when upright, and starts anywhere within `spread` of that.
    """

    gravity: NonNegative = GRAVITY
    action_cost: NonNegative = 0.01
    spread: NonNegative = math.pi
    timestep: Positive = 0.05

    action_size: ClassVar[int] = 1

    def init(self, n: int, generator: torch.Generator) -> Tensor:
        angle, spin = uniform(n, 2, generator).unbind(-1)
        return torch.stack([self.spread * angle, spin], -1)

    def observe(self, state: Tensor) -> Tensor:
        angle, spin = state.unbind(-1)
        return torch.stack([angle.cos(), angle.sin(), spin], -1)

    def transition(self, state: Tensor, action: Tensor) -> Step:
        angle, spin = state.unbind(-1)
        torque = action[:, 0]
        spin = spin + self.timestep * (1.5 * self.gravity * angle.sin() + 3 * torque)
        angle = angle + self.timestep * spin
        cost = 2 * (1 - angle.cos()) + 0.1 * spin.square() + self.action_cost * torque.square()
        return endless(torch.stack([angle, spin], -1), cost)
