"""An environment's `reset` and `step`, traced once, as functions of arrays that torch can hold.

At their edges floats have the policy's type, and keys and unsigned integers are signed integers.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax.extend.core import jaxpr_as_fun

from ...core.env_adapters import LAST_OBSERVATION_KEYS, TIME_OUT_KEYS
from ...core.notices import announced
from ...core.trees import Tree
from . import jaxprs
from .bridge import JaxFunction, replaced
from .runtime import Array, configured, is_float, jax_dtype, why_no_reverse_mode
from .switches import SwitchReader

Shape = jax.ShapeDtypeStruct
KEY = Shape((2,), jnp.uint32)
SMALL_TILE, LARGE_TILE = 32, 256
_STEP = "the simulator's step"


class Layout:
    """Of a state. `names` are the paths of its arrays, such as "pipeline_state.q"."""

    def __init__(self, state: Any) -> None:
        if missing := [name for name in ("obs", "reward", "done") if not hasattr(state, name)]:
            raise TypeError(
                "a JAX environment needs a state with obs, reward and done; "
                f"its {type(state).__name__} lacks {', '.join(missing)}"
            )
        self.shapes, self.structure = jax.tree.flatten(state)
        self.names, self.nest = _names(state), jax.tree.structure(state.obs)
        self.observation = _plain(jax.tree.unflatten(self.structure, self.names).obs)
        """The observation's nest, with a name in place of each array."""

    def observe(self, state: Mapping[str, Any]) -> Tree:
        return jax.tree.map(state.__getitem__, self.observation)

    def needed(self, traced: Any) -> list[bool]:
        """The arrays that are observed, or that the results after a step's state ever depend on."""
        seen = set(jax.tree.leaves(self.observation))
        kept, rest = [name in seen for name in self.names], len(traced.out_avals) - len(self.names)
        while True:
            read = jaxprs.inputs_read(traced, kept + [True] * rest)
            if (more := [a or b for a, b in zip(kept, read, strict=False)]) == kept:
                return kept
            kept = more

    def require_same(self, state: Any) -> None:
        before = dict(zip(self.names, map(jnp.shape, self.shapes), strict=True))
        after = dict(zip(_names(state), map(jnp.shape, jax.tree.leaves(state)), strict=True))
        for name in sorted(before.keys() | after.keys()):
            if before.get(name) != after.get(name):
                first, then = (
                    f"has shape {list(x[name])}" if name in x else "is missing"
                    for x in (before, after)
                )
                raise ValueError(
                    f"the state's {name} {first} after reset and {then} after step; "
                    "reset must give it as step does"
                )


class Reset(Layout):
    def __init__(self, env: Any, dtype: torch.dtype, x64: bool) -> None:
        self.dtype, self.x64 = dtype, x64
        with configured(x64), announced("tracing the simulator's reset"):
            self._traced, state = jax.make_jaxpr(lambda x: env.reset(x), return_shape=True)(KEY)
        super().__init__(state)
        if state.reward.size != 1:
            raise ValueError(
                "the environment is already a batch, with rewards of shape "
                f"{list(state.reward.shape)}; pass a single environment, which gradsweep maps over "
                "its own batch"
            )
        self.on_tensors = JaxFunction(
            jax.vmap(self._one), "the simulator's reset", tile=SMALL_TILE, x64=x64
        )

    def _one(self, key: Array) -> list[Array]:
        arrays = jaxpr_as_fun(self._traced)(inward(key, KEY))
        return [outward(x, self.dtype) for x in arrays]


