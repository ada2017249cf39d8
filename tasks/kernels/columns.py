"""Values by step, in tensors that are allocated once."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor


class Columns:
    """A small tensor kept from each step would split the heap, and send every later step's
    temporaries to memory that is not in the cache."""

    def __init__(self, steps: int) -> None:
        self.steps = steps
        self.whole: dict[int, Tensor] = {}
        self.rows: dict[int, Sequence[Tensor]] = {}
        self.width = 0

    def write(self, step: int, values: Sequence[Tensor | None]) -> None:
        self.width = len(values)
        for k, x in enumerate(values):
            if x is not None:
                if k not in self.rows:
                    self.whole[k] = x.new_zeros(self.steps, *x.shape)
                    self.rows[k] = self.whole[k].unbind()
                self.rows[k][step].copy_(x)

    def read(self, step: int) -> list[Tensor]:
        return [self.rows[k][step] for k in range(self.width)]

    def by_trajectory(self) -> list[Any]:
        """Each as [trajectory, step, ...], with 0 where it was None, or None if it always was."""
        whole = map(self.whole.get, range(self.width))
        return [x if x is None else x.transpose(0, 1) for x in whole]
