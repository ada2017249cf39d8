"""An environment in Brax's convention, behind the same adapter as a pure torch one."""

import copy
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

import jax
import numpy as np
import torch
from cachetools import LRUCache
from torch import Tensor

from ...compiler.identity import Identity, identity
from ...core.actor import Actor
from ...core.env_adapters import PureEnv, Transition, Wrapped, declared_not_differentiable
from ...core.randomness import BatchKey, Purpose, Stream, preserved_globals
from ...core.trees import Tree, tree_map
from .episodes import RepeatsAndLimit
from .physics import Reset, Step
from .runtime import configured, jax_dtype, needs_x64, torch_dtype
from .tracing import Shape

Traced = TypeVar("Traced")

LIBRARIES = (
    *("jax", "jaxlib", "flax", "equinox", "brax", "gymnax"),
    *("mujoco", "mujoco_playground", "ml_collections"),
)
TRACES = LRUCache[Identity, dict[Hashable, Any]](16)
"""By all that an environment's methods can read. So a change to it is never answered from here."""

# gradsweep maps over trajectories and ends episodes by itself.
_NEEDLESS_WRAPPERS = {
    ("brax", "VmapWrapper"),
    ("brax", "AutoResetWrapper"),
    ("mujoco_playground", "BraxAutoResetWrapper"),
}


class JaxEnv(Wrapped):
    """`x64` says that `env` was built with JAX's 64-bit types, and so must run with them."""

    def __init__(self, env: Any, x64: bool = False) -> None:
        self.env, self.x64 = _as_configured(_unbatched(env)), x64
        self.action_size = int(env.action_size)
        self._traces = TRACES.setdefault(self._identity(), {})

    def adapter(self) -> "JaxAdapter":
        return JaxAdapter(self)

    def blank_observation(self) -> Tree:
        known = (x for x in self._traces.values() if isinstance(x, Reset))
        reset = next(known, None) or self.traced_reset(torch.float64 if self.x64 else torch.float32)
        shapes = reset.observe(reset.arrays)
        return jax.tree.map(lambda x: torch.zeros(1, *x.shape, dtype=torch_dtype(x.dtype)), shapes)

    def traced_reset(self, dtype: torch.dtype) -> Reset:
        if dtype not in (torch.float32, torch.float64):
            raise ValueError(f"a JAX environment needs a float32 or float64 policy, found {dtype}")
        x64 = self.x64 or needs_x64(dtype)
        return self._once((dtype, x64), lambda: Reset(self.env, dtype, x64))

    def traced_step(self, reset: Reset, action: Tensor) -> Step:
        with configured(reset.x64):
            dtype = jax.dtypes.canonicalize_dtype(jax_dtype(action.dtype))
        shape = Shape(tuple(action.shape[1:]), dtype)
        step = self._once((reset, shape), lambda: Step(self.env, reset, shape))
        if reset.dtype == torch.float64 and step.precision != torch.float64:
            raise ValueError(
                "the policy is float64, but the environment's step computes in "
                f"{str(step.precision).removeprefix('torch.')}. Build the environment after "
                "jax.config.update('jax_enable_x64', True) and remove its casts, or use a float32 "
                "policy"
            )
        return step

    def why_not_differentiable(self, step: Step) -> str:
        env = self.env.env if isinstance(self.env, RepeatsAndLimit) else self.env
        if declared := declared_not_differentiable(env) or getattr(env, "stops_gradients", ""):
            return declared
        model = getattr(env, "mjx_model", None) or getattr(env, "sys", None)
        if getattr(getattr(model, "impl", None), "value", "jax") == "warp":
            return "MuJoCo Warp has no derivatives; set `impl` to jax"
        if not (reason := step.no_reverse_mode):
            return ""
        iterations = getattr(getattr(model, "opt", None), "iterations", 1)
        if "while_loop" in reason and iterations > 1:
            return (
                f"MJX's solver loops for up to {iterations} iterations, and JAX cannot go back "
                "through that loop; set the model's opt.iterations to 1 (in a workflow, "
                "`solver_iterations: 1`)"
            )
        hint = "; use lax.scan with a fixed number of steps" if "while_loop" in reason else ""
        return f"JAX cannot go back through the step ({reason}){hint}"

    def _once(self, key: Hashable, trace: Callable[[], Traced]) -> Traced:
        if key not in self._traces:
            self._traces[key] = trace()
            TRACES[self._identity()] = self._traces  # Tracing may have filled a cache of its own.
        found: Traced = self._traces[key]
        return found

    def _identity(self) -> Identity:
        return identity([self.env], ("reset", "step"), LIBRARIES)

    def __deepcopy__(self, memo: Any) -> "JaxEnv":
        return self  # It has no state.


