"""What is kept of the per-trajectory gradients, in float64 and with no n-by-parameters array.

Means, variances and covariances are exact. Standard errors, cross-validation and the bias test need
to compare trajectories with each other. For them, trajectories are dealt into `GROUPS` groups, and
each group's sum is kept, folded into `SKETCH` numbers with random signs if it is longer than that.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Self

import numpy as np
from numpy.typing import NDArray

from .covariance import Array, RunningCovariance

GROUPS = 32
SKETCH = 512

FiniteMask = tuple[bool, ...]
"""Which estimators are finite on a trajectory. Moments are kept apart for each mask, so a NaN in
one estimator does not cost the others that trajectory."""


@dataclass(frozen=True)
class Moments:
    running: RunningCovariance
    group_sums: Array
    """[group, estimator, sketch]"""
    groups: NDArray[np.int64]
    """[trajectory]"""
    products: Array
    """[trajectory, estimator, estimator]: inner products of a trajectory's gradients."""
    deviations: Array
    """The same for its sketch's deviations from the block's mean."""

    @cached_property
    def group_sizes(self) -> NDArray[np.int64]:
        return np.bincount(self.groups, minlength=GROUPS)

    @cached_property
    def terms(self) -> Array:
        """[estimator, term, sketch]. The terms are the mean, and each group's summed deviation."""
        sums = self.group_sums.swapaxes(0, 1)
        terms = np.empty((len(sums), 1 + GROUPS, sums.shape[2]))
        mean = np.divide(sums.sum(1, keepdims=True), self.running.count, out=terms[:, :1])
        np.subtract(sums, self.group_sizes.astype(float)[:, None] * mean, out=terms[:, 1:])
        return terms

    @cached_property
    def _term_products(self) -> Array:
        count, length, _ = self.terms.shape
        flat = self.terms.reshape(count * length, -1)
        products: Array = (flat @ flat.T).reshape(count, length, count, length)
        return products.swapaxes(1, 2).reshape(count**2, -1)

    def term_products(self, left: Array, right: Array) -> Array:
        """[..., term, term], between the estimators' sums with the weights [..., estimator]."""
        pairs, length = left[..., None] * right[..., None, :], 1 + GROUPS
        found = pairs.reshape(-1, len(self.terms) ** 2) @ self._term_products
        return found.reshape(*pairs.shape[:-2], length, length)

    def merge(self, other: Self) -> Self:
        return type(self)(
            self.running.merge(other.running),
            self.group_sums + other.group_sums,
            np.concatenate([self.groups, other.groups]),
            np.concatenate([self.products, other.products]),
            np.concatenate([self.deviations, other.deviations]),
        )


def pooled(moments: Mapping[FiniteMask, Moments], estimators: Sequence[int]) -> Moments | None:
    """The moments of the trajectories on which all of `estimators` are finite."""
    parts = [moments[mask] for mask in sorted(moments) if all(mask[k] for k in estimators)]
    return reduce(Moments.merge, parts) if parts else None
