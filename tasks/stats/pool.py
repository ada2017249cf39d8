"""The updates of a training run that an analysis may learn from.

The gradient turns as the policy moves, so only scalars are kept. All of them are result variables,
which is why a log can be pooled afterwards just as a run pools itself.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..spec.results import Result
from .covariance import Array

Update = Mapping[str, Any]
"""Plain numbers and text by variable. Those of the estimators are in turn by estimator."""

OVERALL = (
    *("trajectory_count", "bias_squared", "bias_detectable", "jump", "jump_crossings"),
    *("recommended", "recommended_for", "recommended_before"),
    *("unseen_weight", "outlier_weight", "unevenness"),
)
BY_ESTIMATOR = (
    *("variance", "variance_scatter", "tail_index", "nonfinite", "alpha"),
    *("gradient_norm", "gradient_detectable", "true_cosine", "true_cosine_se"),
    *("bias_squared_by_estimator", "bias_detectable_by_estimator"),
)
# The problem has changed where a variance has moved by this factor and so many standard errors.
SHIFT, SURE_SHIFT = 1.5, 4.0
SHORTEST_STRETCH = 4
# Until so many updates are pooled, the pool is only filling up.
SETTLED = 5


def update_of(result: Result) -> Update:
    values, names = result.values, list(map(str, result.labels["estimator"]))
    overall = {key: np.asarray(values[key]).item() for key in OVERALL if key in values}
    columns = {key: zip(names, map(float, values[key]), strict=True) for key in BY_ESTIMATOR}
    return overall | {key: dict(pairs) for key, pairs in columns.items()}


@dataclass(frozen=True)
class Series:
    """Updates from the oldest to the latest. Calling it gives one variable of each."""

    rows: Sequence[Update]

    def __call__(self, variable: str, estimator: str | None = None) -> Array:
        found = [row[variable] for row in self.rows]
        return np.array([x.get(estimator, math.nan) for x in found] if estimator else found, float)

    def measuring(self, estimator: str) -> "Series":
        return Series([x for x in self.rows if math.isfinite(x["variance"].get(estimator, np.nan))])


class Pool:
    """Remembers enough to pool `size` updates, and forgets those from before a clear change."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.updates: tuple[Update, ...] = ()

    def add(self, result: Result) -> None:
        """Results with no estimate of the errors, such as those of routing, are passed over."""
        if self.size > 1 and result.values.keys() >= {*BY_ESTIMATOR}:
            rows = (*self.updates, update_of(result))[1 - self.size :]
            logs = (np.log(Series(rows)("variance", x) + 1e-300) for x in ("score", "pathwise"))
            self.updates = rows[max(map(_last_shift, logs)) :]

    def state_dict(self) -> dict[str, Any]:
        return {"pool": list(self.updates)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.updates = tuple(state.get("pool", ()))


def _last_shift(logs: Array) -> int:
    """Where the series last moved to another level, or 0."""
    count = len(logs)
    for k in range(count - SHORTEST_STRETCH, SHORTEST_STRETCH - 1, -1):
        before, after = logs[:k], logs[k:]
        if (shift := abs(after.sum() / len(after) - before.sum() / k)) > math.log(SHIFT):
            scatter = (k * before.var() + len(after) * after.var()) / (count - 2)
            if shift > SURE_SHIFT * math.sqrt(scatter * count / (k * len(after))):
                return k
    return 0