class _Bridged:
    """A pure environment whose state is a dict of tensors by their paths. A step is a JAX call."""

    physics: Step

    def __init__(self, action_size: int) -> None:
        self.action_size = action_size

    def observe(self, state: Mapping[str, Tensor]) -> Tree:
        # Views, so that the path through the policy can be told from the step's own use of them.
        return tree_map(lambda x: x.view_as(x), self.physics.reset.observe(state))

    def transition(self, state: Mapping[str, Tensor], action: Tensor) -> tuple[Any, ...]:
        names = self.physics.names
        found = self.physics.on_tensors(*(state[name] for name in names), action)
        return dict(zip(names, found, strict=False)), *found[len(names) :]


class JaxAdapter(PureEnv):
    def __init__(self, source: JaxEnv) -> None:
        super().__init__(_Bridged(source.action_size))
        self.source = source

    def physics(self, actor: Actor) -> Step:
        """The step, traced for the kind of action that this policy takes."""
        if not hasattr(self.env, "physics"):
            reset, rows = self.source.traced_reset(actor.dtype), 2
            state = self._reset(BatchKey(0, 0, Purpose.CHECK, rows), actor)
            with preserved_globals(actor.device):
                actor.inspect(observation := reset.observe(state), rows)
                distribution, dist_params, _ = actor(observation, actor.initial_memory(rows), rows)
                noise = torch.zeros(rows, self.width, dtype=actor.dtype, device=actor.device)
                action = distribution.action(distribution.base.sample(dist_params, noise))
            self.env.physics = self.source.traced_step(reset, action)
        found: Step = self.env.physics
        return found

    def why_not_differentiable(self, actor: Actor) -> str:
        return self.source.why_not_differentiable(self.physics(actor))

    def start(self, key: BatchKey, actor: Actor) -> tuple[Tree, Tree]:
        state = self.physics(actor).first_state(self._reset(key, actor))
        return state, self.env.observe(state)

    def step(self, state: Tree, action: Tensor, actor: Actor) -> Transition:
        self.physics(actor)
        return super().step(state, action, actor)

    def may_restart(self, actor: Actor) -> Any:
        physics = self.physics(actor)
        return physics.on_arrays if physics.may_time_out else None

    def _reset(self, key: BatchKey, actor: Actor) -> dict[str, Tensor]:
        reset = self.source.traced_reset(actor.dtype)
        keys = torch.from_numpy(reset_keys(key).view(np.int32)).to(actor.device)
        return dict(zip(reset.names, reset.on_tensors.run([keys]), strict=True))


def reset_keys(key: BatchKey) -> np.ndarray[Any, Any]:
    """One of JAX's raw keys for each trajectory."""
    generator = np.random.default_rng(key.integer(Stream.START))
    return generator.integers(2**32, size=(key.size, 2), dtype=np.uint32)[key.rows]


def _layers(env: Any) -> list[Any]:
    inner = getattr(env, "__dict__", {}).get("env")
    return [env, *_layers(inner)] if hasattr(inner, "step") else [env]


def _as_configured(env: Any) -> Any:
    """A task of Playground states how long its episodes are, and leaves the rest to a wrapper."""
    config: Any = getattr(env, "__dict__", {}).get("_config")
    if len(_layers(env)) > 1 or not hasattr(config, "action_repeat"):
        return env
    return RepeatsAndLimit(env, config.action_repeat, getattr(config, "episode_length", None))


def _unbatched(env: Any) -> Any:
    """Without the wrappers that batch and reset it. The caller's own are left as they are."""
    kind, (_, *inner) = type(env), _layers(env)
    if not inner:
        return env
    if (kind.__module__.partition(".")[0], kind.__name__) in _NEEDLESS_WRAPPERS:
        return _unbatched(inner[0])
    if "Vmap" in kind.__name__:
        raise ValueError(
            f"the environment is already a batch, because of its {kind.__name__}; pass a single "
            "environment, which gradsweep maps over its own batch"
        )
    if (single := _unbatched(inner[0])) is not inner[0]:
        env = copy.copy(env)
        env.env = single
    return env
