"""Other libraries' environments and policies. Importing this imports none of the libraries."""

import inspect
import sys
from functools import partial
from typing import Any

from torch import nn

from ..compiler.identity import identity
from ..spec.settings import Settings
from .gymnasium_env import GymnasiumEnv
from .jax_policy import JaxPolicy
from .torchrl_env import TorchRLEnv

__all__ = [
    "GymnasiumEnv",
    "TorchRLEnv",
    "adapt",
    "adapt_value",
    "is_flax_module",
    "runs_own_analysis",
]

_TORCHRL = ("torchrl", "EnvBase")


def runs_own_analysis(env: Any) -> bool:
    """Whether it has an `analysis` method, as a routing problem does.

    TorchRL's batched environments pass an unknown name on to their workers, so they are not asked.
    """
    return _TORCHRL not in _bases(env) and hasattr(env, "analysis")


def adapt(env: Any, settings: Settings | None = None) -> Any:
    """Wrap a TorchRL, Gymnasium or JAX environment. Anything else is returned as it is."""
    settings = settings or Settings()
    bases = _bases(env)
    if _TORCHRL in bases:
        return TorchRLEnv(env, min(settings.block, settings.trajectories))
    if _follows_gymnax(task := env[0] if type(env) is tuple and len(env) == 2 else env):
        from .jax.environment import JaxEnv
        from .jax.gymnax_env import Gymnax

        return JaxEnv(Gymnax(task, task.default_params if task is env else env[1]))
    if hasattr(env, "num_actions"):
        # Some differentiable simulators inherit from Gymnasium and already follow our convention.
        return env
    if ("gymnasium", "VectorEnv") in bases:
        env = GymnasiumEnv(env)
        if settings.warmup and env.resets_late:
            raise ValueError(
                "warmup needs a vector environment that resets in the step that ends an episode; "
                "make it with gymnasium.make_vec(id, num_envs, vectorization_mode='sync', "
                "vector_kwargs={'autoreset_mode': 'SameStep'})"
            )
    elif ("gymnasium", "Env") in bases:
        raise TypeError(
            "a Gymnasium environment must be a vector environment; use gymnasium.make_vec, "
            "or `env: {name: gymnasium, id: ...}` in a workflow"
        )
    elif _follows_brax(env):
        from .jax.environment import JaxEnv

        return JaxEnv(env)
    return env


def adapt_value(value: Any) -> Any:
    """A value function whose code reaches JAX and not torch, as a torch module."""
    if value is None or isinstance(value, nn.Module) or sys.modules.get("jax") is None:
        return value
    from .jax.environment import LIBRARIES

    reached = identity([value], ["__call__"], LIBRARIES).packages
    in_jax = "torch" not in reached and not reached.isdisjoint(LIBRARIES)
    return JaxPolicy(partial(_without_params, value), ()) if in_jax else value


def _without_params(function: Any, _: Any, observation: Any) -> Any:
    return function(observation)


def _follows_gymnax(env: Any) -> bool:
    """Its spaces are methods, where those of Gymnasium are attributes."""
    spaced = inspect.ismethod(getattr(env, "action_space", None)) and hasattr(env, "step")
    return sys.modules.get("jax") is not None and spaced


def _follows_brax(env: Any) -> bool:
    """Whoever wrote it in JAX has imported JAX."""
    methods = all(hasattr(env, name) for name in ("reset", "step", "action_size"))
    return sys.modules.get("jax") is not None and methods and not hasattr(env, "transition")


def _bases(env: Any) -> set[tuple[str, str]]:
    return {(cls.__module__.partition(".")[0], cls.__name__) for cls in type(env).__mro__}


def is_flax_module(policy: Any) -> bool:
    return ("flax", "Module") in _bases(policy)
