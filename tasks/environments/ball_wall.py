import torch
from pydantic.dataclasses import dataclass
from torch import Tensor

from .base import CHECKED, GRAVITY, NonNegative, OneShot, Positive


@dataclass(config=CHECKED)
class BallWall(OneShot):
    """Choose the angle of a throw at unit speed. A wall stops the ball dead.

    The loss is minus the squared range.
    """

    distance: Positive = 0.06
    height: NonNegative = 0.02

    def loss(self, action: Tensor) -> Tensor:
        free_range = torch.sin(2 * action) / GRAVITY
        drop = GRAVITY / 2 * (self.distance / torch.cos(action)).square()
        height_at_wall = self.distance * torch.tan(action) - drop
        stopped = (free_range > self.distance) & (height_at_wall <= self.height)
        return -torch.where(stopped, self.distance, free_range).square()
