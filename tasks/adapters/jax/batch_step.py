"""A step that takes a whole batch and resets it by itself, as a training loop's does."""

import copy
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun

from ...core.notices import announced
from . import jaxprs
from .physics import Layout, Shape, ends_of, inward, last_observation, outward, promoted
from .runtime import Array, is_float, per_row, torch_dtype, why_no_reverse_mode


class Brought(NamedTuple):
    """What a step brought each row."""

    reward: Array
    done: Array
    timed_out: Array
    reached: Sequence[Array]
    """The observation's arrays, before any reset."""


class BatchStep:
    """`advance` gives the whole next state. `on_arrays` is for backward passes, and takes only
    what `kept` picks: as in `Step`, metrics would cost memory, and their derivatives could be NaN.
    """

    def __init__(self, step: Callable[..., Any], state: Any, action: Shape) -> None:
        self.layout, self.rows, self._action = Layout(state), action.shape[0], action
        self._shapes = [Shape(jnp.shape(x), jnp.result_type(x)) for x in self.layout.shapes]
        with announced("tracing the simulator's step"):
            self._traced = self._trace(step)
        self._kept = self.layout.needed(self._traced)
        names, rest = list(compress(self.layout.names, self._kept)), len(self._traced.out_avals)
        self.seen = [names.index(x) for x in jax.tree.leaves(self.layout.observation)]
        self._pruned = jaxprs.pruned(
            self._traced, [*self._kept, *[True] * (rest - len(self._kept))], [*self._kept, True]
        )
        self.custom_backward = jaxprs.has_custom_vjp(self._pruned)
        floats = filter(is_float, compress(self._shapes, self._kept))
        self.dtype = jnp.result_type(action.dtype, *(x.dtype for x in floats))
        self._on_kept = jax.jit(jaxpr_as_fun(self._pruned))

    @cached_property
    def no_reverse_mode(self) -> str:
        return why_no_reverse_mode(self._on_kept, *compress(self._shapes, self._kept), self._action)

    def arrays_of(self, state: Any) -> list[Array]:
        """With the types that a step gives, so that a reset's state compiles nothing of its own."""
        return [
            x
            if isinstance(x, jax.Array) and x.dtype == like.dtype and not jax.typeof(x).weak_type
            else jnp.asarray(jax.device_get(x), like.dtype)
            for x, like in zip(jax.tree.leaves(state), self._shapes, strict=True)
        ]

    def advance(self, state: Sequence[Array], action: Array) -> tuple[list[Array], Brought]:
        found = jaxpr_as_fun(self._traced)(*state, action)
        reward, done, timed_out, *reached = found[len(state) :]
        return list(found[: len(state)]), Brought(reward, done, timed_out, reached)

    def kept(self, state: Sequence[Array]) -> list[Array]:
        return self._by_row(list(compress(state, self._kept)))

    def on_arrays(self, *arguments: Array) -> list[Array]:
        """From (*kept, *slopes, action) to (*kept, *slopes, earned). `slopes` are the derivatives
        of what is earned in the reward and in the floats of `reached`, and so bring in a critic."""
        shapes, action = list(compress(self._shapes, self._kept)), arguments[-1]
        state = [
            inward(x[0] if self._is_shared(like) else x, like)
            for x, like in zip(arguments, shapes, strict=False)
        ]
        slopes = jax.lax.stop_gradient(arguments[len(state) : -1])
        found = self._on_kept(*state, action)
        pairs = zip(slopes, filter(is_float, found[len(state) :]), strict=True)
        earned = sum((x * y).reshape(self.rows, -1).sum(1) for x, y in pairs)
        return [*self._by_row(found[: len(state)]), *slopes, earned]

    def _by_row(self, kept: Sequence[Array]) -> list[Array]:
        arrays = (outward(x, torch_dtype(self.dtype)) for x in kept)
        return [
            jnp.broadcast_to(x, (self.rows, *x.shape)) if self._is_shared(like) else x
            for x, like in zip(arrays, compress(self._shapes, self._kept), strict=True)
        ]

    def _is_shared(self, like: Shape) -> bool:
        return is_float(like) and like.shape[:1] != (self.rows,)

    def _trace(self, step: Callable[..., Any]) -> Any:
        def flat(*arrays: Array) -> list[Array]:
            before = jax.tree.unflatten(self.layout.structure, arrays[:-1])
            after, last = _with_last_observation(step, before, arrays[-1])
            self.layout.require_same(after)
            self.hides_last = last is None
            done, timed_out = ends_of(after, (self.rows,))
            reached = jax.tree.leaves(after.obs)
            if last is not None:
                pairs = zip(jax.tree.leaves(last), reached, strict=True)
                reached = [jnp.where(per_row(done, x), x, y) for x, y in pairs]
            pairs = zip(jax.tree.leaves(after), self._shapes, strict=True)
            state = [x if y.dtype == jnp.result_type(x) else _widened(x, y) for x, y in pairs]
            return [*state, jnp.reshape(after.reward, self.rows) * 1.0, done, timed_out, *reached]

        while True:
            # A new function each time, so that JAX does not answer from its cache.
            traced = jax.make_jaxpr(lambda *arrays: flat(*arrays))(*self._shapes, self._action)
            wider = list(map(promoted, self._shapes, traced.out_avals))
            if wider == self._shapes:
                return traced
            self._shapes = wider


def _widened(x: Array, like: Shape) -> Array:
    return jnp.asarray(x, jnp.result_type(x, like.dtype))


class _Noting:
    """An environment that notes the observation of its last step."""

    def __init__(self, env: Any) -> None:
        self.env = env

    def __getattr__(self, name: str) -> Any:
        return getattr(self.env, name)

    def step(self, *arguments: Any) -> Any:
        state = self.env.step(*arguments)
        self.last = state.obs
        return state


def _with_last_observation(step: Any, state: Any, action: Array) -> tuple[Any, Any]:
    """The next state, and the observation before any reset, or None if that is hidden.

    The wrappers of Brax and Playground overwrite it, so it is taken from inside them.
    """
    method = step.__wrapped__ if isinstance(step, jax.stages.Wrapped) else step  # type: ignore[attr-defined]
    wrapper: Any = getattr(method, "__self__", None)
    if type(wrapper).__name__.endswith("AutoResetWrapper") and hasattr(wrapper, "env"):
        wrapper = copy.copy(wrapper)
        wrapper.env = _Noting(wrapper.env)
        return method.__func__(wrapper, state, action), wrapper.env.last
    after = step(state, action)
    return after, last_observation(after)
