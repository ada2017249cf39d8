"""Other libraries' environments as stateful ones. Importing this imports none of the libraries."""

from typing import Any

from ..settings import Settings
from .gymnasium_env import GymnasiumEnv
from .torchrl_env import TorchRLEnv

__all__ = ["GymnasiumEnv", "TorchRLEnv", "adapt"]


def adapt(env: Any, settings: Settings | None = None) -> Any:
    """Wrap a TorchRL or Gymnasium environment. Anything else is returned as it is."""
    settings = settings or Settings()
    bases = {(cls.__module__.partition(".")[0], cls.__name__) for cls in type(env).__mro__}
    if ("torchrl", "EnvBase") in bases:
        return TorchRLEnv(env, min(settings.block, settings.trajectories))
    if hasattr(env, "num_actions"):
        # Some differentiable simulators inherit from Gymnasium and already follow our convention.
        return env
    if ("gymnasium", "VectorEnv") in bases:
        env = GymnasiumEnv(env)
        if settings.warmup and env.resets_late:
            raise ValueError(
                "warmup needs a vector environment that resets in the step that ends an episode; "
                "make it with autoreset_mode='SameStep'"
            )
    elif ("gymnasium", "Env") in bases:
        raise TypeError(
            "a Gymnasium environment must be a vector environment; use gymnasium.make_vec, "
            "or `env: {name: gymnasium, id: ...}` in a workflow"
        )
    return env
