"""What an optimizer may ask about the loss around the present parameters."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

# From the policy's natural step, the search reaches 4**6 times as far or as near.
_FACTOR, _TRIALS = 4.0, 6


@dataclass(frozen=True)
class Landscape:
    """Vectors are flat, in the order of `parameters`."""

    parameters: Sequence[Tensor]
    natural_step: Callable[[Tensor], float]
    """The distance along a unit vector that moves a trajectory's actions by one std in all."""
    losses: Callable[[Tensor | None], Tensor] | None
    """Each trajectory's loss with an offset on the parameters. Every call has the same noise and
    costs a rollout. None if the simulator cannot be run again."""

    def flatten(self, parts: Mapping[Tensor, Tensor]) -> Tensor:
        pieces = [parts[p] if p in parts else torch.zeros_like(p) for p in self.parameters]
        return torch.cat([piece.flatten().double() for piece in pieces])


def line_minimum(
    losses: Callable[[Tensor | None], Tensor], direction: Tensor, guess: float
) -> float | None:
    """The multiple of `direction` with the lowest loss, or None if the loss falls nowhere.

    Multiples a factor of 4 apart bracket the minimum, and the curvature of the parabola through
    the best three places it between them.
    """
    here = losses(None)
    kept = here.isfinite()

    def rise(multiple: float) -> float:
        change = (losses(multiple * direction) - here)[kept].mean().item()
        return change if math.isfinite(change) else math.inf

    rises = {0.0: 0.0, guess: rise(guess)}
    for _ in range(_TRIALS):
        best = min(rises, key=rises.__getitem__)
        if 0 < best < max(rises):
            break
        further = _FACTOR * best or min(filter(None, rises)) / _FACTOR
        rises[further] = rise(further)
    multiples = sorted(rises)
    best = min(multiples, key=rises.__getitem__)
    if best in (0, multiples[-1]):
        return best or None
    near, far = multiples[multiples.index(best) - 1], multiples[multiples.index(best) + 1]
    falling = (rises[best] - rises[near]) / (best - near)
    curvature = 2 * ((rises[far] - rises[best]) / (far - best) - falling) / (far - near)
    return (near + best) / 2 - falling / curvature if 0 < curvature < math.inf else best
