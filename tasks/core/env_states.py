"""Saving a stateful simulator's state, and putting it back."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .torch_private import pytree_map

NO_STATES = "get_state() and set_state(state), or get_checkpoint() and clear_grad(checkpoint)"
# What the checkpoints of DiffRL and rewarped leave out, the episodes' clocks among it.
_BUFFERS = (
    *("actions", "progress_buf", "obs_buf", "rew_buf", "reset_buf", "terminated_buf"),
    *("truncated_buf", "termination_buf", "num_frames", "sim_time"),
)
_PINNED: dict[int, "SavedState"] = {}


def has_states(env: Any) -> bool:
    return _offers(env, "get_state", "set_state") or _offers(env, "get_checkpoint", "clear_grad")


class SavedState:
    """A copy that shares no memory and no graph with the simulator, however often it is used."""

    @torch.no_grad()
    def __init__(self, env: Any) -> None:
        if not has_states(env):
            raise TypeError(f"{type(env).__name__} cannot be replayed: it needs {NO_STATES}")
        self.env, buffers = env, {}
        if _offers(env, "get_state", "set_state"):
            state, self._put = env.get_state(), env.set_state
        else:
            state, self._put = env.get_checkpoint(), env.clear_grad
            buffers = {name: vars(env)[name] for name in _BUFFERS if name in vars(env)}
        self.content = _copied((state, buffers))

    def restore(self) -> Any:
        """Gives what `set_state` returns, which may be the observation."""
        state, buffers = _copied(self.content)
        returned = self._put(state)
        for name, value in buffers.items():
            setattr(self.env, name, value)
        return returned


@contextmanager
def pinned(env: Any) -> Iterator[SavedState]:
    """The state at the outermost entry, which the simulator has again after the outermost exit."""
    if id(env) in _PINNED:
        yield _PINNED[id(env)]
        return
    _PINNED[id(env)] = state = SavedState(env)
    try:
        yield state
    finally:
        _PINNED.pop(id(env)).restore()


def observation_at(state: SavedState) -> Any:
    """Restore the state, and find out what the policy sees there."""
    if (observation := state.restore()) is not None:
        return observation
    for name in ("initialize_trajectory", "observe"):
        if _offers(state.env, name) and (observation := getattr(state.env, name)()) is not None:
            return observation
    raise TypeError(
        f"start='current' needs the observation of {type(state.env).__name__}'s present state: "
        "return it from set_state(), or from a method observe() or initialize_trajectory()"
    )


def _offers(env: Any, *methods: str) -> bool:
    return all(callable(getattr(env, name, None)) for name in methods)


def _copied(tree: Any) -> Any:
    def copy(x: Any) -> Any:
        if isinstance(x, Tensor):
            return x.detach().clone()
        return x.copy() if isinstance(x, np.ndarray) else x

    return pytree_map(copy, tree)
