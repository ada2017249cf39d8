"""What an optimizer may ask about the loss around the present parameters."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Landscape:
    """Vectors are flat, in the order of `parameters`."""

    parameters: Sequence[Tensor]
    natural_step: Callable[[Tensor], float]
    """The distance along a unit vector that moves a trajectory's actions by one std in all."""

    def flatten(self, parts: Mapping[Tensor, Tensor]) -> Tensor:
        pieces = [parts[p] if p in parts else torch.zeros_like(p) for p in self.parameters]
        return torch.cat([piece.flatten().double() for piece in pieces])
