import math
from typing import ClassVar

import torch
from pydantic.dataclasses import dataclass
from torch import Tensor

from ..base import CHECKED, NonNegative, Step, uniform
from .dynamics import PlanarSkeleton, Skeleton
from .links import ORIGIN, Capsule, Link
from .robot import LIMIT_DAMPER, Robot

STANDING, FALLEN = 1.25, 0.8  # Heights of the torso.
AXIS, BENT = (0, -1, 0), math.radians(-150)
FOOT = Capsule((-0.135, 0, 0), (0.255, 0, 0), 0.06)
LINKS = [
    Link([Capsule((0, 0, 0.2), (0, 0, -0.2), 0.05)]),
    Link([Capsule(ORIGIN, (0, 0, -0.45), 0.05)], 0, (0, 0, -0.2), AXIS, (BENT, 0), damping=2),
    Link([Capsule(ORIGIN, (0, 0, -0.5), 0.04)], 1, (0, 0, -0.45), AXIS, (BENT, 0), damping=2),
    Link([FOOT], 2, (0, 0, -0.5), AXIS, (-math.pi / 4, math.pi / 4), damping=2),
]


@dataclass(config=CHECKED)
class PlanarHopper(Robot):
    """Hop forward on one leg, upright. An episode ends when the torso sinks below 0.8.

    The state is x, the torso's height, its pitch, the hip, the knee and the ankle, and then their
    velocities.
    """

    friction: NonNegative = 0.9

    action_size: ClassVar[int] = 3
    skeleton: ClassVar[Skeleton] = PlanarSkeleton(LINKS)
    armature: ClassVar[list[float]] = [1.0] * 6
    drag: ClassVar[float] = LIMIT_DAMPER

    def init(self, n: int, generator: torch.Generator) -> Tensor:
        noise = 0.05 * uniform(n, 12, generator)
        return noise + noise.new_tensor([0, STANDING] + [0] * 10)

    def observe(self, state: Tensor) -> Tensor:
        return torch.cat([state[:, 1:2] - STANDING, state[:, 2:]], -1)

    def transition(self, state: Tensor, action: Tensor) -> Step:
        action = action.clamp(-1, 1)
        position, velocity = self.simulate(state[:, :6], state[:, 6:], action)
        height, pitch = position[:, 1], position[:, 2]
        margin = (height - (STANDING - 0.3)).clamp(-1, 0.3)
        tall = torch.relu(margin) - 200 * torch.relu(-margin).square()
        upright = 1 - (pitch / (math.pi / 6)).square()
        reward = velocity[:, 0] + tall + upright - 0.1 * action.square().sum(-1)
        return torch.cat([position, velocity], -1), reward, height < FALLEN
