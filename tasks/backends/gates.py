"""Identities in an autograd graph, at which a backward pass can read and change cotangents."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from ..core.backward import Cotangents
from ..core.trees import Tree, floats, with_floats

Place = Literal["state", "observation", "memory"]
Change = Callable[[int, Cotangents], Cotangents]
"""From the step and the cotangents of its `floats` tensors to those that flow on."""


class Gates:
    """The gates of one graph. Outside `changing`, they pass every cotangent on as it is."""

    def __init__(self) -> None:
        self.anchor = torch.zeros((), requires_grad=True)
        """An input of every gate. A backward pass to it reaches even those that no action moves."""
        self.edges: dict[tuple[Place, int], list[GradientEdge]] = {}
        # The graph's nodes hold this and not `self`, or the graph would keep itself alive.
        self._changes: dict[Place, Change] = {}

    def __call__(self, place: Place, step: int, tree: Tree, *, anchored: bool = True) -> Tree:
        parts = floats(tree)
        if not parts or not (anchored or any(x.requires_grad for x in parts)):
            return tree
        passed = _Gate.apply((self._changes, place, step), self.anchor, *parts)  # type: ignore[no-untyped-call]
        self.edges[place, step] = [get_gradient_edge(x) for x in passed if x.requires_grad]
        return with_floats(tree, passed)

    @contextmanager
    def changing(self, changes: Mapping[Place, Change]) -> Iterator[None]:
        self._changes.update(changes)
        try:
            yield
        finally:
            self._changes.clear()


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, where: Any, anchor: Tensor, *parts: Tensor) -> tuple[Tensor, ...]:
        ctx.where, ctx.is_identity = where, True
        ctx.set_materialize_grads(False)
        return tuple(map(Tensor.clone, parts))

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        changes, place, step = ctx.where
        return None, None, *(changes[place](step, cotangents) if place in changes else cotangents)
