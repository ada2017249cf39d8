"""The configuration under which gradsweep calls JAX, and arrays on their way in and out."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.experimental.compilation_cache.compilation_cache import reset_cache, set_cache_dir
from torch import Tensor

from ...core.machine import cache_folder, share_gpu_with_jax
from ...core.notices import announced
from ...core.randomness import TURN

Array = Any
"""A JAX array, or a NumPy array on its way to becoming one."""

share_gpu_with_jax()


def needs_x64(*dtypes: torch.dtype) -> bool:
    """Where the caller has turned 64 bits on, the caller's code may count on them."""
    return torch.float64 in dtypes or bool(jax.config.read("jax_enable_x64"))


@contextmanager
def configured(x64: bool) -> Iterator[None]:
    """Full precision and a disk cache for a while. A cache that the caller has set is kept."""
    with TURN, jax.enable_x64(x64), jax.default_matmul_precision("highest"), ExitStack() as undo:
        if jax.config.values["jax_compilation_cache_dir"] is None:
            undo.callback(reset_cache)
            undo.callback(jax.config.update, "jax_compilation_cache_dir", None)
            set_cache_dir(str(cache_folder() / "jax"))
        yield


class Jitted:
    """`jax.jit`, which names `what` it compiles if that takes long. Call it in `configured`."""

    def __init__(self, function: Callable[..., Any], what: str, **options: Any) -> None:
        def traced(*arguments: Any) -> Any:
            self._call.enter_context(announced(f"compiling {what} with XLA, once for each shape"))
            return function(*arguments)

        self._jitted = jax.jit(traced, **options)

    def __call__(self, *arguments: Any) -> Any:
        with ExitStack() as self._call:
            return self._jitted(*arguments)


def to_jax(x: Tensor, x64: bool) -> Array:
    """A copy, because JAX may read it later and torch may write it sooner.

    `x64` is that of the call which it is for, since JAX narrows a new array's type without it.
    """
    copy = x.detach().clone(memory_format=torch.contiguous_format)
    if copy.is_cuda and jax.default_backend() == "gpu":
        with jax.enable_x64(x64):
            return jnp.from_dlpack(copy)
    return copy.cpu().numpy()


def to_torch(x: Array, device: torch.device) -> Tensor:
    """A copy, because JAX's arrays must never be written."""
    if device.type == "cuda" and isinstance(x, jax.Array):
        return torch.from_dlpack(x).to(device, copy=True)  # type: ignore[attr-defined]
    return torch.from_numpy(np.array(x)).to(device)


def jax_dtype(dtype: torch.dtype) -> Any:
    return jnp.dtype(str(dtype).removeprefix("torch."))


def torch_dtype(dtype: Any) -> torch.dtype:
    found: torch.dtype = getattr(torch, jnp.dtype(dtype).name)
    return found


def is_float(x: Array) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.floating))


def is_key(x: Array) -> bool:
    return bool(jnp.issubdtype(jnp.result_type(x), jax.dtypes.prng_key))


def per_row(x: Array, like: Array) -> Array:
    """So that it broadcasts over the later axes of `like`."""
    return x.reshape(x.shape + (1,) * (like.ndim - x.ndim))


def padded(x: Tensor, rows: int) -> Tensor:
    """With copies of its last row, up to a number of rows that has been compiled for."""
    return x if len(x) == rows else torch.cat([x, x[-1:].expand(rows - len(x), *x.shape[1:])])
