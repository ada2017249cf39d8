"""Taking large pieces of the CPU's memory, and giving them back."""

import ctypes
import math
import platform

import numpy as np
import torch
from torch import Tensor

CACHE_LINE = 64


def large_buffer(*shape: int) -> Tensor:
    """Bytes on the CPU, from the start of a cache line. NumPy asks for huge pages, which are far
    cheaper to touch for the first time than torch's."""
    size = math.prod(shape)
    memory = torch.from_numpy(np.empty(size + CACHE_LINE, np.uint8))
    return memory.narrow(0, -memory.data_ptr() % CACHE_LINE, size).view(shape)


def release_free_memory() -> None:
    """After a large graph is dropped. glibc would keep it, in pieces too small for large arrays."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
