import math
from typing import ClassVar

import torch
from pydantic.dataclasses import dataclass
from torch import Tensor

from ..base import CHECKED, NonNegative, Step, uniform
from .dynamics import Skeleton, SpatialSkeleton, rotation_matrix
from .links import ORIGIN, Capsule, Link
from .robot import Robot

FALLEN = 0.27  # The torso's height.
TARGET = 10_000.0  # Along x.
CORNERS = [(1, 1), (-1, 1), (-1, -1), (1, -1)]


def _links() -> list[Link]:
    def bone(x: float, y: float) -> Capsule:
        return Capsule(ORIGIN, (x, y, 0), 0.08)

    links = [Link([Capsule(ORIGIN, ORIGIN, 0.25), *(bone(0.2 * x, 0.2 * y) for x, y in CORNERS)])]
    for x, y in CORNERS:
        upper, lower = bone(0.2 * x, 0.2 * y), bone(0.4 * x, 0.4 * y)
        swing = math.radians(40)
        low, high = sorted(x * math.radians(degrees) for degrees in (30, 100))
        links.append(Link([upper], 0, upper.end, (0, 0, 1), (-swing, swing), damping=1))
        links.append(
            Link([lower], len(links) - 1, upper.end, (-x * y, 1, 0), (low, high), damping=1)
        )
    return links


@dataclass(config=CHECKED)
class Ant(Robot):
    """Run along x on four legs. An episode ends when the torso sinks below 0.27.

    The state is the torso's place, its quaternion (x, y, z, w) and each leg's hip and ankle; then
    the torso's linear and angular velocity and the hinges' velocities; and then the last action.
    """

    stiffness: NonNegative = 4e4
    friction: NonNegative = 0.75
    dissipation: NonNegative = 1e4
    grip: NonNegative = 3e3

    action_size: ClassVar[int] = 8
    skeleton: ClassVar[Skeleton] = SpatialSkeleton(_links())
    armature: ClassVar[list[float]] = [0.0] * 6 + [0.05] * 8
    drag: ClassVar[float] = 0.0

    def init(self, n: int, generator: torch.Generator) -> Tensor:
        place, axis, turn, hinges, velocity = uniform(n, 29, generator).split([3, 3, 1, 8, 14], -1)
        half = math.radians(7.5) * turn / 2
        parts = [
            place.new_tensor([0, 0, 0.75]) + 0.1 * place,
            half.sin() * torch.nn.functional.normalize(axis),
            half.cos(),
            hinges.new_tensor([0, 1, 0, -1, 0, -1, 0, 1]) + 0.2 * hinges,
            0.25 * velocity,
            torch.zeros_like(hinges),
        ]
        return torch.cat(parts, -1)

    def observe(self, state: Tensor) -> Tensor:
        position, torso, rates, action = state.split([15, 6, 8, 8], -1)
        bearing = torch.stack(_bearing(position), -1)
        return torch.cat(
            [position[:, 2:7], torso, position[:, 7:], 0.1 * rates, bearing, action], -1
        )

    def transition(self, state: Tensor, action: Tensor) -> Step:
        action = action.clamp(-1, 1)
        position, velocity = self.simulate(state[:, :15], state[:, 15:29], action)
        (upright, heading), height = _bearing(position), position[:, 2]
        reward = velocity[:, 0] + 0.1 * upright + heading + (height - FALLEN)
        return torch.cat([position, velocity, action], -1), reward, height < FALLEN


def _bearing(position: Tensor) -> tuple[Tensor, Tensor]:
    """How far the torso's top points up, and how far its front points to the target."""
    rotation = rotation_matrix(position[:, 3:7])
    x, y = TARGET - position[:, 0], -position[:, 1]
    heading = (rotation[:, 0, 0] * x + rotation[:, 1, 0] * y) * (x * x + y * y).rsqrt()
    return rotation[:, 2, 2], heading
