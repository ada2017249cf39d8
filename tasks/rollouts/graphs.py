"""A look into an autograd graph."""

from collections.abc import Iterable

from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node


def has_custom_backward(outputs: Iterable[Tensor]) -> bool:
    """Whether a hand-written backward lies on the way. Its own derivative may be silently wrong."""
    pending = [x.grad_fn for x in outputs if x.grad_fn is not None]
    seen = set(pending)
    while pending:
        node = pending.pop()
        if _is_custom(node):
            return True
        for parent, _ in node.next_functions:
            if parent is not None and parent not in seen:
                seen.add(parent)
                pending.append(parent)
    return False


def _is_custom(node: Node) -> bool:
    if isinstance(node, BackwardCFunction):
        return not hasattr(node._forward_cls, "derived")
    # C++ extensions and TorchScript's fused graphs have no Python type of their own.
    return type(node).__name__ == "CppFunction"
