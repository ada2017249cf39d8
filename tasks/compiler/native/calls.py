"""What the rule for an ATen operation is given, besides that operation's arguments."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..program import Operation
from .graph import Node
from .symbolic import Space, Symbols


@dataclass(frozen=True)
class AtenCall:
    space: Space
    operation: Operation
    name: str
    dtype: torch.dtype
    """Of the first result."""
    value: Callable[[Symbols], Tensor | None]
    """An argument's value if it is a constant, which the graph then depends on."""
    constant: Callable[[Tensor], Symbols]
    """Makes a table of a tensor that follows from the program's shapes and `value`s alone."""

    def cast(self, x: Symbols | float, dtype: torch.dtype | None = None) -> Symbols:
        target = dtype or self.dtype
        if not isinstance(x, Symbols):
            return self.space.number(x, target)
        if x.dtype == target or not x.ids.numel():
            return Symbols(x.ids, target)
        return self.space.map(lambda node: node.to(target), x)

    def map(self, function: Callable[..., Node], *operands: Symbols | float) -> Symbols:
        """Elementwise, in the result's type."""
        return self.space.map(function, *map(self.cast, operands))


Rule = Callable[..., Any]
SomeRule = TypeVar("SomeRule", bound=Rule)
"""From a `AtenCall` and the arguments to the results, or to `NotImplemented`."""


class Rules(dict[str, Rule]):
    def of(self, *names: str) -> Callable[[SomeRule], SomeRule]:
        def register(rule: SomeRule) -> SomeRule:
            self.update(dict.fromkeys(names, rule))
            return rule

        return register
