"""What the tensors of a user's loop depend on, found by walking their autograd graph.

Estimators see the policy only through the outputs that `Window.sample` returned. Any other way from
the loss to the weights would be dropped without a trace, so it has to be found here.
"""

from collections.abc import Iterable
from functools import reduce
from operator import or_

from torch import Tensor, nn
from torch.autograd.graph import Node

from ...core.autograd import is_custom, parents_of

SAMPLE, DIRECT, WEIGHT, EARLIER, CUSTOM_DIRECT = (1 << k for k in range(5))
"""Bits for: an action; `Window.distribution`; the policy's weights by another way; an earlier
window; and `Window.distribution` behind a hand-written backward."""
_FIRST_FOREIGN = 5
_MARK = "gradsweep.window"


def mark(outputs: Iterable[Tensor], window: object, kind: int) -> None:
    """Make the policy's outputs the places at which a walk stops."""
    for x in outputs:
        if x.grad_fn is not None:
            x.grad_fn.metadata[_MARK] = window, kind  # type: ignore[index]


class Paths:
    """Calling it gives the bits of everything that some tensors depend on."""

    def __init__(self, window: object, weights: Iterable[Tensor]) -> None:
        self.window, self.weights = window, {id(p) for p in weights}
        self._foreign: list[Tensor] = []
        self._bits: dict[Node, int] = {}

    def __call__(self, outputs: Iterable[Tensor]) -> int:
        roots = [x.grad_fn for x in outputs if x.grad_fn is not None]
        pending: list[tuple[Node, list[Node] | None]] = [(node, None) for node in roots]
        while pending:
            node, parents = pending.pop()
            if parents is not None:
                bits = reduce(or_, map(self._bits.__getitem__, parents), 0)
                self._bits[node] = bits | (
                    CUSTOM_DIRECT if bits & DIRECT and is_custom(node) else 0
                )
            elif node not in self._bits:
                if (own := self._end(node)) is not None:
                    self._bits[node] = own
                    continue
                parents = parents_of(node)
                pending += [(node, parents), *((parent, None) for parent in parents)]
        return reduce(or_, map(self._bits.__getitem__, roots), 0)

    def foreign(self, bits: int) -> list[Tensor]:
        """The trainable parameters among `bits` that are not the policy's."""
        return [p for k, p in enumerate(self._foreign) if bits >> (_FIRST_FOREIGN + k) & 1]

    def _end(self, node: Node) -> int | None:
        """The bits of a node at which the walk stops."""
        if node.name() == "CloneBackward0" and _MARK in node.metadata:  # type: ignore[operator]
            window, kind = node.metadata[_MARK]  # type: ignore[index]
            return int(kind) if window is self.window else EARLIER
        leaf = getattr(node, "variable", None)
        if id(leaf) in self.weights:
            return WEIGHT
        if isinstance(leaf, nn.Parameter):
            self._foreign.append(leaf)
            return 1 << (_FIRST_FOREIGN + len(self._foreign) - 1)
        return None
