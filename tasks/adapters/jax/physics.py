"""A traced `reset` and `step` as functions of arrays that torch can hold, with rows first.

At their edges floats have one type, and keys and wide unsigned integers are signed integers.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax.extend.core import jaxpr_as_fun

from ...core.notices import announced
from . import jaxprs
from .bridge import JaxFunction
from .runtime import Array, configured, is_float, is_key, jax_dtype, torch_dtype
from .switches import SwitchReader
from .tracing import Brought, Layout, Shape, TracedStep

KEY = Shape((2,), jnp.uint32)
SMALL_TILE, LARGE_TILE = 32, 256
_STEP = "the simulator's step"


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
        arrays = jaxpr_as_fun(self._traced)(_inward(key, KEY))
        return [_outward(x, jax_dtype(self.dtype)) for x in arrays]


class Step(TracedStep):
    """Of one trajectory. `on_arrays` and `on_tensors` map (*kept, action) to (*kept, reward,
    terminated, truncated) for a batch. An ended episode keeps its own last observation."""

    def __init__(self, env: Any, reset: Reset, action: Shape) -> None:
        self.reset, self.dtype = reset, jax_dtype(reset.dtype)
        shapes = [_at_least(x, self.dtype) for x in reset.arrays.values()]
        with configured(reset.x64):
            widest = jnp.result_type(self.dtype, *(x.dtype for x in shapes if is_float(x)))
            super().__init__(env.step, reset, shapes, _at_least(action, widest), (), reset.x64)
            self._edges = jax.eval_shape(self._outward, *self.kept_shapes)
        self.precision = jaxprs.coarsest_dtype(self.pruned)
        small = jaxprs.is_small(self.pruned)
        self.readable = small and not jaxprs.has_while_loop(self.pruned)
        """Whether the search for jumps can follow it, and compile it again at little cost."""
        self._tile = LARGE_TILE if small else SMALL_TILE
        self.on_arrays = jax.vmap(jax.jit(self._step))
        self.on_tensors = JaxFunction(self.on_arrays, _STEP, tile=self._tile, x64=self.x64)

    @cached_property
    def switches(self) -> SwitchReader:
        return SwitchReader(self.pruned)

    @cached_property
    def with_levels(self) -> JaxFunction:
        """`on_tensors`, with a level for each of `switches.sites` after its results."""

        def step(*arguments: Array) -> list[Array]:
            outputs, levels = self.switches(*self._inward(arguments))
            return [*self._results(outputs), *self._outward(*levels)]

        return JaxFunction(jax.vmap(step), _STEP, tile=self._tile, x64=self.x64)

    def first_state(self, everything: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """From all that `Reset` gives."""
        pairs = zip(self.names, self._edges, strict=True)
        return {name: everything[name].to(torch_dtype(x.dtype)) for name, x in pairs}

    def _step(self, *arguments: Array) -> list[Array]:
        return self._results(jaxpr_as_fun(self.pruned)(*self._inward(arguments)))

    def _results(self, outputs: Sequence[Array]) -> list[Array]:
        state, (reward, done, timed_out, reached) = self.parted(outputs)
        for k, x in zip(self.seen, reached, strict=True):
            state[k] = jnp.asarray(x, state[k].dtype)
        return self._outward(*state, reward, done & ~timed_out, timed_out)

    def _inward(self, arguments: Sequence[Array]) -> list[Array]:
        return list(map(_inward, arguments, [*self.kept_shapes, self.action]))

    def _outward(self, *arrays: Array) -> list[Array]:
        return [_outward(x, self.dtype) for x in arrays]


class BatchStep(TracedStep):
    """A training loop's step, which takes a whole batch and resets it by itself.

    `advance` gives the whole next state, and `on_arrays` is for backward passes.
    """

    def __init__(self, step: Callable[..., Any], layout: Layout, action: Shape, x64: bool) -> None:
        self.rows = action.shape[0]
        shapes = [Shape(jnp.shape(x), jnp.result_type(x)) for x in layout.arrays.values()]
        super().__init__(step, layout, shapes, action, (self.rows,), x64)
        floats = filter(is_float, self.kept_shapes)
        self.dtype = jnp.result_type(action.dtype, *(x.dtype for x in floats))
        self.may_fall = self.actions_reach(len(shapes) + Brought._fields.index("done"))
        self._shared = [is_float(x) and x.shape[:1] != (self.rows,) for x in self.kept_shapes]
        # Of a shared constant, such as a clock, the first row would get the cotangent of all rows.
        places = zip(self._shared, map(layout.names.index, self.names), strict=True)
        self._constant = [shared and not self.actions_reach(k) for shared, k in places]

    def holds(self, arrays: Sequence[Array]) -> bool:
        """Whether it was traced for types that can hold this state."""
        pairs = zip(arrays, self.shapes, strict=True)
        return all(is_key(like) or jnp.result_type(x, like) == like.dtype for x, like in pairs)

    def arrays_of(self, state: Any) -> list[Array]:
        """With the types that a step gives, so that a reset's state compiles nothing of its own."""
        return [
            x
            if isinstance(x, jax.Array) and x.dtype == like.dtype and not jax.typeof(x).weak_type
            else jnp.asarray(jax.device_get(x), like.dtype)
            for x, like in zip(jax.tree.leaves(state), self.shapes, strict=True)
        ]

    def advance(self, state: Sequence[Array], action: Array) -> tuple[list[Array], Brought]:
        return self.parted(jaxpr_as_fun(self.whole)(*state, action))

    def kept_of(self, state: Sequence[Array]) -> list[Array]:
        return self._by_row(list(compress(state, self.kept)))

    def on_arrays(self, *arguments: Array) -> list[Array]:
        """From (*kept, *slopes, action) to (*kept, *slopes, earned). `slopes` are the derivatives
        of what is earned in the reward and in the floats of `reached`, and so bring in a critic."""
        state = [
            _inward(x[0] if shared else x, like)
            for x, shared, like in zip(arguments, self._shared, self.kept_shapes, strict=False)
        ]
        pairs = zip(state, self._constant, strict=True)
        state = [jax.lax.stop_gradient(x) if constant else x for x, constant in pairs]
        slopes = jax.lax.stop_gradient(arguments[len(state) : -1])
        state, brought = self.parted(self.on_kept(*state, arguments[-1]))
        terms = zip(slopes, filter(is_float, jax.tree.leaves(brought)), strict=True)
        earned = sum((x * y).reshape(self.rows, -1).sum(1) for x, y in terms)
        return [*self._by_row(state), *slopes, earned]

    def _by_row(self, kept: Sequence[Array]) -> list[Array]:
        pairs = zip((_outward(x, self.dtype) for x in kept), self._shared, strict=True)
        return [jnp.broadcast_to(x, (self.rows, *x.shape)) if shared else x for x, shared in pairs]


def _at_least(x: Any, dtype: Any) -> Shape:
    return Shape(x.shape, jnp.promote_types(x.dtype, dtype) if is_float(x) else x.dtype)


def _outward(x: Array, real: Any) -> Array:
    """torch can do little with unsigned integers of over 8 bits. Pixels keep their values."""
    x = jax.random.key_data(x) if is_key(x) else jnp.asarray(x)
    if x.dtype in (jnp.uint32, jnp.uint64):
        return x.view(x.dtype.name.removeprefix("u"))
    return x.astype(real if is_float(x) else jnp.int32 if x.dtype == jnp.uint16 else x.dtype)


def _inward(x: Array, like: Shape) -> Array:
    if is_key(like):
        return jax.random.wrap_key_data(x.view(jnp.uint32), dtype=like.dtype)
    return x.astype(like.dtype)
