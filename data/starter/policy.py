"""Any torch module will do. It returns the action's mean, or (mean, std), or a distribution."""

from torch import nn


def make_policy(observation_size: int, action_size: int, width: int = 16) -> nn.Module:
    """gradsweep supplies the two sizes, and the workflow the rest."""
    return nn.Sequential(
        nn.Linear(observation_size, width),
        nn.Tanh(),
        nn.Linear(width, action_size),
    )