class Step:
    """Maps (*state, action) to (*state, reward, terminated, truncated), for a batch.

    The state is only the observation and the arrays that later steps read. Those that are merely
    reported, such as metrics, would cost memory, and their derivatives could be NaN.
    """

    def __init__(self, env: Any, reset: Reset, action: Shape) -> None:
        self.reset, self.dtype, self.x64 = reset, reset.dtype, reset.x64
        with configured(self.x64), announced(f"tracing {_STEP}"):
            traced, shapes = self._trace(env, action)
            kept = reset.needed(traced)
            self._traced = jaxprs.pruned(traced, [*kept, True, True, True], [*kept, True])
            self._shapes = list(compress(shapes, [*kept, True]))
            self._edges = jax.eval_shape(self._outward, *self._shapes[:-1])
        self._action = action
        self.names = list(compress(reset.names, kept))
        self.seen = [self.names.index(x) for x in jax.tree.leaves(reset.observation)]
        self.precision = jaxprs.coarsest_dtype(self._traced)
        self.custom_backward = jaxprs.has_custom_vjp(self._traced)
        small = jaxprs.is_small(self._traced)
        self.readable = small and not jaxprs.has_while_loop(self._traced)
        """Whether the search for jumps can follow it, and compile it again at little cost."""
        self._tile = LARGE_TILE if small else SMALL_TILE
        self._one = jax.jit(self._step)
        self.on_arrays = jax.vmap(self._one)
        self.on_tensors = JaxFunction(self.on_arrays, _STEP, tile=self._tile, x64=self.x64)

    @cached_property
    def no_reverse_mode(self) -> str:
        with configured(self.x64):
            return why_no_reverse_mode(self._one, *self._edges, self._action)

    @cached_property
    def switches(self) -> SwitchReader:
        return SwitchReader(self._traced)

    @cached_property
    def with_levels(self) -> JaxFunction:
        """`on_tensors`, with a level for each of `switches.sites` after its results."""

        def step(*arguments: Array) -> list[Array]:
            results, levels = self.switches(*map(inward, arguments, self._shapes))
            return [*self._results(results), *self._outward(*levels)]

        return JaxFunction(jax.vmap(step), _STEP, tile=self._tile, x64=self.x64)

    def first_state(self, everything: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """From all that `Reset` gives."""
        pairs = zip(self.names, self._edges, strict=True)
        return {name: everything[name].to(getattr(torch, x.dtype.name)) for name, x in pairs}

    def _step(self, *arguments: Array) -> list[Array]:
        return self._results(jaxpr_as_fun(self._traced)(*map(inward, arguments, self._shapes)))

    def _results(self, arrays: Sequence[Array]) -> list[Array]:
        pairs = zip(arrays[:-3], self._shapes, strict=False)
        state = [x if _is_key(y) else jnp.asarray(x, y.dtype) for x, y in pairs]
        return self._outward(*state, *arrays[-3:])

    def _outward(self, *arrays: Array) -> list[Array]:
        return [outward(x, self.dtype) for x in arrays]

    def _trace(self, env: Any, action: Shape) -> tuple[Any, list[Shape]]:
        """With types that a step keeps. `reset` may give an integer where steps give floats."""
        reset, least = self.reset, jax_dtype(self.dtype)
        shapes = [_at_least(x, least) for x in reset.shapes]
        widest = jnp.result_type(least, *(x.dtype for x in shapes if is_float(x)))

        def step(*arrays: Array) -> list[Array]:
            before = jax.tree.unflatten(reset.structure, arrays[:-1])
            after = env.step(before, arrays[-1])
            reset.require_same(after)
            return [*_before_any_reset(after, reset), *_outcome(after)]

        while True:
            given = [*shapes, _at_least(action, widest)]
            # A new function each time, so that JAX does not answer from its cache.
            traced = jax.make_jaxpr(lambda *arrays: step(*arrays))(*given)
            wider = [promoted(x, y) for x, y in zip(shapes, traced.out_avals, strict=False)]
            changed = [x.dtype != y.dtype for x, y in zip(shapes, wider, strict=True)]
            read = reset.needed(traced)
            if not any(map(all, zip(changed, read, strict=True))):
                return traced, given
            shapes = replaced(shapes, changed, list(compress(wider, changed)))


def _names(state: Any) -> list[str]:
    paths = [path for path, _ in jax.tree.leaves_with_path(state)]
    return [jax.tree_util.keystr(path, simple=True, separator=".") for path in paths]


def _plain(nest: Any) -> Any:
    """torch cannot look into a frozen dictionary."""
    return {key: _plain(nest[key]) for key in sorted(nest)} if isinstance(nest, Mapping) else nest


def _info(state: Any) -> Mapping[str, Any]:
    info = getattr(state, "info", None)
    return info if isinstance(info, Mapping) else {}


def ends_of(state: Any, shape: tuple[int, ...] = ()) -> tuple[Array, Array]:
    """Whether an episode ended, and whether by a time-out."""
    flags = [jnp.reshape(x, shape) != 0 for key, x in _info(state).items() if key in TIME_OUT_KEYS]
    timed_out = jnp.array([jnp.zeros(shape, bool), *flags]).any(0)
    return timed_out | (jnp.reshape(state.done, shape) != 0), timed_out


def last_observation(state: Any) -> Any:
    """The one before a reset, if the step keeps that aside."""
    return next((x for key, x in _info(state).items() if key in LAST_OBSERVATION_KEYS), None)


def _outcome(state: Any) -> list[Array]:
    """The reward, terminated and truncated."""
    done, truncated = ends_of(state)
    return [jnp.reshape(state.reward, ()) * 1.0, done & ~truncated, truncated]


def _before_any_reset(state: Any, reset: Reset) -> list[Array]:
    """The state's arrays, with an episode's own last observation if the step keeps it aside."""
    arrays = dict(zip(reset.names, map(jnp.asarray, jax.tree.leaves(state)), strict=True))
    last, (done, _) = last_observation(state), ends_of(state)
    for name, x in zip(jax.tree.leaves(reset.observation), jax.tree.leaves(last), strict=False):
        arrays[name] = jnp.where(done, x, arrays[name])
    return list(arrays.values())


def _is_key(x: Any) -> bool:
    return bool(jnp.issubdtype(jnp.result_type(x), jax.dtypes.prng_key))


def _at_least(x: Any, dtype: Any) -> Shape:
    return Shape(x.shape, jnp.promote_types(x.dtype, dtype) if is_float(x) else x.dtype)


def promoted(x: Shape, y: Any) -> Shape:
    return x if _is_key(x) else Shape(x.shape, jnp.promote_types(x.dtype, y.dtype))


def outward(x: Array, dtype: torch.dtype) -> Array:
    x = jax.random.key_data(x) if _is_key(x) else jnp.asarray(x)
    if jnp.issubdtype(x.dtype, jnp.unsignedinteger):  # torch can do little with these.
        return x.view(x.dtype.name.removeprefix("u"))
    return x.astype(jax_dtype(dtype)) if is_float(x) else x


def inward(x: Array, like: Shape) -> Array:
    if _is_key(like):
        return jax.random.wrap_key_data(x.view(jnp.uint32), dtype=like.dtype)
    return x.astype(like.dtype)
