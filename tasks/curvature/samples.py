"""What the curvature stage keeps of each trajectory."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self, TypeVar

import numpy as np

from ..core.precision import Precision
from ..spec.usage import Usage
from ..stats.covariance import Array

Key = TypeVar("Key")


@dataclass(frozen=True)
class Samples:
    """A few numbers for each trajectory, by name. NaN where one was not measured."""

    columns: dict[str, Array]
    count: int = 0
    failure: str = ""
    """Why the simulator gave no sound second derivative."""
    usage: Usage = field(default_factory=Usage)
    precision: Precision = field(default_factory=Precision)
    losses: dict[float, Array] = field(default_factory=dict)
    """The loss at each distance against the direction."""
    scale: float = math.nan
    """The natural step."""
    step_error: str = ""
    """What the user's code raised at a long step, if it did."""

    def __getitem__(self, name: str) -> Array:
        return self.columns.get(name, np.full(self.count, np.nan))

    def merge(self, other: Self) -> Self:
        def joined(first: Mapping[Key, Array], second: Mapping[Key, Array]) -> dict[Key, Array]:
            gaps = np.full(self.count, np.nan), np.full(other.count, np.nan)
            return {
                key: np.concatenate([first.get(key, gaps[0]), second.get(key, gaps[1])])
                for key in {**first, **second}
            }

        return type(self)(
            joined(self.columns, other.columns),
            self.count + other.count,
            self.failure or other.failure,
            self.usage.merge(other.usage),
            self.precision.merge(other.precision),
            joined(self.losses, other.losses),
            self.scale if self.count else other.scale,
            self.step_error or other.step_error,
        )
