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
| `sincos`  | A scalar's sine and cosine. It has no derivative     |                    |
| `factor`  | The LU factors of a square matrix, and their pivots  | Its number of rows |
| `solve`   | From a matrix, its factors and b, x with A x = b     | A `System`         |
| `carry`   | In a loop: the argument, and then the last `next`    | A `LoopVariable`   |
| `slice`   | In a loop: this iteration's part of the argument     | The `Loop`         |
| `final`   | A carry's value when its loop has ended              |                    |
| `history` | Its values after all iterations, end to end          |                    |

A loop's body is whatever depends on its carries and slices. All else is computed once, before it.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from itertools import accumulate, count, pairwise
from operator import attrgetter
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

    def addresses(self) -> Iterator[list[Address]]:
        """Row by row."""
        for k in range(self.rows):
            first = self.start + k * self.row_stride
            yield [
                Address(self.buffer, first + j * self.column_stride) for j in range(self.columns)
            ]


class System(NamedTuple):
    factors: str
    """One of "lu" for a `factor`, "cholesky" for L with A = L Lᵀ, and "lower" for A itself."""
    transposed: bool = False


@dataclass(eq=False)
class Loop:
    count: int
    parent: "Loop | None"
    backwards: bool = False
    """Whether it takes its slices, and fills its histories, from the end."""

    @property
    def depth(self) -> int:
        return 1 + (self.parent.depth if self.parent else 0)


@dataclass(eq=False, repr=False)
class LoopVariable:
    loop: Loop
    next: "Node"
    """It is set once the body has been made."""
    bystanders: "tuple[Node, ...]" = ()
    """Those of `next`, as a `Seed` has them."""


LOOP_RESULTS = ("final", "history")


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


def summed(terms: Iterable[Node]) -> Node:
    return reduce(partial(apply, "sum"), terms)


def spread(x: Node, size: int) -> Node:
    """A scalar as an array."""
    return x if x.size == size else route(size, [(x, tuple([(0, k) for k in range(size)]))])


def total(x: Node) -> Node:
    return route(1, [(x, tuple([(k, 0) for k in range(x.size)]))])


def picked(x: Node, entries: Sequence[int]) -> Node:
    return route(len(entries), [(x, tuple(zip(entries, range(len(entries)), strict=True)))])


def joined(parts: Sequence[Node]) -> Node:
    """End to end."""
    starts = [0, *accumulate(x.size for x in parts)]
    moves = [tuple([(k, a + k) for k in range(b - a)]) for a, b in pairwise(starts)]
    return route(starts[-1], list(zip(parts, moves, strict=True)))


def zeros(like: Node) -> Node:
    return spread(literal(0, like.dtype), like.size)


def carry(loop: Loop, first: Node) -> Node:
    return Node("carry", (first,), first.dtype, first.size, LoopVariable(loop, first))


def sliced(loop: Loop, x: Node) -> Node:
    return Node("slice", (x,), x.dtype, x.size // loop.count, loop)


def result(op: str, carried: Node) -> Node:
    """One of the `LOOP_RESULTS`. Make it only after the carry's `next`."""
    count = 1 if op == "final" else carried.detail.loop.count
    return Node(op, (carried,), carried.dtype, count * carried.size)


def history(loop: Loop, x: Node) -> Node:
    """The values of any node in the loop."""
    kept = carry(loop, zeros(x))
    kept.detail.next = x
    return result("history", kept)


def loop_of(x: Node) -> Loop:
    """Of a carry, a slice or a loop's result."""
    detail = x.args[0].detail if x.op in LOOP_RESULTS else x.detail
    return detail if isinstance(detail, Loop) else detail.loop


def ancestors(nodes: Iterable[Node], bystanders: bool = False) -> list[Node]:
    """The nodes and all that they are computed from, in the order in which they were made.

    For a node inside a loop, that leaves out earlier iterations.
    """
    found = set(nodes)
    # Known from the start, since the order in which the nodes are met differs between processes.
    pending, ended = list(found), {loop_of(x) for x in found if x.op in LOOP_RESULTS}
    while pending:
        node = pending.pop()
        sources = node.args
        if node.op in LOOP_RESULTS:
            ended.add(loop_of(node))
        elif node.op == "carry" and node.detail.loop in ended:
            sources += node.detail.next, *(node.detail.bystanders if bystanders else ())
        for x in sources:
            if x not in found:
                found.add(x)
                pending.append(x)
    return sorted(found, key=attrgetter("birth"))


def scopes(nodes: Iterable[Node]) -> dict[Node, Loop]:
    """The innermost loop around each of these `ancestors` that is in one."""
    found: dict[Node, Loop] = {}
    for x in nodes:
        if x.op in ("carry", "slice"):
            found[x] = loop_of(x)
        elif x.op in LOOP_RESULTS:
            if parent := loop_of(x).parent:
                found[x] = parent
        elif found:
            for y in x.args:
                if (loop := found.get(y)) and (
                    (own := found.setdefault(x, loop)) is not loop and own.depth < loop.depth
                ):
                    found[x] = loop
    return found


def rebuilt(
    nodes: Iterable[Node],
    new: dict[Node, Node],
    make: Callable[..., Node] = Node,
    loops: dict[Loop, Loop] | None = None,
) -> dict[Node, Node]:
    """`new`, with a copy of each further node. If `loops` says what some loops have become, those
    inside them are copied too. `make` takes the fields of a `Node`."""
    carries = []

    def copied(loop: Loop) -> Loop:
        if loops and loop not in loops and loop.parent:
            loops[loop] = replace(loop, parent=copied(loop.parent))
        return loops.get(loop, loop) if loops else loop

    for x in nodes:
        if x in new:
            continue
        args = tuple([new.get(y, y) for y in x.args])
        if x.op == "carry":
            new[x] = carry(copied(loop_of(x)), *args)
            carries.append(x)
        else:
            detail = copied(x.detail) if x.op == "slice" else x.detail
            new[x] = make(x.op, args, x.dtype, x.size, detail)
    for x in carries:
        new[x].detail.next = new.get(x.detail.next, x.detail.next)
        new[x].detail.bystanders = tuple([new.get(y, y) for y in x.detail.bystanders])
    return new


def substituted(nodes: Sequence[Node], replacements: dict[Node, Node]) -> list[Node]:
    new = rebuilt(ancestors(nodes), dict(replacements)) if replacements else {}
    return [new.get(x, x) for x in nodes]


def reads_weights(x: Node) -> bool:
    return x.op in ("shared", "lookup", "dense") and x.detail.buffer == WEIGHTS
