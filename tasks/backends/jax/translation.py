"""A recorded torch `Program` as a JAX function, for the operations that policies are made of.

Each derivative at a kink is torch's: 0 for relu and abs, and 1 at the bounds of a clamp.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ...adapters.jax.runtime import Array, jax_dtype
from ...compiler.expansion import decomposed
from ...compiler.program import Operation, Program, Slot, renamed, slots_in
from ...core.torch_private import writes_in_place
from ...spec.errors import UnsupportedError


def _clamp(x: Array, low: Array = None, high: Array = None) -> Array:
    x = x if low is None else jnp.where(x < low, low, x)
    return x if high is None else jnp.where(x > high, high, x)


def _divide(x: Array, y: Array, rounding_mode: str | None = None) -> Array:
    return {None: jnp.asarray, "floor": jnp.floor, "trunc": jnp.trunc}[rounding_mode](x / y)


def _slice(x: Array, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Array:
    return x[(slice(None),) * (dim % x.ndim) + (slice(start, end, step),)]


def _split(x: Array, sizes: int | list[int], dim: int = 0) -> list[Array]:
    if isinstance(sizes, int):
        sizes = [min(sizes, x.shape[dim] - k) for k in range(0, x.shape[dim], sizes)]
    return list(jax.lax.split(x, sizes, dim % x.ndim))


def _reduction(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda x, dim=None, keepdim=False, **_: function(x, dim or None, keepdims=keepdim)


def _same(x: Array, *_: Any, **__: Any) -> Array:
    return x


_ELEMENTWISE = "tanh exp expm1 log log1p sin cos sqrt sign reciprocal maximum minimum"
# Their results' recorded shapes and types say all that they do.
_RESHAPES = {"reshape", "unsqueeze", "squeeze"}
_SPLITS = {"split", "unsafe_split", "split_with_sizes", "unsafe_split_with_sizes"}
RULES: dict[str, Callable[..., Any]] = {
    **{name: getattr(jnp, name) for name in _ELEMENTWISE.split()},
    **dict.fromkeys([*_RESHAPES, "expand", "clone", "alias", "_to_copy"], _same),
    **dict.fromkeys(_SPLITS, _split),
    "detach": jax.lax.stop_gradient,
    "add": lambda x, y, alpha=1: x + alpha * y,
    "sub": lambda x, y, alpha=1: x - alpha * y,
    "rsub": lambda x, y, alpha=1: y - alpha * x,
    "mul": jnp.multiply,
    "div": _divide,
    "neg": jnp.negative,
    "pow": lambda x, y: x ** (int(y) if isinstance(y, float) and y.is_integer() else y),
    "rsqrt": jax.lax.rsqrt,
    "abs": lambda x: x * jnp.sign(x),
    "lt": jnp.less,
    "le": jnp.less_equal,
    "gt": jnp.greater,
    "ge": jnp.greater_equal,
    "eq": jnp.equal,
    "where": jnp.where,
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, high: _clamp(x, None, high),
    "relu": lambda x: jnp.where(x <= 0, 0, x),
    "sigmoid": jax.nn.sigmoid,
    "erf": jax.lax.erf,
    "mm": jnp.matmul,
    "bmm": jnp.matmul,
    "amax": _reduction(jnp.max),
    "sum": _reduction(jnp.sum),
    "mean": _reduction(jnp.mean),
    "t": jnp.transpose,
    "transpose": jnp.swapaxes,
    "permute": jnp.transpose,
    "select": lambda x, dim, index: jnp.take(x, index, dim),
    "slice": _slice,
    "unbind": lambda x, dim=0: list(jnp.unstack(x, axis=dim)),
    "cat": lambda parts, dim=0: jnp.concatenate(parts, dim),
    "stack": lambda parts, dim=0: jnp.stack(parts, dim),
    "embedding": lambda table, index, *_: jnp.asarray(table)[index],
    "copy": lambda _, x: x,
    "scalar_tensor": _same,
    "zeros": lambda *_, **__: 0,
    "zeros_like": lambda *_, **__: 0,
    "ones_like": lambda *_, **__: 1,
}


class Translation:
    """Maps the program's arguments to its outputs. Raises `UnsupportedError` if it cannot."""

    def __init__(self, program: Program) -> None:
        self.program = decomposed(program, RULES).between(program.arguments, program.outputs)
        for operation in self.program.operations:
            if _name(operation) not in RULES:
                raise operation.unsupported("there is no JAX rule for the policy's")
        _require_no_shared_writes(self.program)

    def __call__(self, *arguments: Array) -> list[Array]:
        program = self.program
        values = dict(zip(program.arguments, arguments, strict=True))
        for operation in program.operations:
            args, kwargs = renamed((operation.args, operation.kwargs), values.__getitem__)
            found = RULES[_name(operation)](*args, **kwargs)
            results = list(slots_in(operation.results))
            for slot, x in zip(results, found if isinstance(found, list) else [found], strict=True):
                shape, dtype, _ = program.layouts[slot]
                x = jnp.asarray(x).astype(jax.dtypes.canonicalize_dtype(jax_dtype(dtype)))
                fit = jnp.reshape if _name(operation) in _RESHAPES else jnp.broadcast_to
                values[slot] = fit(x, tuple(shape))
        return [values[slot] for slot in slots_in(program.outputs)]


def _name(operation: Operation) -> str:
    name: str = operation.func.overloadpacket.__name__
    return name.removesuffix("_")


def _require_no_shared_writes(program: Program) -> None:
    """JAX has no views, so nothing may be read after a write to memory that it shares."""
    # A place is a tensor's own name, and then the parts of each split that lead to the view.
    places: dict[Slot, Sequence[Any]] = {slot: (slot,) for slot in program.arguments}
    stale: set[Slot] = set()

    def overlap(a: Sequence[Any], b: Sequence[Any]) -> bool:
        fork = next(((x, y) for x, y in zip(a, b, strict=False) if x != y), None)
        return fork is None or (a[0] == b[0] and fork[0][0] != fork[1][0])

    def require_fresh(slots: Any) -> None:
        if not stale.isdisjoint(slots):
            raise UnsupportedError("the policy writes into a tensor through a view")

    for index, operation in enumerate(program.operations):
        require_fresh(operation.reads)
        writes, splits = writes_in_place(operation.func), _name(operation) in _SPLITS
        if writes:
            stale |= {x for x, place in places.items() if overlap(place, places[operation.args[0]])}
        for k, slot in enumerate(slots_in(operation.results)):
            if splits:
                places[slot] = (*places[operation.args[0]], (index, k))
            else:
                shares = writes or operation.func.is_view
                places[slot] = places[operation.args[0]] if shares else (slot,)
    require_fresh(slots_in(program.outputs))
