"""Looking into an autograd graph, and going back through it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

from .trees import tree_map


def with_autograd(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call the user's code with gradients on, since it may take forces by `autograd.grad`.

    Where the caller wants no graph, none comes back.
    """
    if torch.is_grad_enabled():
        return function(*arguments)
    with torch.enable_grad():
        results = function(*tree_map(Tensor.detach, arguments))
    return tree_map(Tensor.detach, results)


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


def has_custom_backward(outputs: Iterable[Tensor]) -> bool:
    """Whether a hand-written backward lies on the way. Its own derivative may be silently wrong."""
    return any(map(is_custom, nodes_behind(outputs)))


def nodes_behind(outputs: Iterable[Tensor]) -> Iterator[Node]:
    pending = [x.grad_fn for x in outputs if x.grad_fn is not None]
    seen = set(pending)
    while pending:
        yield (node := pending.pop())
        for parent, _ in node.next_functions:
            if parent is not None and parent not in seen:
                seen.add(parent)
                pending.append(parent)


def is_custom(node: Node) -> bool:
    if getattr(node, "is_identity", False):  # One of our own gates.
        return False
    # C++ extensions and TorchScript's fused graphs have no Python type of their own.
    return isinstance(node, BackwardCFunction) or type(node).__name__ == "CppFunction"
