from typing import ClassVar

import torch
from pydantic.dataclasses import dataclass
from torch import Tensor

from ..spec.settings import Real
from .base import CHECKED, GRAVITY, NonNegative, Positive, Step, endless


@dataclass(config=CHECKED)
class DoublePendulum:
    """Two unit masses on unit links with no friction, and a torque on each link. It is chaotic.

    Both angles are measured from hanging down and start at `start_angle`, at rest. The cost is how
    far the tip is below its highest point.
    """

    start_angle: Real = 2.0
    action_cost: NonNegative = 0.01
    timestep: Positive = 0.04

    action_size: ClassVar[int] = 2

    def init(self, n: int, generator: torch.Generator) -> Tensor:
        ones = torch.ones(n, 2, dtype=torch.float64)
        return torch.cat([self.start_angle * ones, torch.zeros_like(ones)], -1)

    def observe(self, state: Tensor) -> Tensor:
        angles, spins = state.chunk(2, -1)
        return torch.cat([angles.cos(), angles.sin(), spins / 10], -1)

    def transition(self, state: Tensor, action: Tensor) -> Step:
        # Runge-Kutta, because Euler steps feed this system energy until it overflows.
        k1 = _rates(state, action)
        k2 = _rates(state + self.timestep / 2 * k1, action)
        k3 = _rates(state + self.timestep / 2 * k2, action)
        k4 = _rates(state + self.timestep * k3, action)
        state = state + self.timestep / 6 * (k1 + 2 * (k2 + k3) + k4)
        cost = 2 + state[:, :2].cos().sum(-1) + self.action_cost * action.square().sum(-1)
        return endless(state, cost)


def _rates(state: Tensor, torques: Tensor) -> Tensor:
    """Solves Lagrange's equations, whose mass matrix is [[2, cos], [cos, 1]]."""
    angle1, angle2, spin1, spin2 = state.unbind(-1)
    torque1, torque2 = torques.unbind(-1)
    bend = angle1 - angle2
    cos, sin = bend.cos(), bend.sin()
    force1 = torque1 - sin * spin2.square() - 2 * GRAVITY * angle1.sin()
    force2 = torque2 + sin * spin1.square() - GRAVITY * angle2.sin()
    angular1 = (force1 - cos * force2) / (2 - cos.square())
    return torch.stack([spin1, spin2, angular1, force2 - cos * angular1], -1)
