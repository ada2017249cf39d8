"""Each trajectory's loss at a few distances along a line, all on the same noise."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from .covariance import Array
from .mean import Mean

Losses = Mapping[float, Array]
"""From a distance to each trajectory's loss there. Steps are positive, and 0 is among them."""


class Line:
    """`falls[d]` is each trajectory's loss at 0 less its loss at distance d.

    A distance at which the simulation diverges is no step to take, however low the loss of the
    trajectories that are left. Its falls are all NaN.
    """

    @np.errstate(all="ignore")
    def __init__(self, losses: Losses) -> None:
        self.distances = sorted(losses)
        self.steps = [x for x in self.distances if x > 0]
        centre = np.asarray(losses[0.0], np.float64)
        lost = np.sum(~np.isfinite(centre))
        self.falls: dict[float, Array] = {}
        for distance in self.distances:
            fall = centre - losses[distance]
            # A simulator that loses some trajectories at 0 will lose others elsewhere.
            diverges = np.sum(~np.isfinite(losses[distance])) > lost + 3 * math.sqrt(2 * lost)
            self.falls[distance] = np.where(diverges | ~np.isfinite(fall), np.nan, fall)
        self.means = {distance: Mean.of(fall) for distance, fall in self.falls.items()}

    def diverges(self, distance: float) -> bool:
        return math.isnan(self.means[distance].value)

    def derivative(self, order: int, through: Sequence[float], at: float = 0.0) -> Array:
        """Of each trajectory's loss, by the polynomial through these distances."""
        weights = stencil(order, [x - at for x in through])
        terms = [w * self.falls[x] for w, x in zip(weights, through, strict=True)]
        return np.asarray(-np.sum(terms, axis=0))


def ratio(a: float, b: float) -> float:
    """Of two distances. The search makes them from each other by round factors, so without the
    rounding here, their last bits would decide a comparison with such a factor."""
    return round(a / b, 6)


def apart(a: float, b: float) -> float:
    """By what factor the sizes of two distances differ."""
    return ratio(max(abs(a), abs(b)), min(abs(a), abs(b)))


def stencil(order: int, points: Sequence[float]) -> Array:
    """Weights on the values at `points` that give their polynomial's derivative at 0."""
    unit = max(map(abs, points))
    nodes, weights = np.array(points) / unit, []
    for k, node in enumerate(nodes):
        others = np.delete(nodes, k)
        weights.append(np.poly(others)[-1 - order] / np.prod(node - others))
    return np.asarray(np.multiply(weights, math.factorial(order) / unit**order))
