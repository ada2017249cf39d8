"""The mean of one number for each trajectory, with its standard error."""

import math
from dataclasses import dataclass

import numpy as np

from .covariance import Array


@dataclass(frozen=True)
class Mean:
    value: float = math.nan
    se: float = math.nan

    @classmethod
    def of(cls, samples: Array) -> "Mean":
        """Samples that are not finite are left out."""
        finite = samples[np.isfinite(samples)]
        if len(finite) < 2:
            return cls()
        unit = np.abs(finite).max() or 1.0
        se = unit * (finite / unit).std(ddof=1) / math.sqrt(len(finite))
        return cls(float(finite.mean()), float(se))

    def beyond(self, errors: float, allowance: float = 0.0) -> bool:
        return abs(self.value) > errors * self.se + allowance

    def low(self, errors: float) -> float:
        return self.value - errors * self.se

    def high(self, errors: float) -> float:
        return self.value + errors * self.se
