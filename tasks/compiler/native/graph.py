"""The intermediate form: what a program does to one row, as scalars and short arrays.

Besides the elementwise operations of `operations.py`, a node is one of these:

| `op`      | Value                                                | `detail`           |
|-----------|------------------------------------------------------|--------------------|
| `literal` | A number                                             | The number         |
| `load`    | The row's entries in a port                          | The port's name    |
| `shared`  | Consecutive entries of a buffer that all rows share  | An `Address`       |
| `lookup`  | The entries of such a buffer at computed offsets     | An `Address`       |
| `dense`   | A shared matrix times the argument                   | A `Matrix`         |
| `route`   | The arguments' entries, moved and added up           | `Moves` for each   |
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

import torch

WEIGHTS, DIRECTION = "weights", "direction"
"""The shared buffer in which derivatives are taken, and the one that holds its tangent."""

Moves = tuple[tuple[int, int], ...]
"""Pairs of an entry of the argument, and the entry of the result that it is added to."""


class Address(NamedTuple):
    buffer: str
    start: int


class Matrix(NamedTuple):
    buffer: str
    start: int
    rows: int
    columns: int
    row_stride: int
    column_stride: int

    def transposed(self) -> "Matrix":
        buffer, start, rows, columns, row_stride, column_stride = self
        return Matrix(buffer, start, columns, rows, column_stride, row_stride)


@dataclass(eq=False, slots=True, repr=False)
class Node:
    """`size` numbers. An elementwise operation repeats an argument of size 1."""

    op: str
    args: tuple["Node", ...]
    dtype: torch.dtype
    size: int = 1
    detail: Any = None
    birth: int = field(default_factory=count().__next__)

    def __add__(self, other: "Operand") -> "Node":
        return apply("add", self, other)

    def __sub__(self, other: "Operand") -> "Node":
        return apply("sub", self, other)

    def __rsub__(self, other: float) -> "Node":
        return apply("sub", other, self)

    def __mul__(self, other: "Operand") -> "Node":
        return self if is_literal(other, 1) else apply("mul", self, other)

    def __truediv__(self, other: "Operand") -> "Node":
        return self if is_literal(other, 1) else apply("div", self, other)

    def __rtruediv__(self, other: float) -> "Node":
        return apply("div", other, self)

    def __neg__(self) -> "Node":
        return apply("neg", self)

    def __lt__(self, other: "Operand") -> "Node":
        return apply("lt", self, other, dtype=torch.bool)

    def __le__(self, other: "Operand") -> "Node":
        return apply("le", self, other, dtype=torch.bool)

    def __gt__(self, other: "Operand") -> "Node":
        return apply("lt", other, self, dtype=torch.bool)

    def __ge__(self, other: "Operand") -> "Node":
        return apply("le", other, self, dtype=torch.bool)

    def __and__(self, other: "Node") -> "Node":
        return apply("and", self, other)

    def __or__(self, other: "Node") -> "Node":
        return apply("or", self, other)

    def __invert__(self) -> "Node":
        return apply("not", self)

    def equals(self, other: "Operand") -> "Node":
        return apply("eq", self, other, dtype=torch.bool)

    def to(self, dtype: torch.dtype) -> "Node":
        if dtype == self.dtype:
            return self
        if dtype == torch.bool:
            return ~self.equals(0)
        if self.dtype == torch.bool:
            return where(self, literal(1, dtype), 0)
        return apply("cast", self, dtype=dtype)

    __radd__, __rmul__ = __add__, __mul__


Operand = Node | float


def literal(value: float, dtype: torch.dtype) -> Node:
    kind = float if dtype.is_floating_point else bool if dtype == torch.bool else int
    return Node("literal", (), dtype, 1, kind(value))


def is_literal(x: Operand, value: float) -> bool:
    return (x.op == "literal" and x.detail == value) if isinstance(x, Node) else x == value


def load(port: str, dtype: torch.dtype, size: int = 1) -> Node:
    return Node("load", (), dtype, size, port)


def apply(op: str, *operands: Operand, dtype: torch.dtype | None = None) -> Node:
    """An elementwise operation. Plain numbers take the type of the last node among the operands."""
    common = [x.dtype for x in operands if isinstance(x, Node)][-1]
    args = tuple([x if isinstance(x, Node) else literal(x, common) for x in operands])
    return Node(op, args, dtype or common, max([x.size for x in args]))


def where(mask: Node, chosen: Operand, other: Operand) -> Node:
    return apply("where", mask, chosen, other)


def dense(matrix: Matrix, x: Node) -> Node:
    return Node("dense", (x,), x.dtype, matrix.rows, matrix)


def route(size: int, parts: Sequence[tuple[Node, Moves]]) -> Node:
    """Entries that no move reaches are 0."""
    args, moves = zip(*parts, strict=True)
    if len(args) == 1 and args[0].size == size and moves[0] == in_place(size):
        return parts[0][0]
    return Node("route", args, args[0].dtype, size, moves)


def in_place(size: int) -> Moves:
    return tuple([(k, k) for k in range(size)])


def spread(x: Node, size: int) -> Node:
    """A scalar as an array."""
    return x if x.size == size else route(size, [(x, tuple([(0, k) for k in range(size)]))])


def total(x: Node) -> Node:
    return route(1, [(x, tuple([(k, 0) for k in range(x.size)]))])


def ancestors(nodes: Iterable[Node]) -> list[Node]:
    """The nodes and all that they are computed from, in the order in which they were made."""
    found = set(nodes)
    pending = list(found)
    while pending:
        for x in pending.pop().args:
            if x not in found:
                found.add(x)
                pending.append(x)
    return sorted(found, key=lambda x: x.birth)


def substituted(nodes: Sequence[Node], replacements: dict[Node, Node]) -> list[Node]:
    new = dict(replacements)
    for x in ancestors(nodes):
        if x not in new:
            new[x] = Node(x.op, tuple([new[y] for y in x.args]), x.dtype, x.size, x.detail)
    return [new[x] for x in nodes]


def reads_weights(x: Node) -> bool:
    return x.op in ("shared", "lookup", "dense") and x.detail.buffer == WEIGHTS
