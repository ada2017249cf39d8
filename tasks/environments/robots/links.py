"""A robot as a tree of links, each made of capsules and joined to its parent by a hinge."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Vector = tuple[float, float, float]
"""x is forward and z is up."""
Array = NDArray[np.float64]

DENSITY = 1000.0
ORIGIN: Vector = (0, 0, 0)


class Capsule(NamedTuple):
    """All points within `radius` of a segment. With both ends at one place it is a sphere."""

    start: Vector
    end: Vector
    radius: float

    @property
    def ends(self) -> list[Vector]:
        return [self.start] if self.start == self.end else [self.start, self.end]

    @property
    def centre(self) -> Array:
        return np.array(np.add(self.start, self.end) / 2)

    @property
    def mass(self) -> float:
        return sum(self._masses)

    def inertia(self, about: Array) -> Array:
        (ball, tube), r, length = self._masses, self.radius, math.dist(self.start, self.end)
        along = (tube / 2 + 0.4 * ball) * r**2
        across = tube * (r**2 / 4 + length**2 / 12)
        across += ball * (0.4 * r**2 + 0.375 * r * length + length**2 / 4)
        axis, shift = np.subtract(self.end, self.start) / (length or 1), self.centre - about
        own = across * np.eye(3) + (along - across) * np.outer(axis, axis)
        return np.array(own + self.mass * (shift @ shift * np.eye(3) - np.outer(shift, shift)))

    @property
    def _masses(self) -> tuple[float, float]:
        """Of the two caps together, and of the cylinder between them."""
        disc = DENSITY * math.pi * self.radius**2
        return disc * 4 / 3 * self.radius, disc * math.dist(self.start, self.end)


class Link(NamedTuple):
    """Its origin is its hinge. With all hinges at 0, every link's axes are the torso's.

    The first link is the torso, which floats freely and has only capsules.
    """

    capsules: list[Capsule]
    parent: int = -1
    anchor: Vector = ORIGIN
    """Where the hinge is, from the parent's origin."""
    axis: Vector = (0, 1, 0)
    limits: tuple[float, float] = (0, 0)
    spring: float = 0
    damping: float = 0

    @property
    def mass(self) -> float:
        return sum(x.mass for x in self.capsules)

    @property
    def centre(self) -> Array:
        return np.array(sum(x.mass / self.mass * x.centre for x in self.capsules))

    @property
    def inertia(self) -> Array:
        """About the centre of mass."""
        return np.array(sum(x.inertia(self.centre) for x in self.capsules))
