"""Importing this gives the process its `cuda:0`."""

import ctypes
import functools
import sys
from contextlib import contextmanager
from types import SimpleNamespace

from .build import library

if "torch" in sys.modules:
    raise ImportError("import second_device.install before torch, which looks for CUDA only once")
_device = ctypes.PyDLL(str(library()))

import torch  # noqa: E402

from . import recurrent_cells  # noqa: E402

_WAITS = {"default": 0, "warn": 1, "error": 2}


@contextmanager
def counting():
    """Afterwards, `operations` is a lower bound on kernel launches, and `waits` counts the times
    that the host would have waited for the device."""
    counts, operations, waits = SimpleNamespace(), _device.operations(), _device.waits()
    yield counts
    counts.operations, counts.waits = _device.operations() - operations, _device.waits() - waits


def _returning(value):
    return lambda *args, **kwargs: value


def _answer_for_cuda():
    """The functions of `torch.cuda` whose C++ halves a build for CPUs lacks."""
    answers = {
        **dict.fromkeys(("_lazy_init", "set_device", "synchronize", "empty_cache"), None),
        **dict.fromkeys(("is_available", "is_initialized", "is_bf16_supported"), True),
        **dict.fromkeys(("current_device", "_exchange_device", "_maybe_exchange_device"), 0),
        **dict.fromkeys(("memory_allocated", "memory_reserved"), 0),
        "device_count": 1,
        "get_device_capability": (8, 0),
        "get_device_name": "stand-in",
        "is_current_stream_capturing": False,
        "max_memory_allocated": 2**20,
        "mem_get_info": (2**34, 2**34),
        "reset_peak_memory_stats": None,
    }
    functions = {name: _returning(answer) for name, answer in answers.items()} | {
        "get_sync_debug_mode": lambda: _device.sync_debug_mode(),
        "set_sync_debug_mode": lambda mode: _device.set_sync_debug_mode(_WAITS.get(mode, mode)),
    }
    for name, function in functions.items():
        for module in (torch.cuda, torch.cuda.random):
            if hasattr(module, name):
                setattr(module, name, functools.wraps(getattr(module, name))(function))
    torch.cuda._initialized = True
    torch.cuda.default_generators = (torch.Generator("cuda:0"),)
    _device.adopt_default_generator(ctypes.c_void_p(torch.cuda.default_generators[0]._cdata))


_device.install()
_answer_for_cuda()
recurrent_cells.register()
