"""Pure and stateful environments behind one pair of methods, `start` and `step`."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .actor import Actor
from .autograd import users_grad_mode, with_autograd
from .env_states import observation_at, pinned
from .placement import draws_on_host, stray_tensors_named
from .randomness import BatchKey, Stream, seed_globals
from .torch_private import pytree_paths
from .trees import Tree, choose, tensors, tree_map

TIME_OUT_KEYS = ("truncation", "time_outs", "time_out", "truncated")
TERMINATION_KEYS = ("termination", "terminated")
LAST_OBSERVATION_KEYS = ("obs_before_reset", "final_obs")


class Transition(NamedTuple):
    state: Tree
    observation: Tree
    reward: Tensor
    done: Tensor
    timed_out: Tensor | None
    last_observation: Tree
    """What an episode that ended here saw, before any reset."""


class EnvAdapter(Protocol):
    env: Any
    width: int
    fixed_size: int | None

    def start(self, key: BatchKey, actor: Actor) -> tuple[Tree, Tree]:
        """The first state and observation."""

    def step(self, state: Tree, action: Tensor, actor: Actor) -> Transition: ...

    def restart_ended(self, step: Transition, first: Tree) -> tuple[Tree, Tree]:
        """During warm-up, send the trajectories that ended back to their `first` state."""

    def detach(self, state: Tree, observation: Tree, actor: Actor) -> tuple[Tree, Tree]:
        """Cut the graph before step 0."""

    def why_not_differentiable(self, actor: Actor) -> str:
        """Why no gradient passes through a step, or ""."""


class Wrapped(ABC):
    """Another library's environment that brings its own adapter."""

    @abstractmethod
    def adapter(self) -> EnvAdapter: ...

    @abstractmethod
    def blank_observation(self) -> Tree:
        """Zeros in the form of a batch of observations."""


class PureEnv:
    fixed_size: int | None = None

    def __init__(self, env: Any) -> None:
        self.env, self.width = env, int(env.action_size)

    def start(self, key: BatchKey, actor: Actor) -> tuple[Tree, Tree]:
        def joined(*xs: Tensor) -> Tensor:
            return (torch.cat(xs)[key.rows] if xs[0].ndim else xs[0].clone()).detach()

        state = actor.adopt(tree_map(joined, *(self.init(x, actor) for x in key.each_block())))
        with stray_tensors_named(self.env, "simulator", actor.device):
            return state, with_autograd(self.env.observe, state)

    def init(self, key: BatchKey, actor: Actor) -> Tree:
        """One block's first state, as the environment makes it."""
        seed_globals(key.integer(Stream.GLOBAL_START), actor.device)
        generator = torch.Generator().manual_seed(key.integer(Stream.START))
        with draws_on_host():
            state = with_autograd(self.env.init, key.size, generator)
        _require_rows(state, key.size)
        return state

    def step(self, state: Tree, action: Tensor, actor: Actor) -> Transition:
        given = tree_map(lambda x: x, state)  # A new nest, since a step may assign to its entries.
        with stray_tensors_named(self.env, "simulator", actor.device):
            reached, reward, *ends = with_autograd(self.env.transition, given, action)
            state = _in_order(reached, state)
            observation = with_autograd(self.env.observe, state)
        reward, done, timed_out = _outcome(reward, ends, len(action), actor)
        return Transition(state, observation, reward, done, timed_out, observation)

    def restart_ended(self, step: Transition, first: Tree) -> tuple[Tree, Tree]:
        require_same_parts(step.state, first)
        state = tree_map(lambda x, y: choose(step.done, y, x) if x.ndim else x, step.state, first)
        return state, with_autograd(self.env.observe, state)

    def detach(self, state: Tree, observation: Tree, actor: Actor) -> tuple[Tree, Tree]:
        return state, observation

    def why_not_differentiable(self, actor: Actor) -> str:
        return declared_not_differentiable(self.env)

    def may_restart(self, actor: Actor) -> Any:
        """The object that defines a step, or None if a step is known never to time out."""
        return self.env


