from typing import ClassVar

import torch
from pydantic.dataclasses import dataclass
from torch import Tensor

from .base import CHECKED, GRAVITY, NonNegative, Positive, Step, endless, uniform


@dataclass(config=CHECKED)
class CartPole:
    """Balance a uniform pole on a cart of unit mass, which the action pushes with `force`.

    Position, angle (0 is upright), velocity and spin each start within `spread` of 0.
    """

    pole_mass: Positive = 0.1
    pole_length: Positive = 1.0
    force: Positive = 10.0
    action_cost: NonNegative = 0.01
    spread: NonNegative = 0.3
    timestep: Positive = 0.02

    action_size: ClassVar[int] = 1

    def init(self, n: int, generator: torch.Generator) -> Tensor:
        return self.spread * uniform(n, 4, generator)

    def observe(self, state: Tensor) -> Tensor:
        position, angle, velocity, spin = state.unbind(-1)
        return torch.stack([position, angle.cos(), angle.sin(), velocity, spin], -1)

    def transition(self, state: Tensor, action: Tensor) -> Step:
        position, angle, velocity, spin = state.unbind(-1)
        push, cos, sin = action[:, 0], angle.cos(), angle.sin()
        mass = 1 + self.pole_mass
        lever = self.pole_mass * self.pole_length / (2 * mass)

        drive = self.force / mass * push + lever * spin.square() * sin
        angular = (GRAVITY * sin - cos * drive) / (2 / 3 * self.pole_length - lever * cos.square())
        velocity = velocity + self.timestep * (drive - lever * angular * cos)
        spin = spin + self.timestep * angular
        position = position + self.timestep * velocity
        angle = angle + self.timestep * spin

        cost = (
            2 * (1 - angle.cos())
            + 0.1 * position.square()
            + 0.01 * (velocity.square() + spin.square())
            + self.action_cost * push.square()
        )
        return endless(torch.stack([position, angle, velocity, spin], -1), cost)
