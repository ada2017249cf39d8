"""Puts back the global state that a user's module, Dask or an in-process worker may change."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from operator import attrgetter
from typing import Any

import torch

from ...tasks.core.randomness import restored_globals

Setting = tuple[Callable[[], Any], Callable[[Any], object]]

# Under `torch.backends`. Setting one may change those after it.
_BACKEND_FLAGS = (
    "cudnn.enabled",
    "cudnn.benchmark",
    "cudnn.deterministic",
    "cudnn.allow_tf32",
    "mkldnn.enabled",
    "fp32_precision",
    "cudnn.fp32_precision",
    "cudnn.conv.fp32_precision",
    "cudnn.rnn.fp32_precision",
    "cuda.matmul.fp32_precision",
    "mkldnn.matmul.fp32_precision",
)


@contextmanager
def preserved_process_state() -> Iterator[None]:
    """The random generators, signal handlers and torch's flags."""
    with ExitStack() as undo:
        gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
        undo.enter_context(restored_globals(gpus))
        settings = list(_torch_settings())
        if threading.current_thread() is threading.main_thread():
            handled = [n for n in signal.valid_signals() if signal.getsignal(n) is not None]
            settings += [(partial(signal.getsignal, n), partial(signal.signal, n)) for n in handled]
        for get, put in reversed(settings):
            undo.callback(_restore, get, put, _read(get))
        yield


def _torch_settings() -> Iterator[Setting]:
    yield torch.get_default_dtype, torch.set_default_dtype
    yield torch.get_default_device, torch.set_default_device
    yield torch.get_num_threads, torch.set_num_threads
    yield torch.is_grad_enabled, torch.set_grad_enabled
    yield torch.is_anomaly_enabled, torch.set_anomaly_enabled
    yield torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode
    yield torch.get_float32_matmul_precision, torch.set_float32_matmul_precision
    for path in _BACKEND_FLAGS:
        owner_path, _, name = f"backends.{path}".rpartition(".")
        owner = attrgetter(owner_path)(torch)
        yield partial(getattr, owner, name), partial(setattr, owner, name)


def _read(get: Callable[[], Any]) -> Any:
    """torch refuses to read an older TF32 flag once a newer one contradicts it."""
    with suppress(RuntimeError):
        return get()


def _restore(get: Callable[[], Any], put: Callable[[Any], object], before: Any) -> None:
    if before is not None and _read(get) != before:
        put(before)
