import math
from typing import ClassVar

import torch
from pydantic.dataclasses import dataclass
from torch import Tensor

from ..base import CHECKED, Step, endless, uniform
from .dynamics import PlanarSkeleton, Skeleton
from .links import Capsule, Link
from .robot import LIMIT_DAMPER, Robot


def _bone(x: float, z: float, tilt: float, half_length: float) -> list[Capsule]:
    """A capsule with this centre, tilted forward from the vertical."""
    dx, dz = half_length * math.sin(tilt), half_length * math.cos(tilt)
    return [Capsule((x - dx, 0, z - dz), (x + dx, 0, z + dz), 0.046)]


AXIS = (0, 1, 0)
LINKS = [
    Link([Capsule((-0.5, 0, 0), (0.5, 0, 0), 0.046), *_bone(0.6, 0.1, 0.87, 0.15)]),
    # The back thigh, shin and foot, and then the front ones.
    Link(_bone(0.1, -0.13, -3.8, 0.145), 0, (-0.5, 0, 0), AXIS, (-0.52, 1.05), 240, 6),
    Link(_bone(-0.14, -0.07, -2.03, 0.15), 1, (0.16, 0, -0.25), AXIS, (-0.785, 0.785), 180, 4.5),
    Link(_bone(0.03, -0.097, -0.27, 0.094), 2, (-0.28, 0, -0.14), AXIS, (-0.4, 0.785), 120, 3),
    Link(_bone(-0.07, -0.12, 0.52, 0.133), 0, (0.5, 0, 0), AXIS, (-1.5, 0.8), 180, 4.5),
    Link(_bone(0.065, -0.09, -0.6, 0.106), 4, (-0.14, 0, -0.24), AXIS, (-1.2, 1.1), 120, 3),
    Link(_bone(0.045, -0.07, -0.6, 0.07), 5, (0.13, 0, -0.18), AXIS, (-3.1, -0.3), 60, 1.5),
]


@dataclass(config=CHECKED)
class Cheetah(Robot):
    """Run forward on two legs, in a plane. Only the horizon ends an episode.

    The state is x, the torso's height, its pitch and the six hinges, and then their velocities.
    """

    action_size: ClassVar[int] = 6
    skeleton: ClassVar[Skeleton] = PlanarSkeleton(LINKS)
    armature: ClassVar[list[float]] = [0.1] * 9
    drag: ClassVar[float] = LIMIT_DAMPER

    def init(self, n: int, generator: torch.Generator) -> Tensor:
        position, velocity = uniform(n, 18, generator).chunk(2, -1)
        rest = position.new_tensor([0, 0.8] + [0] * 7)
        return torch.cat([rest + 0.1 * position, 0.25 * velocity], -1)

    def observe(self, state: Tensor) -> Tensor:
        return torch.cat([state[:, 1:2] - 1, state[:, 2:]], -1)

    def transition(self, state: Tensor, action: Tensor) -> Step:
        action = action.clamp(-1, 1)
        position, velocity = self.simulate(state[:, :9], state[:, 9:], action)
        cost = 0.1 * action.square().sum(-1) - velocity[:, 0]
        return endless(torch.cat([position, velocity], -1), cost)
