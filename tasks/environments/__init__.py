"""The built-in environments, one a file. `catalog.py` gives each its name in workflows."""

from .balance import Balance
from .ball_wall import BallWall
from .cartpole import CartPole
from .double_pendulum import DoublePendulum
from .heaviside import Heaviside
from .hopper import Hopper
from .lqr import LQR
from .pendulum import Pendulum
from .pivot import Pivot
from .pushing import Pushing
from .robots.ant import Ant
from .robots.cheetah import Cheetah
from .robots.planar_hopper import PlanarHopper
from .sizes import action_size, observation_size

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
    "action_size",
    "observation_size",
]
