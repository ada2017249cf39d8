from typing import Annotated, ClassVar

import torch
from pydantic import Field
from pydantic.dataclasses import dataclass
from torch import Tensor

from .base import CHECKED, NonNegative, Positive, Step, endless

MASS = 0.1


@dataclass(config=CHECKED)
class Pushing:
    """Push one mass, and through a contact spring a second, one unit to the right.

    `damping` is the share of velocity that a step keeps. The masses start just touching. The state
    holds their displacements and velocities, since a gap near 1 would lose most digits of a stiff
    contact's depth in float32.
    """

    stiffness: NonNegative = 10.0
    damping: Annotated[NonNegative, Field(le=1)] = 0.99
    timestep: Positive = 0.005

    action_size: ClassVar[int] = 1

    def init(self, n: int, generator: torch.Generator) -> Tensor:
        return torch.zeros(n, 4, dtype=torch.float64)

    def observe(self, state: Tensor) -> Tensor:
        return state

    def transition(self, state: Tensor, action: Tensor) -> Step:
        x1, x2, v1, v2 = state.unbind(-1)
        push = action[:, 0]
        contact = self.stiffness * torch.relu(x1 - x2)
        v1 = self.damping * v1 + self.timestep / MASS * (push - contact)
        v2 = self.damping * v2 + self.timestep / MASS * contact
        x1 = x1 + self.timestep * v1
        x2 = x2 + self.timestep * v2
        error = 10 * (x2 - 1).square() + 0.1 * ((x1 - 1).square() + v1.square() + v2.square())
        return endless(torch.stack([x1, x2, v1, v2], -1), error + push.square())
