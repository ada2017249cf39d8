"""Repeated actions and a time limit, which Brax and Playground leave to their training wrappers."""

from typing import Any

import jax
import jax.numpy as jnp


class RepeatsAndLimit:
    """An action is held for `action_repeat` steps, whose rewards add up, and only the last of them
    can end the episode. `episode_length` counts every one of those steps."""

    def __init__(self, env: Any, action_repeat: int, episode_length: int | None) -> None:
        for name, count in (("action_repeat", action_repeat), ("episode_length", episode_length)):
            if count is not None and (isinstance(count, bool) or count != int(count) or count < 1):
                raise ValueError(f"{name} must be a whole number of at least 1, found {count!r}")
        self.env, self.action_size = env, env.action_size
        self.action_repeat, self.episode_length = int(action_repeat), episode_length

    def reset(self, key: jax.Array) -> Any:
        state = self.env.reset(key)
        # An integer, since the search for jumps and the diagnosis take any float to be physics.
        return state.replace(info=state.info | {"steps": jnp.int32(0), "truncation": False})

    def step(self, state: Any, action: jax.Array) -> Any:
        steps, once = state.info["steps"] + self.action_repeat, self.action_repeat == 1
        state = self.env.step(state, action) if once else self._held(state, action)
        late = steps >= (self.episode_length or jnp.inf)
        info = state.info | {"steps": steps, "truncation": late & jnp.all(state.done == 0)}
        return state.replace(done=jnp.where(late, jnp.ones_like(state.done), state.done), info=info)

    def _held(self, state: Any, action: jax.Array) -> Any:
        """A loop compiles the step once. Its state needs the types that a step gives."""
        step = jax.jit(lambda state: self.env.step(state, action))
        like = jax.eval_shape(step, state)

        def typed(state: Any) -> Any:
            return jax.tree.map(lambda x, y: jnp.asarray(x, y.dtype), state, like)

        def once(state: Any, _: None) -> tuple[Any, jax.Array]:
            state = typed(step(state))
            return state, state.reward

        state, rewards = jax.lax.scan(once, typed(state), length=self.action_repeat)
        return state.replace(reward=rewards.sum(0))
