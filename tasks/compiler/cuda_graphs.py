"""Replay a whole loop as one CUDA graph, since launching its kernels takes longer than they run."""

import threading
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import torch
from cachetools import LRUCache
from torch import Tensor

from ..core.declining import Attempt, refusals_as
from ..core.torch_private import copy_all, pytree_leaves
from ..core.trees import tensors, tree_map
from ..spec.errors import UnsupportedError

# Capturing costs about as much as this many plain calls.
PATIENCE = 3
# A graph holds on to the memory of its whole loop, and a large loop does not wait for launches.
LARGEST_SHARE = 1 / 32


class _Capture:
    def __init__(self) -> None:
        self.calls = 0
        self.graph: torch.cuda.CUDAGraph | None = None

    def run(self, function: Callable[..., Any], arguments: Any) -> Any:
        if self.graph is None:
            results = function(*arguments)
            self.calls += 1
            if self.calls == PATIENCE and _small((arguments, results)):
                with Attempt(), suppress(torch.OutOfMemoryError), refusals_as(UnsupportedError):
                    self._capture(function, arguments)
            return results
        copy_all(tensors(self.arguments), tensors(arguments))
        self.graph.replay()
        return tree_map(Tensor.clone, self.results)

    def _capture(self, function: Callable[..., Any], arguments: Any) -> None:
        own, graph = tree_map(Tensor.clone, arguments), torch.cuda.CUDAGraph()
        stream = _stream(torch.cuda.current_device())
        # A rehearsal sets up the stream's libraries, and finds what would break a capture halfway.
        torch.cuda.synchronize()
        with torch.cuda.stream(stream), _never_waiting():
            rehearsed = function(*own)
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            results = function(*own)
        graph.replay()
        pairs = zip(tensors(results), tensors(rehearsed), strict=True)
        if torch.stack([a.isclose(b, equal_nan=True).all() for a, b in pairs]).all():
            self.arguments, self.results, self.graph = own, results, graph


GRAPHS = LRUCache[Hashable, _Capture](6)


def captured(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function`, whose work must depend only on its arguments' layout."""
    first = tensors(arguments[0])[0]
    if not first.is_cuda:
        return function(*arguments)
    leaves = pytree_leaves(arguments)
    # A graph would skip a callback, and fix the value of a tensor on the host.
    if any(callable(x) or (isinstance(x, Tensor) and not x.is_cuda) for x in leaves):
        return function(*arguments)
    layout = tuple((x.shape, x.dtype, x.device) if isinstance(x, Tensor) else x for x in leaves)
    with torch.cuda.device(first.device):
        graph = GRAPHS.setdefault((function, layout, threading.get_ident()), _Capture())
        return graph.run(function, arguments)


def _small(tree: Any) -> bool:
    return sum(x.nbytes for x in tensors(tree)) <= LARGEST_SHARE * torch.cuda.mem_get_info()[1]


@cache
def _stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def _never_waiting() -> Iterator[None]:
    """Make an error of any operation that waits for the GPU."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)
            torch.cuda.synchronize()
