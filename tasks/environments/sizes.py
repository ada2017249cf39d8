"""The sizes that a policy needs to know about an environment, pure or stateful."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from ..adapters import adapt, runs_own_analysis
from ..core.env_adapters import Wrapped
from ..core.placement import draws_on_host
from ..core.randomness import preserved_globals


def action_size(env: Any) -> int:
    """The length of an action, or the number of choices if actions are discrete."""
    env = adapt(env)
    for name in ("action_size", "num_actions"):
        if hasattr(env, name):
            return int(getattr(env, name))
    raise TypeError(
        "an environment needs `action_size` (pure) or `num_actions` (stateful); "
        f"{type(env).__name__} has neither"
    )


def observation_size(env: Any) -> int | dict[str, int]:
    """The numbers in one trajectory's observation, by key if it is a dict.

    It is measured, because simulators are known to declare a wrong `num_obs`. A stateful
    environment is reset to do so. The global generators are left as they were.
    """
    if runs_own_analysis(env):  # It has no observations to measure.
        return int(env.observation_size)
    observation = example_observation(env)
    if isinstance(observation, Mapping):
        return {key: math.prod(part.shape[1:]) for key, part in observation.items()}
    return math.prod(observation.shape[1:])


def example_observation(env: Any) -> Any:
    """A batch of observations, for their shapes and types."""
    with preserved_globals(torch.empty(0).device):
        return _first_observation(adapt(env))


def _first_observation(env: Any) -> Any:
    if isinstance(env, Wrapped):
        return env.blank_observation()
    if hasattr(env, "transition"):
        with draws_on_host():
            state = env.init(2, torch.Generator().manual_seed(0))
        return env.observe(state)
    observation = env.reset()
    return observation[0] if isinstance(observation, tuple) else observation
