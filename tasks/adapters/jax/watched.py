"""A JAX function under a `JaxWatch`: in 64 bits, or with each of its operations shown."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.extend.core import JaxprEqn, jaxprs_in_params
from torch import Tensor

from ...core.torch_private import outside_dispatch_modes, outside_function_modes
from ...spec.errors import UnsupportedError
from . import WatchedOperation
from .bridge import JaxFunction
from .interpreter import Interpreter, bound, in_jax, line_of, place_of
from .runtime import Array, configured, is_float, needs_x64, to_jax, to_torch, torch_dtype

# A NaN in a derivative is blamed on the first of these at its place in the code.
_SINGULAR = frozenset(
    {"sqrt", "rsqrt", "pow", "div", "log", "log1p", "exp", "acos", "asin", "atanh", "atan2"}
    | {"svd", "eigh", "cholesky", "lu"}
)
_POINTWISE = ("add", "sub", "mul", "div", "sqrt", "rsqrt", "log", "pow")


class Watched(JaxFunction):
    def __init__(self, plain: JaxFunction, watch: Any, step: int, backward: bool) -> None:
        self.plain, self.watch, self.step, self.backward = plain, watch, step, backward
        self.tile = plain.tile

    def in_effect(self) -> JaxFunction:
        return self

    def run(self, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        plain, widens = self.plain, self.watch.widens
        x64 = plain.x64 or needs_x64(*(x.dtype for x in tensors if not widens))
        with outside_dispatch_modes(), outside_function_modes():
            results = (_widened(plain, x64) if widens else plain).run(tensors)
            if not self.watch.follows(tensors, results):
                return results
            with configured(x64 or widens):
                arrays = [to_jax(x, x64 or widens) for x in tensors]
                traced = _traced(plain, x64, *((x.shape, x.dtype) for x in arrays))
                with jax.disable_jit():  # Loops and branches then run in Python.
                    found = _Showing(self).run(traced, arrays)
            return tuple(to_torch(x, tensors[0].device) for x in found)

    def pullback(self, wanted: tuple[bool, ...]) -> JaxFunction:
        return Watched(self.plain.pullback(wanted), self.watch, self.step, True)

    def mapped(self, axes: tuple[int | None, ...]) -> JaxFunction:
        return Watched(self.plain.mapped(axes), self.watch, self.step, self.backward)


@lru_cache(32)
def _traced(plain: JaxFunction, x64: bool, *shapes: tuple[Any, Any]) -> Any:
    """In the function's own types, and so with its own random numbers."""
    with jax.enable_x64(x64):
        narrow = [jax.ShapeDtypeStruct(x, jax.dtypes.canonicalize_dtype(y)) for x, y in shapes]
        return jax.make_jaxpr(plain.function)(*narrow)


@lru_cache(32)
def _widened(plain: JaxFunction, x64: bool) -> JaxFunction:
    def function(*arrays: Array) -> Sequence[Array]:
        return _Widened().run(_traced(plain, x64, *((x.shape, x.dtype) for x in arrays)), arrays)

    return JaxFunction(function, f"{plain.what} in 64 bits", tile=plain.tile, x64=True)


def _wide(dtype: Any) -> Any:
    inexact = isinstance(dtype, np.dtype) and jnp.issubdtype(dtype, jnp.inexact)
    return jnp.promote_types(dtype, jnp.float64) if inexact else dtype


class _Widened(Interpreter):
    widens = True

    def typed(self, x: Array, like: Any) -> Array:
        if not self.widens or getattr(x, "dtype", None) == _wide(like.dtype):
            return x
        return (
            x.astype(_wide(like.dtype))
            if isinstance(x, jax.Array)
            else np.array(x, _wide(like.dtype))
        )

    def primitive(self, equation: JaxprEqn, given: list[Array], caller: str) -> Sequence[Array]:
        kind, params = equation.primitive.name, equation.params
        if not self.widens:
            return bound(equation, given, params)
        if kind == "reduce_precision":
            return given
        if kind == "bitcast_convert_type":  # Random numbers are made of bits.
            narrow: Any = equation.invars[0].aval
            found = bound(equation, [given[0].astype(narrow.dtype)], params)[0]
            return [self.typed(found, equation.outvars[0].aval)]
        if kind.startswith("scatter"):  # Its rule for combining has been traced for one type.
            kept = ("dimension_numbers", "indices_are_sorted", "unique_indices", "mode")
            return [
                getattr(jax.lax, kind.replace("-", "_"))(*given, **{x: params[x] for x in kept})
            ]
        if "callback" in params or kind == "ffi_call" or list(jaxprs_in_params(params)):
            if any(is_float(x.aval) for x in equation.outvars):
                raise UnsupportedError(f"JAX's `{kind}` keeps to its own types")
            given = [x.astype(y.aval.dtype) for x, y in zip(given, equation.invars, strict=True)]  # type: ignore[attr-defined]
        return bound(equation, given, {key: _wide(x) for key, x in params.items()})


class _Showing(_Widened):
    def __init__(self, call: Watched) -> None:
        self.call, self.widens = call, call.watch.widens
        self._singular: dict[str, str] = {}
        self._tensors: dict[int, tuple[Array, Tensor]] = {}

    def equation(self, equation: JaxprEqn, given: list[Array], caller: str) -> Sequence[Array]:
        name, params = equation.primitive.name, equation.params
        if name in ("custom_jvp_call", "custom_vjp_call") and not in_jax(params["call_jaxpr"]):
            self._show(
                f"a {name.removesuffix('_call')}", caller or place_of(equation), [], [], None
            )
        return super().equation(equation, given, caller)

    def primitive(self, equation: JaxprEqn, given: list[Array], caller: str) -> Sequence[Array]:
        name, results = equation.primitive.name, super().primitive(equation, given, caller)
        types = [x.aval.dtype for x in (*equation.outvars, *equation.invars)]  # type: ignore[attr-defined]
        floats = [jnp.issubdtype(x, jnp.floating) for x in types]
        if not results or not any(floats):
            return results
        place = caller or place_of(equation)
        if self.call.backward and name in _SINGULAR:
            self._singular.setdefault(place, name)
        dtype = torch_dtype(types[0]) if floats[0] else None
        changed = self._show(self._singular.get(place, name), place, given, results, dtype)
        pairs = zip(changed or (), results, strict=False)
        return [x.numpy().astype(like.dtype) for x, like in pairs] or results

    def _show(self, name: str, place: str, given: Any, results: Any, dtype: Any) -> Any:
        inputs, outputs = ([*map(self._tensor, x)] for x in (given, results))
        call, line = self.call, line_of(place)
        alike = len({x.shape for x in inputs + outputs} - {()}) <= 1
        kinds = call.backward, alike and name in _POINTWISE, name == "stop_gradient", dtype
        return call.watch.see(
            WatchedOperation(name, line, line, call.step, inputs, outputs, *kinds)
        )

    def _tensor(self, x: Array) -> Tensor:
        """The same one for a result and for its later use as an input."""
        if id(x) not in self._tensors:
            if len(self._tensors) > 64:
                self._tensors.clear()
            array = np.array(x)  # torch cannot take NumPy's bfloat16.
            array = array.astype(np.float32) if is_float(array) and array.itemsize < 4 else array
            self._tensors[id(x)] = x, torch.from_numpy(array)
        return self._tensors[id(x)][1]
