"""A faster form of a graph, for rows whose numbers are all finite.

A robot's tables are mostly 0 and 1, and its arrays are short. So each entry becomes a node of its
own, and products with 0 and 1 are left out. But 0 times NaN is NaN, so this form also tests what it
has dropped, and a tile that fails the test runs the graph as it was.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import reduce
from typing import Any

import torch

from .graph import (
    Address,
    Loop,
    Node,
    ancestors,
    carry,
    history,
    joined,
    literal,
    loop_of,
    picked,
    result,
    scopes,
)
from .operations import OPERATIONS

# Outside loops, an array of this size stays whole if a routine made it, as in a critic's layers.
SMALLEST_WHOLE = 32
# A matrix with more entries than this, besides 0 and 1, stays a call.
MOST_SPELLED_OUT = 128
# The derivative of a larger linear system's solution, an outer product, stays an array.
LARGEST_SPELLED_SYSTEM = 16
# The arguments whose infinity or NaN always reaches the result.
POLYNOMIAL = {"add": 2, "sub": 2, "mul": 2, "neg": 1, "fma": 3, "fnma": 3}
CONTAGIOUS = POLYNOMIAL | {"div": 1, "sqrt": 1}


def scalarized(
    stores: Mapping[str, Node], known: Mapping[Address, float], exact: bool
) -> tuple[dict[str, Node], Node | None]:
    """The stores, and a mask of the rows for which they do not hold, if there can be any.

    `known` has the entries of shared buffers that are 0, 1 or -1. Unless the test is `exact`, a
    dropped sum or product that nothing else needs is not computed, and only its terms are tested.
    """
    nodes = ancestors(stores.values())
    expansion = _Expansion(nodes, known)
    found = {port: expansion.whole(x) for port, x in stores.items()}
    needed, doubted = set(ancestors(found.values())), dict[Node, None]()
    pending, seen = list(expansion.algebra.assumed), set()
    while pending:
        if (x := pending.pop()) not in seen:
            seen.add(x)
            if x.op == "neg" or (not exact and x.op in POLYNOMIAL and x not in needed):
                pending += x.args
            elif x.dtype.is_floating_point and not (x.op == "literal" and math.isfinite(x.detail)):
                doubted[x] = None
    return found, _doubt(found.values(), doubted)


class _Algebra:
    """Makes each scalar once, and simplifies it as if every number were finite."""

    def __init__(self) -> None:
        self.made: dict[Any, Node] = {}
        self.assumed: dict[Node, None] = {}
        """What must be finite for that to be right."""

    def number(self, value: float, dtype: torch.dtype) -> Node:
        x = literal(value, dtype)
        return self.made.setdefault((repr(x.detail), dtype), x)

    def node(self, op: str, args: tuple[Node, ...], dtype: torch.dtype, detail: Any = None) -> Node:
        key = op, args, dtype, detail
        if (found := self.made.get(key)) is None:
            found = self.made[key] = Node(op, args, dtype, 1, detail)
        return found

    def apply(self, op: str, args: tuple[Node, ...], dtype: torch.dtype) -> Node:
        if op in ("add", "sub"):
            return self.add(args[0], args[1] if op == "add" else self.neg(args[1]))
        if op == "sum":
            return self.sum(*args)
        if op == "mul":
            return self.mul(*args)
        if op == "neg":
            return self.neg(*args)
        if op in ("detach", "copy", "stepwise"):
            return args[0]
        if op == "displacement":
            return self.number(0, dtype)
        if op == "counted":
            self.assumed[args[1]] = None
            return args[1]
        if op == "where" and (args[0].op == "literal" or args[1] is args[2]):
            return args[1] if args[0].detail else args[2]
        if op in ("and", "or") and (fixed := [x for x in args if x.op == "literal"]):
            return fixed[0] if fixed[0].detail == (op == "or") else args[args[0] is fixed[0]]
        if op in ("sin", "cos"):
            both = self.made.setdefault(args, Node("sincos", args, dtype, 2))
            return self.node("route", (both,), dtype, (((int(op == "cos"), 0),),))
        found = self.node(op, args, dtype)
        if op == "div" and args[0].op == "literal" and not args[0].detail:
            self.assumed[found] = None
            return args[0]
        if op == "atan2" and args[0].op == "literal" and not args[0].detail:
            # The sign of a 0 has been lost, and would decide between pi and -pi.
            self.assumed[self.node("sqrt", args[1:], dtype)] = None
        return found

    def neg(self, x: Node) -> Node:
        if x.op == "literal":
            return self.number(-x.detail or 0, x.dtype)
        return x.args[0] if x.op == "neg" else self.node("neg", (x,), x.dtype)

    def add(self, a: Node, b: Node) -> Node:
        if a.op == "literal" and not a.detail:
            return b
        if b.op == "literal" and not b.detail:
            return a
        if a.op == "neg":
            if b.op == "neg":
                return self.neg(self.add(a.args[0], b.args[0]))
            a, b = b, a
        if b.op == "neg":
            return self.node("sub", (a, b.args[0]), a.dtype)
        return self.node("add", (a, b) if a.birth < b.birth else (b, a), a.dtype)

    def sum(self, a: Node, b: Node) -> Node:
        """An addition that may share its rounding with a product."""
        for rest, term in (a, b), (b, a):
            product = term.args[0] if term.op == "neg" else term
            if product.op == "mul" and rest.op != "literal" and a.dtype.is_floating_point:
                if rest.op == "neg":
                    return self.neg(self.sum(rest.args[0], self.neg(term)))
                return self.node(
                    "fma" if product is term else "fnma", (*product.args, rest), a.dtype
                )
        return self.add(a, b)

    def mul(self, a: Node, b: Node) -> Node:
        for x, y in (a, b), (b, a):
            if x.op == "literal" and x.detail in (0, 1, -1):
                if not x.detail:
                    self.assumed[y] = None
                return x if not x.detail else y if x.detail == 1 else self.neg(y)
        for x, y in (a, b), (b, a):
            if x.op == "neg":
                return self.neg(self.mul(x.args[0], y))
        return self.node("mul", (a, b) if a.birth < b.birth else (b, a), a.dtype)


class _Expansion:
    def __init__(self, nodes: Sequence[Node], known: Mapping[Address, float]) -> None:
        self.known, self.algebra, self.inside = known, _Algebra(), scopes(nodes)
        self.scalars: dict[Node, list[Node]] = {}
        self.arrays: dict[Node, Node] = {}
        self.solid: set[Node] = set()
        """The arrays that routines made, and the large ones that follow from those."""
        for x in nodes:
            self._expand(x)
        for x in nodes:
            if x.op == "carry":
                for y, following in zip(self.scalars[x], self.entries(x.detail.next), strict=True):
                    y.detail.next = following

    def entries(self, x: Node) -> list[Node]:
        if x not in self.scalars:
            self.scalars[x] = [picked(self.arrays[x], [k]) for k in range(x.size)]
        return self.scalars[x]

    def whole(self, x: Node) -> Node:
        if x not in self.arrays:
            self.arrays[x] = joined(self.entries(x))
        return self.arrays[x]

    def _expand(self, x: Node) -> None:
        if x.op == "history":
            self.arrays[x] = history(loop_of(x), self.whole(x.args[0].detail.next))
        elif x.op == "solve":
            args = tuple(map(self.whole, x.args[1:]))
            self.arrays[x] = self._once(x, (args[0], *args))
            if x.size > LARGEST_SPELLED_SYSTEM:
                self.solid.add(x)
        elif self._stays_whole(x):
            self.arrays[x] = self._once(x, tuple(map(self.whole, x.args)))
            if x.op not in ("load", "slice") and (x.op == "dense" or x.size >= SMALLEST_WHOLE):
                self.solid.add(x)
        else:
            self.scalars[x] = self._spelled_out(x)

    def _once(self, x: Node, args: tuple[Node, ...]) -> Node:
        key = x.op, args, x.dtype, x.size, x.detail
        return self.algebra.made.setdefault(key, Node(*key))

    def _stays_whole(self, x: Node) -> bool:
        if x.op == "dense":
            places = (place for row in x.detail.addresses() for place in row)
            others = (place for place in places if place not in self.known)
            return any(k >= MOST_SPELLED_OUT for k, _ in enumerate(others))
        if x.op == "route" and x not in self.inside:
            return sum(map(len, x.detail)) >= SMALLEST_WHOLE and self.solid.issuperset(x.args)
        if x.op in OPERATIONS and x not in self.inside:
            return x.size >= SMALLEST_WHOLE and not self.solid.isdisjoint(x.args)
        return x.op in ("load", "factor", "slice")

    def _spelled_out(self, x: Node) -> list[Node]:
        algebra, dtype = self.algebra, x.dtype
        if x.op == "literal":
            return [algebra.number(x.detail, dtype)]
        if x.op == "shared":
            buffer, start = x.detail
            return [self._shared(Address(buffer, start + k), dtype) for k in range(x.size)]
        args = list(map(self.entries, x.args))
        if x.op == "carry":
            return [carry(loop_of(x), y) for y in args[0]]
        if x.op == "final":
            pairs = zip(args[0], self.entries(x.args[0].detail.next), strict=True)
            return [y.args[0] if y is following else result("final", y) for y, following in pairs]
        if x.op == "lookup":
            return [algebra.node(x.op, (y,), dtype, x.detail) for y in args[0]]
        if x.op == "dense":
            rows = [[self._shared(place, dtype) for place in row] for row in x.detail.addresses()]
            return [reduce(algebra.sum, map(algebra.mul, row, args[0])) for row in rows]
        if x.op == "route":
            found: list[Any] = [None] * x.size
            for entries, moves in zip(args, x.detail, strict=True):
                for source, target in moves:
                    y = found[target]
                    found[target] = algebra.sum(y, entries[source]) if y else entries[source]
            zero = algebra.number(0, dtype)
            return [y or zero for y in found]
        columns = [y * (x.size // len(y)) for y in args]
        return [algebra.apply(x.op, row, dtype) for row in zip(*columns, strict=True)]

    def _shared(self, place: Address, dtype: torch.dtype) -> Node:
        if place in self.known:
            return self.algebra.number(self.known[place], dtype)
        return self.algebra.node("shared", (), dtype, place)


def _doubt(stores: Iterable[Node], doubted: Collection[Node]) -> Node | None:
    """Whether any of the doubted nodes is not finite, from the sum of a few that they infect."""
    nodes = _all_of([*stores, *doubted])
    inside, watched = scopes(nodes), defaultdict[Loop | None, dict[Node, None]](dict)
    # What is stored or carried on stays finite until a row is lost, so it gives no false alarm.
    ends = [y for x in stores for y in (x.args if x.op == "route" else [x]) if y.size == 1]
    witness = {x: x for x in ends}
    for x in nodes:
        if x.op == "final":
            following = x.args[0].detail.next
            sums = following.op in POLYNOMIAL and x.args[0] in following.args
            witness[following] = x if sums else following
    for x in reversed(nodes):
        if x in doubted:
            y = witness.setdefault(x, x)
            watched[inside.get(y)][y] = None
        if x in witness:
            for y in x.args[: CONTAGIOUS.get(x.op, 0)]:
                witness.setdefault(y, witness[x])
    while loops := [loop for loop in watched if loop]:
        loop = max(loops, key=lambda x: x.depth)
        summed = carry(loop, literal(0, torch.float32))
        summed.detail.next = summed + _sum(watched.pop(loop))
        watched[loop.parent][result("final", summed)] = None
    return ~_sum(watched[None]).equals(0) if watched else None


def _all_of(nodes: list[Node]) -> list[Node]:
    """`ancestors`, with all iterations of any loop that they are in."""
    found = ancestors(nodes)
    ends = {loop_of(x): x for x in found if x.op == "carry"}
    return ancestors([*nodes, *(result("final", x) for x in ends.values())])


def _sum(nodes: Iterable[Node]) -> Node:
    """0 if they are all finite, and else NaN."""
    groups = defaultdict[torch.dtype, list[Node]](list)
    for x in sorted(nodes, key=lambda x: x.birth):
        groups[x.dtype].append(x)
    totals = [reduce(Node.__add__, group) for group in groups.values()]
    return reduce(Node.__add__, [(x - x).to(torch.float32) for x in totals])
