import torch
from pydantic.dataclasses import dataclass
from torch import Tensor

from .base import CHECKED, NonNegative, OneShot


@dataclass(config=CHECKED)
class Heaviside(OneShot):
    """A step in the loss at action 0, or a ramp of the given width.

    The loss is 1[a >= 0] at width 0, and otherwise clip(a / width + 1/2, 0, 1).
    """

    width: NonNegative = 0.0

    def loss(self, action: Tensor) -> Tensor:
        on_ramp = 2 * action.abs() < self.width
        # Off the ramp the divisor is 1, so that width 0 has a gradient of 0 and not NaN.
        ramp = action / torch.where(on_ramp, self.width, torch.ones_like(action)) + 0.5
        return torch.where(on_ramp, ramp, (action >= 0).to(action.dtype))
