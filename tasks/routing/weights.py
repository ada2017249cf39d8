"""TSPLIB's distance functions and matrix layouts, as its 1995 documentation defines them."""

from collections.abc import Callable

import numpy as np

Array = np.ndarray


def _nearest(values: Array) -> Array:
    return np.asarray(np.floor(values + 0.5))


def _norm(order: float) -> Callable[[Array], Array]:
    return lambda points: np.linalg.norm(points[:, None] - points, order, axis=-1)


def _rounded(order: float) -> Callable[[Array], Array]:
    return lambda points: _nearest(_norm(order)(points))


def _pseudo_euclidean(points: Array) -> Array:
    return np.asarray(np.ceil(np.sqrt(np.square(points[:, None] - points).sum(-1) / 10)))


def _geographical(points: Array) -> Array:
    """Coordinates are degrees.minutes. The published lengths rest on these two constants."""
    degrees = np.trunc(points)
    latitude, longitude = (3.141592 * (degrees + 5 * (points - degrees) / 3) / 180).T
    apart = np.cos(longitude[:, None] - longitude)
    near, far = np.cos(latitude[:, None] - latitude), np.cos(latitude[:, None] + latitude)
    cosine = np.clip(((1 + apart) * near - (1 - apart) * far) / 2, -1, 1)
    return np.asarray(np.floor(6378.388 * np.arccos(cosine) + 1))


# The number of coordinates, and the distances between points `[cities, coordinates]`.
METRICS: dict[str, tuple[int, Callable[[Array], Array]]] = {
    "EUC_2D": (2, _rounded(2)),
    "EUC_3D": (3, _rounded(2)),
    "MAN_2D": (2, _rounded(1)),
    "MAN_3D": (3, _rounded(1)),
    "MAX_2D": (2, _rounded(np.inf)),
    "MAX_3D": (3, _rounded(np.inf)),
    "CEIL_2D": (2, lambda points: np.ceil(_norm(2)(points))),
    "ATT": (2, _pseudo_euclidean),
    "GEO": (2, _geographical),
}

# Which entries are listed, in row order. A triangle by columns is the other triangle by rows.
LAYOUTS: dict[str, Callable[[Array, Array], Array]] = {
    "FULL_MATRIX": lambda row, column: np.ones_like(row, dtype=bool),
    "UPPER_ROW": np.less,
    "LOWER_ROW": np.greater,
    "UPPER_DIAG_ROW": np.less_equal,
    "LOWER_DIAG_ROW": np.greater_equal,
    "UPPER_COL": np.greater,
    "LOWER_COL": np.less,
    "UPPER_DIAG_COL": np.greater_equal,
    "LOWER_DIAG_COL": np.less_equal,
}
