"""Other libraries' environments and policies. Importing this imports none of the libraries."""

import sys
from typing import Any

from ..spec.settings import Settings
from .gymnasium_env import GymnasiumEnv
from .torchrl_env import TorchRLEnv

__all__ = ["GymnasiumEnv", "TorchRLEnv", "adapt", "is_flax_module", "runs_own_analysis"]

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


def _follows_brax(env: Any) -> bool:
    """Whoever wrote it in JAX has imported JAX."""
    methods = all(hasattr(env, name) for name in ("reset", "step", "action_size"))
    return sys.modules.get("jax") is not None and methods and not hasattr(env, "transition")


def _bases(env: Any) -> set[tuple[str, str]]:
    return {(cls.__module__.partition(".")[0], cls.__name__) for cls in type(env).__mro__}


def is_flax_module(policy: Any) -> bool:
    return ("flax", "Module") in _bases(policy)
