"""The problems that the benchmarks share."""

from .feedback import HELD_OUT, PROBLEMS, TRUTH_SEED, FullyObserved, Problem
from .held_out import Drone, Lorenz, Parking, Rattle

__all__ = [
    "HELD_OUT",
    "PROBLEMS",
    "TRUTH_SEED",
    "Drone",
    "FullyObserved",
    "Lorenz",
    "Parking",
    "Problem",
    "Rattle",
]
