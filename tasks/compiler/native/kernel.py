"""Compiled steps, and the loop that runs them over arrays [step, entry, row]."""

import ctypes
from array import array
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ...core.memory import CACHE_LINE, large_buffer
from ...spec.errors import UnsupportedError
from .emitter import Ahead, CSource, emit
from .graph import Node
from .toolchain import hand_written, library

# The compiler's time grows faster than the source, and would no longer be repaid.
MOST_LINES = 60_000


class NativeKernel:
    """Stores each node in the port of that name. `real` sets the number of lanes."""

    def __init__(
        self, stores: Mapping[str, Node | None], real: torch.dtype, ahead: Ahead | None = None
    ) -> None:
        source = emit({port: x for port, x in stores.items() if x is not None}, ahead)
        if (lines := source.text.count("\n")) > MOST_LINES:
            raise UnsupportedError(f"its step is too long to compile ({lines:,} statements)")
        self.real, self.ports, self.workspace = real, source.ports, source.workspace
        self.optional = frozenset(stores) - source.read
        self.address = _address(source, real)

    def bind(self, tensors: Mapping[str, Tensor]) -> "Stage":
        """A tensor is [step, entry, row], or [entry, row] if all steps use the same, or a shared
        buffer. Its rows are contiguous and `padded`, or it is [tile, step, entry, lane]. A store
        with no tensor is skipped."""
        return Stage(
            self, [tensors.get(x) if x in self.optional else tensors[x] for x in self.ports]
        )


class Stage:
    """A kernel with its tensors, which it keeps alive."""

    def __init__(self, kernel: NativeKernel, tensors: Sequence[Tensor | None]) -> None:
        self.kernel, self.tensors = kernel, tensors
        self.ports = array("q", [k for x in tensors for k in port_of(x, kernel.real)])


def port_of(x: Tensor | None, real: torch.dtype) -> tuple[int, int, int, int]:
    """A `Port` of lanes.h."""
    if x is None:
        return 0, 0, 0, 0
    size, (tile, step, entry, _) = x.element_size(), (0, 0, 0, *x.stride())[-4:]
    tile = lanes(real) if x.shape[-1] > lanes(real) else tile
    return x.data_ptr(), step * size, entry * size, tile * size


def run(stages: Sequence[Stage], steps: range, rows: int) -> None:
    real = stages[0].kernel.real
    span = steps.start, len(steps), steps.step, -(-rows // lanes(real))
    call(_loops(real).loop, table(stages), len(stages), *span, workspace(stages))


def table(stages: Sequence[Stage]) -> "array[int]":
    """The stages as C takes them."""
    return array("q", [k for x in stages for k in (x.kernel.address, x.ports.buffer_info()[0])])


def workspace(stages: Sequence[Stage]) -> Tensor:
    size = max(x.kernel.workspace * lanes(x.kernel.real) for x in stages)
    return torch.empty(size, dtype=torch.uint8, device="cpu")


def call(function: Any, *arguments: "int | Tensor | array[int]") -> None:
    """Call a C function whose arguments are all `long` or pointers."""
    numbers = [
        x if isinstance(x, int) else x.data_ptr() if isinstance(x, Tensor) else x.buffer_info()[0]
        for x in arguments
    ]
    function(*map(ctypes.c_long, numbers))


@cache
def lanes(real: torch.dtype) -> int:
    return int(_loops(real).lanes())


def padded(rows: int, real: torch.dtype) -> int:
    """The number of rows that fills whole tiles."""
    return -(-rows // lanes(real)) * lanes(real)


def records(ports: Mapping[Node, str], real: torch.dtype, *leading: int) -> dict[str, Tensor]:
    """Arrays [*leading, entry, lane] that lie side by side, so that a step reads one stretch.

    Without a dimension for tiles, they are scratch memory that every tile uses in turn.
    """
    count = lanes(real)
    lines = [-(-x.size * count * x.dtype.itemsize // CACHE_LINE) for x in ports]
    # Steps that lie a power of 2 apart would all compete for the same sets of the cache.
    whole, found = large_buffer(*leading, (sum(lines) | 1) * CACHE_LINE), {}
    typed = {dtype: whole.view(dtype) for dtype in {x.dtype for x in ports}}
    for (x, name), first in zip(ports.items(), accumulate(lines, initial=0), strict=False):
        own = typed[x.dtype].narrow(-1, first * CACHE_LINE // x.dtype.itemsize, x.size * count)
        found[name] = own.view(*leading, x.size, count)
    return found


def in_lanes(x: Tensor, real: torch.dtype) -> Tensor:
    """A copy of [..., row] that a kernel can read, with the last row repeated to fill its tile."""
    rows = x.shape[-1]
    if rows % lanes(real) == 0:
        return x.clone(memory_format=torch.contiguous_format)
    spare = x[..., -1:].expand(*x.shape[:-1], padded(rows, real) - rows)
    return torch.cat([x, spare], -1).contiguous()


def _loops(real: torch.dtype) -> ctypes.CDLL:
    return hand_written(__package__, "loop.c", real)


@lru_cache(maxsize=256)
def _address(source: CSource, real: torch.dtype) -> int:
    # A library is never unloaded, so the address stays good.
    function = library(source.text, real, list(source.floats)).step
    return ctypes.cast(function, ctypes.c_void_p).value or 0
