"""The built-in policies."""

from .tasks.actors import MineralActor
from .tasks.policies import MLP, CategoricalMLP, Linear, OpenLoop
from .tasks.routing import EdgeNetwork, EdgeScores

__all__ = [
    "MLP",
    "CategoricalMLP",
    "EdgeNetwork",
    "EdgeScores",
    "Linear",
    "MineralActor",
    "OpenLoop",
]
