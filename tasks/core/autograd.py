"""Looking into an autograd graph, and going back through it."""

import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

from .torch_private import sequence_number
from .trees import tree_map

# At most about this many nodes are freed by recursion.
SPAN = 128
_KEPT = "gradsweep.kept"
_REALLY_OFF = ContextVar("gradients are off for the user's code too", default=False)


def with_autograd(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call the user's code with gradients on, since it may take forces by `autograd.grad`.

    Where the caller wants no graph, none comes back.
    """
    if torch.is_grad_enabled():
        return function(*arguments)
    with users_grad_mode():
        results = function(*tree_map(Tensor.detach, arguments))
    return tree_map(Tensor.detach, results)


def users_grad_mode() -> torch.set_grad_enabled:
    """The mode in which a simulator runs: gradients are on, unless `without_autograd` is."""
    return torch.set_grad_enabled(not _REALLY_OFF.get())


@contextmanager
def without_autograd() -> Iterator[None]:
    """Like `no_grad`, and for the user's code too."""
    token = _REALLY_OFF.set(True)
    try:
        with torch.no_grad():
            yield
    finally:
        _REALLY_OFF.reset(token)


def quiet_vmap(function: Callable[..., Any], *arguments: Any, randomness: str = "error") -> Any:
    """Without torch's warning of an operation that it maps by a loop, which no user can act on."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")
        return torch.vmap(function, randomness=randomness)(*arguments)


def pull_back(
    outputs: Sequence[Tensor], cotangents: Sequence[Tensor | None], targets: Sequence[Any]
) -> Sequence[Tensor | None]:
    """The cotangents of tensors or gradient edges. None stands for zero, and the graph is kept."""
    pairs = zip(outputs, cotangents, strict=True)
    # Scalars, because handing autograd the cotangents themselves imports SymPy.
    totals = [(x * given).sum() for x, given in pairs if given is not None and x.requires_grad]
    wanted = {k: x for k, x in enumerate(targets) if getattr(x, "requires_grad", True)}
    if not totals or not wanted:
        return [None] * len(targets)
    found = torch.autograd.grad(totals, [*wanted.values()], retain_graph=True, allow_unused=True)
    return list(map(dict(zip(wanted, found, strict=True)).get, range(len(targets))))


def flattened(grads: Iterable[Tensor | None], leaves: Iterable[Tensor], *batch: int) -> Tensor:
    """`[*batch, entries of the leaves]` from a gradient for each leaf. None stands for zero."""
    parts = [
        x.new_zeros(*batch, x.numel()) if g is None else g.to_dense().reshape(*batch, x.numel())
        for g, x in zip(grads, leaves, strict=True)
    ]
    return torch.cat(parts, -1)


def has_custom_backward(outputs: Iterable[Tensor]) -> bool:
    """Whether a hand-written backward lies on the way. Its own derivative may be silently wrong."""
    return any(map(is_custom, nodes_behind(outputs)))


def nodes_behind(outputs: Iterable[Tensor]) -> list[Node]:
    nodes = list(dict.fromkeys(x.grad_fn for x in outputs if x.grad_fn is not None))
    seen = set(nodes)
    for node in nodes:
        for parent in parents_of(node):
            if parent not in seen:
                seen.add(parent)
                nodes.append(parent)
    return nodes


def parents_of(node: Node) -> list[Node]:
    """Every walk must use this, and never `next_functions` itself.

    A node keeps the Python object that a walk gave it, and torch frees such nodes by recursion,
    which overflows the stack in a deep graph. So the recursion is cut after each `SPAN` of nodes.
    """
    parents = [parent for parent, _ in node.next_functions if parent is not None]
    span = sequence_number(node) // SPAN
    for parent in parents:
        if sequence_number(parent) // SPAN != span and not hasattr(parent, "variable"):
            free_later(parent, after=node)
    return parents


def free_later(node: Node, *, after: Node) -> None:
    """Keep `node` until the later node has been freed, and then free it from a loop."""
    metadata: Any = after.metadata
    if _KEPT not in metadata:
        metadata[_KEPT] = _Kept()
    metadata[_KEPT].add(node)


class _Kept(set[Node]):
    _thread = threading.local()

    def __del__(self) -> None:
        queue = vars(self._thread).setdefault("queue", [])
        queue.append(list(self))
        self.clear()
        if len(queue) == 1:  # Otherwise a call further up the stack is in this loop.
            while queue:
                queue[0].clear()
                del queue[0]


def is_custom(node: Node) -> bool:
    if getattr(node, "is_identity", False):  # One of our own gates.
        return False
    # C++ extensions and TorchScript's fused graphs have no Python type of their own.
    return isinstance(node, BackwardCFunction) or type(node).__name__ == "CppFunction"
