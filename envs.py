"""The built-in environments."""

from .tasks.environments import (
    LQR,
    Balance,
    BallWall,
    CartPole,
    DoublePendulum,
    Heaviside,
    Hopper,
    Pendulum,
    Pivot,
    Pushing,
)
from .tasks.routing import Routing

__all__ = [
    "LQR",
    "Balance",
    "BallWall",
    "CartPole",
    "DoublePendulum",
    "Heaviside",
    "Hopper",
    "Pendulum",
    "Pivot",
    "Pushing",
    "Routing",
]
