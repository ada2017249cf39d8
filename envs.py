"""The built-in environments."""

from .tasks.environments import (
    LQR,
    Ant,
    Balance,
    BallWall,
    CartPole,
    Cheetah,
    DoublePendulum,
    Heaviside,
    Hopper,
    Pendulum,
    Pivot,
    PlanarHopper,
    Pushing,
)
from .tasks.routing import Routing

__all__ = [
    "LQR",
    "Ant",
    "Balance",
    "BallWall",
    "CartPole",
    "Cheetah",
    "DoublePendulum",
    "Heaviside",
    "Hopper",
    "Pendulum",
    "Pivot",
    "PlanarHopper",
    "Pushing",
    "Routing",
]