class StatefulEnv:
    """The state stays inside the environment, which may overwrite any tensor that it shares."""

    fixed_size: int | None

    def __init__(self, env: Any) -> None:
        self.env, self.width, self.fixed_size = env, int(env.num_actions), int(env.num_envs)
        self.episode_ends: Tensor | int = 0
        self._like: Tensor | None = None

    def start(self, key: BatchKey, actor: Actor) -> tuple[Tree, Tree]:
        if actor.settings.start == "current":
            # That stack closes when the analysis hands the caller's objects back.
            state = actor.snapshots.enter_context(pinned(self.env))
            with torch.enable_grad():
                return (), self._receive(observation_at(state), actor)
        seed = key.integer(Stream.START)
        if callable(getattr(self.env, "seed", None)):
            self.env.seed(seed)
        takes_seed = "seed" in inspect.signature(self.env.reset).parameters
        with torch.enable_grad():
            observation = self.env.reset(seed=seed) if takes_seed else self.env.reset()
        if observation is None:
            raise TypeError("the environment's reset() must return an observation, found None")
        if isinstance(observation, tuple) and isinstance(observation[-1], Mapping):
            observation = observation[0]
        return (), self._receive(observation, actor)

    def step(self, state: Tree, action: Tensor, actor: Actor) -> Transition:
        like = self._like if self._like is not None else action
        dtype = like.dtype if action.is_floating_point() else action.dtype
        action = action.to(like.device, dtype, copy=True)
        at_limit = self._reaches_limit()
        with users_grad_mode():  # It may take forces by `autograd.grad`.
            observation, reward, *ends, info = self.env.step(action)
        info = info if isinstance(info, Mapping) else {}
        reward, done, timed_out = _outcome(reward, ends, len(action), actor)
        if timed_out is None:
            timed_out, terminated = (
                _flag(info, keys, done) for keys in (TIME_OUT_KEYS, TERMINATION_KEYS)
            )
            if timed_out is not None:
                done = done | timed_out
            elif at_limit is not None:
                timed_out = done & at_limit.to(done.device)
            if timed_out is not None and terminated is not None:
                timed_out = timed_out & ~terminated
        self.episode_ends = self.episode_ends + done.sum()
        observation = self._receive(observation, actor)
        last = None
        for key in LAST_OBSERVATION_KEYS:
            if info.get(key) is not None:
                last = self._receive(info[key], actor)
        timed_out = None if timed_out is None else timed_out.clone()
        return Transition((), observation, reward.clone(), done.clone(), timed_out, last)

    def restart_ended(self, step: Transition, first: Tree) -> tuple[Tree, Tree]:
        return (), step.observation

    def detach(self, state: Tree, observation: Tree, actor: Actor) -> tuple[Tree, Tree]:
        if hasattr(self.env, "clear_grad"):
            self.env.clear_grad()
        if hasattr(self.env, "initialize_trajectory"):
            with torch.enable_grad():
                fresh = self.env.initialize_trajectory()
            observation = observation if fresh is None else self._receive(fresh, actor)
        return (), tree_map(Tensor.detach, observation)

    def why_not_differentiable(self, actor: Actor) -> str:
        return declared_not_differentiable(self.env)

    def _reaches_limit(self) -> Tensor | None:
        """dflex flags no time-out and clears its clock inside `step`, so read the clock before."""
        clock, limit = (getattr(self.env, x, None) for x in ("progress_buf", "episode_length"))
        if isinstance(clock, Tensor) and isinstance(limit, int | float):
            return clock.reshape(-1) + 1 >= limit
        return None

    def _receive(self, observation: Any, actor: Actor) -> Tree:
        if isinstance(observation, Mapping):
            return {key: self._receive(part, actor) for key, part in observation.items()}
        if isinstance(observation, tuple):
            return tuple(self._receive(part, actor) for part in observation)
        if observation is None or isinstance(observation, str):
            return observation
        tensor = torch.as_tensor(observation)
        if self._like is None and tensor.is_floating_point():
            self._like = tensor.new_empty(())
        return actor.adopt(tensor.clone())


