"""An environment in gymnax's convention, as one in Brax's."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


class _GymnaxState(NamedTuple):
    state: Any
    key: jax.Array
    obs: Any
    reward: Any
    done: Any
    info: dict[str, Any]


class Gymnax:
    def __init__(self, task: Any, params: Any) -> None:
        self.task, self.params = task, params
        space = task.action_space(params)
        self.shape = tuple(space.shape)
        self.action_size = int(getattr(space, "n", math.prod(self.shape)))

    @property
    def stops_gradients(self) -> str:
        """Why pathwise would see only each step's own reward, or ""."""
        if getattr(self.task, "transition_gradients_enabled", True):
            return ""
        if not self.task.supports_transition_gradients:
            return "gymnax stops gradients at every step of this environment"
        return "gymnax stops gradients at every step; pass env.with_transition_gradients()"

    def reset(self, key: jax.Array) -> _GymnaxState:
        key, own = jax.random.split(key)
        obs, state = self.task.reset(own, self.params)
        info = {"truncation": False} | ({"final_obs": obs} if self._keeps_last else {})
        return _GymnaxState(state, key, obs, jnp.zeros(()), False, info)

    def step(self, before: _GymnaxState, action: jax.Array) -> _GymnaxState:
        key, own = jax.random.split(before.key)
        obs, state, reward, *ends, given = self.task.step(
            own, before.state, action.reshape(self.shape), self.params
        )
        done = jnp.logical_or(ends[0], ends[-1])
        if len(ends) == 2:
            late = jnp.logical_and(done, jnp.logical_not(ends[0]))
        else:  # Its `done` includes the time limit.
            limit = getattr(self.params, "max_steps_in_episode", math.inf)
            late = done & (getattr(before.state, "time", 0) + 1 >= limit)
        last = {"final_obs": given["final_observation"]} if self._keeps_last else {}
        return _GymnaxState(state, key, obs, reward, done, {"truncation": late} | last)

    @property
    def _keeps_last(self) -> bool:
        """The versions that tell a time-out apart also give the observation before the reset."""
        return hasattr(self.task, "is_truncated")
