import math

import torch
from pydantic.dataclasses import dataclass
from torch import Tensor

from .base import CHECKED, OneShot, Positive


@dataclass(config=CHECKED)
class Pivot(OneShot):
    """Strike a bar as far from its pivot as possible. Past the edge the shot misses.

    The loss is -sin(a)^2 while abs(a) <= edge, and 0 beyond.
    """

    edge: Positive = math.pi / 4

    def loss(self, action: Tensor) -> Tensor:
        return torch.where(action.abs() <= self.edge, -torch.sin(action).square(), 0.0)
