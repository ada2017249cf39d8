"""Compiled steps, and the loop that runs them over arrays [step, entry, row]."""

import ctypes
from array import array
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache, cached_property, lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...core.memory import CACHE_LINE, large_buffer
from ...spec.errors import UnsupportedError
from ..program import collector_paused
from . import cuda
from .emitter import FALLBACK, Ahead, CSource, emit
from .graph import Address, Node
from .scalars import scalarized
from .toolchain import hand_written, library

# This takes the compiler about a minute, which would no longer be repaid.
MOST_LINES = 200_000


class Target(NamedTuple):
    """What kernels are compiled for. A tile is a vector of `real` on a CPU, and a warp on a GPU."""

    real: torch.dtype
    device: torch.device

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def lanes(self) -> int:
        return cuda.LANES if self.on_gpu else _lanes(self.real)

    def padded(self, rows: int) -> int:
        """The number of rows that fills whole tiles."""
        return -(-rows // self.lanes) * self.lanes

    def in_lanes(self, x: Tensor) -> Tensor:
        """A copy of [..., row] for a kernel, with the last row repeated to fill a tile."""
        rows = x.shape[-1]
        if rows % self.lanes == 0:
            return x.clone(memory_format=torch.contiguous_format)
        spare = x[..., -1:].expand(*x.shape[:-1], self.padded(rows) - rows)
        return torch.cat([x, spare], -1).contiguous()


class NativeKernel:
    """Stores each node in the port of that name.

    With `known`, it runs the graph's `scalarized` form. A CPU compiles the graph itself only if a
    tile needs that. A GPU cannot stop to ask, so it compiles both.
    """

    @collector_paused()
    def __init__(
        self,
        stores: Mapping[str, Node | None],
        target: Target,
        ahead: Ahead | None = None,
        known: Mapping[Address, float] | None = None,
        exact: bool = False,
        records: Collection[str] = (),
    ) -> None:
        self.stores, self.target = {port: x for port, x in stores.items() if x is not None}, target
        nodes, doubt = (
            (self.stores, None) if known is None else scalarized(self.stores, known, exact)
        )
        source = emit(nodes, ahead, doubt, records)
        self.lines = source.text.count("\n")
        if self.lines > MOST_LINES:
            raise UnsupportedError(
                f"its step is too long ({self.lines:,} statements). Work on whole tensors, "
                "or give each pass of a Python loop the same operations, so that it stays a loop"
            )
        self.ports, self.workspace = source.ports, source.workspace
        self.optional = frozenset(stores) - source.read
        if target.on_gpu:
            fallback = emit(self.stores if doubt else {})
            self.ports += fallback.ports
            self.optional = self.optional - fallback.read | {FALLBACK}
            self.step = cuda.compiled(source, fallback, target.device)
        else:
            self.function = _function(source, target.real)
            self.address = _address(self.function)

    @cached_property
    def fallback(self) -> "NativeKernel":
        return NativeKernel(self.stores, self.target)

    def bind(self, tensors: Mapping[str, Tensor], before: "Stage | None" = None) -> "Stage":
        """A tensor is [step, entry, row], or [entry, row] if all steps use the same, or a shared
        buffer. Its rows are contiguous and `padded`, or it is [tile, step, entry, lane]. A store
        with no tensor is skipped. On a CPU, the stage can begin each step with one `before` it."""
        return Stage(self, dict(tensors), before)


class Stage:
    """A kernel with its tensors, which it keeps alive."""

    def __init__(
        self, kernel: NativeKernel, tensors: dict[str, Tensor], before: "Stage | None"
    ) -> None:
        self.kernel, self.tensors, self.before = kernel, tensors, before
        self.errors: list[BaseException] = before.errors if before else []
        self.workspace: int = max(kernel.workspace, before.workspace if before else 0)
        if FALLBACK in kernel.ports and not kernel.target.on_gpu:
            self.callback = _fallback(kernel, dict(tensors), self.errors)
            tensors[FALLBACK] = torch.tensor([_address(self.callback)], device="cpu")
        bound = [tensors.get(x) if x in kernel.optional else tensors[x] for x in kernel.ports]
        self.ports = ports_of(bound, kernel.target)

    @cached_property
    def in_c(self) -> "array[int]":
        """A `Stage` of lanes.h."""
        own = array("q", [self.kernel.address, self.ports.buffer_info()[0]])
        if not self.before:
            return own
        self._pair = self.before.in_c + own
        both = _address(_loops(self.kernel.target.real).both)
        return array("q", [both, self._pair.buffer_info()[0]])


def _address(function: Any) -> int:
    # `ctypes.cast` would make a cycle, and a callback's tensors would wait for the collector.
    return ctypes.c_void_p.from_buffer(function).value or 0


def _fallback(kernel: NativeKernel, tensors: dict[str, Tensor], errors: list[BaseException]) -> Any:
    ready: list[Any] = []

    def step(t: int, tile: int) -> None:
        # No exception can pass through C, so `run_in_c` raises it afterwards.
        try:
            if not errors:
                if not ready:
                    ready.extend([stage := kernel.fallback.bind(tensors), workspace([stage])])
                call(kernel.fallback.function, ready[0].ports, t, tile, ready[1])
        except BaseException as error:
            errors.append(error)

    return ctypes.CFUNCTYPE(None, ctypes.c_long, ctypes.c_long)(step)


def ports_of(tensors: Iterable[Tensor | None], target: Target) -> "array[int]":
    """Each as a `Port` of lanes.h and threads.h."""
    found, lanes = list[int](), target.lanes
    for x in tensors:
        if x is None:
            found += 0, 0, 0, 0
            continue
        assert x.device == target.device
        size, (tile, step, entry, _) = x.element_size(), (0, 0, 0, *x.stride())[-4:]
        tile = lanes if x.size(-1) > lanes else tile
        found += x.data_ptr(), step * size, entry * size, tile * size
    return array("q", found)


def run(stages: Sequence[Stage], steps: range, rows: int) -> None:
    target, span = stages[0].kernel.target, (steps.start, len(steps), steps.step)
    tiles = -(-rows // target.lanes)
    if target.on_gpu:
        arguments = [*span, *(k for x in stages for k in x.ports)]
        cuda.launch(tuple(x.kernel.step for x in stages), arguments, tiles, target.device)
    else:
        run_in_c(_loops(target.real).loop, stages, len(stages), *span, tiles)


def run_in_c(loop: Any, stages: Sequence[Stage], *arguments: "int | Tensor | array[int]") -> None:
    """Call a C function that takes a table of stages, these arguments and a workspace."""
    call(loop, array("q", [k for x in stages for k in x.in_c]), *arguments, workspace(stages))
    for stage in stages:
        if stage.errors:
            raise stage.errors.pop()


def workspace(stages: Sequence[Stage]) -> Tensor:
    size = max(x.workspace * x.kernel.target.lanes for x in stages)
    return torch.empty(size, dtype=torch.uint8, device="cpu")


def call(function: Any, *arguments: "int | Tensor | array[int]") -> None:
    """Call a C function whose arguments are all `long` or pointers."""
    numbers = [
        x if isinstance(x, int) else x.data_ptr() if isinstance(x, Tensor) else x.buffer_info()[0]
        for x in arguments
    ]
    function(*map(ctypes.c_long, numbers))


def records(ports: Mapping[Node, str], real: torch.dtype, *leading: int) -> dict[str, Tensor]:
    """Arrays [*leading, entry, lane] that lie side by side, so that a step reads one stretch.

    Without a dimension for tiles, they are scratch memory that every tile uses in turn. That
    holds only on a CPU, since a GPU's tiles run at once.
    """
    count = _lanes(real)
    lines = [-(-x.size * count * x.dtype.itemsize // CACHE_LINE) for x in ports]
    # Steps that lie a power of 2 apart would all compete for the same sets of the cache.
    whole, found = large_buffer(*leading, (sum(lines) | 1) * CACHE_LINE), {}
    typed = {dtype: whole.view(dtype) for dtype in {x.dtype for x in ports}}
    for (x, name), first in zip(ports.items(), accumulate(lines, initial=0), strict=False):
        own = typed[x.dtype].narrow(-1, first * CACHE_LINE // x.dtype.itemsize, x.size * count)
        found[name] = own.view(*leading, x.size, count)
    return found


@cache
def _lanes(real: torch.dtype) -> int:
    return int(_loops(real).lanes())


def _loops(real: torch.dtype) -> ctypes.CDLL:
    return hand_written(__package__, "loop.c", real)


@lru_cache(maxsize=256)
def _function(source: CSource, real: torch.dtype) -> Any:
    # A library is never unloaded, so the address stays good.
    return library(source, real).step
