"""A place where the loss jumps, and how many trajectories crossed it."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

FEWEST_CROSSINGS = 6
"""Below this many, the score estimator has seen too little of a jump to bound any error."""


@dataclass(frozen=True)
class Jump:
    place: str
    crossed: int
    watched: int
    """How many trajectories were looked at. They are the batch's first."""

    def merge(self, other: Self) -> Self:
        return type(self)(self.place, self.crossed + other.crossed, self.watched + other.watched)

    def crossings(self, n: int) -> float:
        """How many of all `n` trajectories can be relied on to have crossed it."""
        rate = max(self.crossed - 2 * math.sqrt(self.crossed), 0.0) / self.watched
        return self.crossed + rate * max(n - self.watched, 0)

    def is_rare(self, n: int) -> bool:
        return self.crossings(n) < FEWEST_CROSSINGS

    def describe(self, n: int) -> str:
        among = f"the first {self.watched}" if self.watched < n else self.watched
        return f"a jump at {self.place}, which {self.crossed} of {among} trajectories crossed"


def early_ends(lengths: NDArray[np.int64]) -> tuple[Jump, ...]:
    """Where the code cannot be read, episodes of unequal lengths show a jump.

    `lengths` says how many trajectories lasted each number of steps.
    """
    crossed = int(lengths.sum() - lengths.max())
    return (Jump("the end of an episode", crossed, int(lengths.sum())),) if crossed else ()