def declared_not_differentiable(env: Any) -> str:
    return "" if getattr(env, "differentiable", True) else "the simulator is not differentiable"


def adapter_of(env: Any) -> EnvAdapter:
    if isinstance(env, Wrapped):
        return env.adapter()
    pure, stateful = (
        ", ".join(name for name in names if not hasattr(env, name))
        for names in (
            ("action_size", "init", "observe", "transition"),
            ("num_envs", "num_actions", "reset", "step"),
        )
    )
    if not pure:
        return PureEnv(env)
    if not stateful:
        return StatefulEnv(env)
    raise TypeError(
        f"{type(env).__name__} is not an environment: it lacks {pure} to be a pure one, and "
        f"{stateful} to be a stateful one"
    )


def require_same_parts(reached: Tree, first: Tree) -> None:
    """Only then can one row of a state start again."""
    new, old = (dict(pytree_paths(x)).keys() for x in (reached, first))
    if odd := sorted(new ^ old):
        raise ValueError(
            f"only one of the simulator's `init` and `transition` returns state{odd[0]}, so an "
            "episode that ends cannot start again; give both states the same entries"
        )


def _require_rows(state: Tree, rows: int) -> None:
    """Whatever differs between trajectories must be found, to be restarted, masked or detached."""
    for path, leaf in pytree_paths(state):
        if isinstance(leaf, Tensor) and leaf.ndim and len(leaf) != rows:
            raise ValueError(
                f"the simulator's init({rows}) must put trajectories first, but state{path} has "
                f"shape {list(leaf.shape)}; keep what all trajectories share on the simulator"
            )
        if any(x.shape[:1] == (rows,) for x in tensors(getattr(leaf, "__dict__", ()))):
            raise TypeError(
                f"the simulator's state{path} is a {type(leaf).__name__}, whose tensors gradsweep "
                "cannot reach; make it a dataclass, a dict or a tuple"
            )


def _in_order(reached: Tree, state: Tree) -> Tree:
    """With the keys in the order that they had, since a recording knows tensors by their place."""
    if type(reached) is type(state) is dict and reached.keys() == state.keys():
        return {key: _in_order(reached[key], part) for key, part in state.items()}
    if type(reached) is type(state) is tuple and len(reached) == len(state):
        return tuple(map(_in_order, reached, state))
    return reached


def _outcome(
    reward: Any, ends: list[Any], rows: int, actor: Actor
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The reward, done and timed out, from [done] or [terminated, truncated]."""
    if len(ends) not in (1, 2):
        raise TypeError("a step must give a reward and done, or a reward, terminated and truncated")
    reward = _per_row(reward, rows, "reward", actor.device)
    named = zip(ends, ("done", "truncated"), strict=False)
    done, *truncated = (_per_row(end, rows, name, actor.device).bool() for end, name in named)
    return (
        (reward, done | truncated[0], truncated[0] & ~done) if truncated else (reward, done, None)
    )


def _flag(info: Mapping[str, Any], keys: tuple[str, ...], like: Tensor) -> Tensor | None:
    key = next((key for key in keys if info.get(key) is not None), None)
    return None if key is None else _per_row(info[key], len(like), key, like.device).bool()


def _per_row(x: Any, rows: int, name: str, device: torch.device) -> Tensor:
    if x is None or isinstance(x, Mapping):  # Such as an `info` that a pure step returns.
        raise TypeError(f"the environment's {name} needs shape [{rows}], found {type(x).__name__}")
    tensor = x.to(device) if isinstance(x, Tensor) else torch.as_tensor(x, device=device)
    if tensor.shape == (rows,):
        return tensor
    if tensor.shape != (rows, 1):
        raise ValueError(
            f"the environment's {name} needs shape [{rows}], found {list(tensor.shape)}"
        )
    return tensor[:, 0]
