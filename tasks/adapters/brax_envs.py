"""The environments of Brax and MuJoCo Playground by name. Each library loads on first use."""

from collections.abc import Callable, Iterable
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import torch

from ..spec.errors import did_you_mean

if TYPE_CHECKING:
    from .jax.environment import JaxEnv


def brax(
    id: str,
    dtype: torch.dtype = torch.float32,
    solver_iterations: int | None = None,
    action_repeat: int = 1,
    episode_length: int | None = None,
    **options: Any,
) -> "JaxEnv":
    """An environment of Brax. Other arguments, such as `backend`, go to its class.

    `solver_iterations` sets MJX's solver, which has a backward pass only with 1. `action_repeat`
    and `episode_length` are those of Brax's trainers.
    """
    require("brax", "brax")

    def make() -> Any:
        from brax import envs

        from .jax.episodes import RepeatsAndLimit

        _require_known(id, vars(envs)["_envs"], "Brax")
        env = envs.get_environment(id, **options)
        if solver_iterations is not None:
            if env.backend != "mjx":
                raise ValueError(f"solver_iterations is for `backend: mjx`, found {env.backend}")
            env.sys = env.sys.tree_replace({"opt.iterations": solver_iterations})
        plain = action_repeat == 1 and episode_length is None
        return env if plain else RepeatsAndLimit(env, action_repeat, episode_length)

    return _built(make, dtype)


def playground(
    id: str,
    dtype: torch.dtype = torch.float32,
    solver_iterations: int | None = None,
    impl: str = "jax",
    **config: Any,
) -> "JaxEnv":
    """A task of MuJoCo Playground. Other arguments change its configuration.

    `solver_iterations` sets MJX's solver, which has a backward pass only with 1.
    """
    require("mujoco_playground", "playground")

    def make() -> Any:
        from mujoco_playground import registry

        _require_known(id, registry.ALL_ENVS, "MuJoCo Playground")
        env = registry.load(id, config_overrides=_dotted(config | {"impl": impl}))
        if solver_iterations is not None:  # Its tasks have no public way to change their model.
            env._mjx_model = env.mjx_model.tree_replace({"opt.iterations": solver_iterations})
        return env

    return _built(make, dtype)


def require(module: str, package: str) -> None:
    if find_spec(module) is None:
        raise ModuleNotFoundError(f"this needs {module}; install it with `pip install {package}`")


def _built(make: Callable[[], Any], dtype: torch.dtype) -> "JaxEnv":
    """A model takes the precision that JAX has when it is built."""
    from .jax.environment import JaxEnv
    from .jax.runtime import configured, needs_x64

    with configured(x64 := needs_x64(dtype)):
        return JaxEnv(make(), x64)


def _require_known(name: str, known: Iterable[str], library: str) -> None:
    if name not in known:
        hint = did_you_mean(name, known, f"use one of {', '.join(sorted(known))}")
        raise ValueError(f"{name!r} is not an environment of {library}{hint}")


def _dotted(config: dict[str, Any]) -> dict[str, Any]:
    """So that one entry of a nested table leaves the others as they are."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        inner = _dotted(value) if isinstance(value, dict) else None
        flat |= {key: value} if inner is None else {f"{key}.{k}": x for k, x in inner.items()}
    return flat
