"""Values by step, in tensors that are allocated once."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor


class Columns:
    """A small tensor kept from each step would split the heap, and send every later step's
    temporaries to memory that is not in the cache."""

    def __init__(self, steps: int) -> None:
        self.steps = steps
        self.whole: list[list[Any]] = []
        """For each group, [step, ...] with 0 where a value was None, or None if it always was."""

    def write(self, step: int, *groups: Sequence[Tensor | None]) -> None:
        self.whole = self.whole or [[None] * len(group) for group in groups]
        for columns, group in zip(self.whole, groups, strict=True):
            for k, x in enumerate(group):
                if x is not None:
                    if columns[k] is None:
                        columns[k] = x.new_zeros(self.steps, *x.shape)
                    columns[k][step] = x
