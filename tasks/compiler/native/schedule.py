"""Put a graph's nodes in the order in which they run, and give them their memory."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from .graph import LOOP_RESULTS, Loop, Node, ancestors, apply, loop_of, rebuilt, scopes
from .operations import OPERATIONS


@dataclass
class Pass:
    """Elementwise nodes of one size, which share a pass over their entries."""

    size: int
    nodes: dict[Node, None] = field(default_factory=dict)


class Write(NamedTuple):
    """Set a carry, or this iteration's part of a history."""

    target: Node
    source: Node


class Edge(NamedTuple):
    loop: Loop
    opens: bool


Item = Node | Pass | Write | Edge


def distinct(roots: Sequence[Node]) -> list[Node]:
    """The same values, from a graph with one node for each."""
    seen: dict[object, Node] = {}

    def make(op: str, args: tuple[Node, ...], dtype: torch.dtype, size: int, detail: Any) -> Node:
        if op == "detach" or (op == "where" and args[1] is args[2] and args[1].size == size):
            return args[-1]
        # Only derivatives read the matrix itself.
        args = (args[1], *args[1:]) if op == "solve" else args
        # 0.0 and -0.0 are equal, and NaN is not equal to itself.
        label = repr(detail) if op == "literal" else detail
        key = op, frozenset(args) if op in ("add", "sum", "mul") else args, dtype, size, label
        return seen.get(key) or seen.setdefault(key, Node(op, args, dtype, size, detail))

    new = rebuilt(ancestors(roots), {}, make)
    return [new[x] for x in roots]


def scheduled(nodes: Sequence[Node], skipped: Collection[Node]) -> list[Item]:
    """Of some `ancestors`. A carry stands before its loop, where it takes its first value."""
    inside, placed, items = scopes(nodes), set(skipped), list[Item]()
    results = defaultdict[Loop, list[Node]](list)
    readers, sums = defaultdict[Node, list[Node]](list), dict[Node, Node]()
    for x in nodes:
        if x.op in LOOP_RESULTS:
            results[loop_of(x)].append(x)
        elif inside:
            for y in (x.detail.next, *x.args) if x.op == "carry" else x.args:
                readers[y].append(x)

    def place(nodes: Iterable[Node], scope: Loop | None) -> None:
        for x in _closely([x for x in nodes if inside.get(x) is scope and x not in placed]):
            if x in placed:
                continue
            if x.op not in LOOP_RESULTS:
                placed.add(x)
                items.extend([x, Write(sums[x], x)] if x in sums else [x])
                continue
            loop = loop_of(x)
            needed, stacks = ancestors(results[loop]), [y for y in results[loop] if y.op != "final"]
            carries = [y for y in needed if y.op == "carry" and loop_of(y) is loop]
            placed.update([*results[loop], *carries])
            # A history takes its values straight from the body, and needs no carry of its own.
            ended = {y.args[0] for y in results[loop] if y.op == "final"}
            carries = [y for y in carries if readers[y] or y in ended]
            place(needed, scope)
            items.extend([*carries, *stacks, Edge(loop, True)])
            # A sum that nothing else reads is updated at once, which saves a copy.
            for y in carries:
                z = y.detail.next
                if readers[y] == [z] and z.op in OPERATIONS and inside[z] is loop:
                    sums[z] = y
            place(needed, loop)
            items.extend(Write(y, y.args[0].detail.next) for y in stacks)
            # All carries change at once, so one that takes another's value needs a copy.
            nexts = {y: y.detail.next for y in carries if sums.get(y.detail.next) is not y}
            copies = {
                y: apply("copy", z) for y, z in nexts.items() if z.op == "carry" and z is not y
            }
            items.extend(copies.values())
            items.extend(Write(y, z) for y, z in (nexts | copies).items() if z is not y)
            items.extend([Edge(loop, False), *(y for y in results[loop] if y.op == "final")])

    place(nodes, None)
    return _fused(items)


def _closely(nodes: list[Node]) -> list[Node]:
    """In an order that keeps few scalars waiting, since a processor has few registers.

    A node waits until it is needed, unless it is the last to read an argument, and so frees it.
    """
    if sum(x.size > 1 for x in nodes) * 4 > len(nodes):
        return nodes
    users: dict[Node, list[Node]] = {x: [] for x in nodes}
    args = {x: [y for y in dict.fromkeys(x.args) if y in users] for x in nodes}
    for x in nodes:
        for y in args[x]:
            users[y].append(x)
    unread, missing = ({x: len(of[x]) for x in nodes} for of in (users, args))
    order: dict[Node, None] = {}
    pending = [x for x in reversed(nodes) if not users[x]]
    while pending:
        if (x := pending[-1]) in order:
            pending.pop()
        elif missing[x]:
            pending += [y for y in reversed(args[x]) if y not in order]
        else:
            order[pending.pop()] = None
            for y in users[x]:
                missing[y] -= 1
            for y in args[x]:
                unread[y] -= 1
            near = [z for y in args[x] if unread[y] == 1 for z in users[y]] + users[x]
            pending += [
                z
                for z in near
                if not missing[z]
                and z not in order
                and (not users[z] or any(unread[y] == 1 for y in args[z]))
            ]
    return list(order)


def _fused(items: Iterable[Item]) -> list[Item]:
    found: list[Item] = []
    last = Pass(0)
    for x in items:
        size = x.size if isinstance(x, Node) and x.size > 1 and x.op in OPERATIONS else 0
        if isinstance(x, Node) and not size:
            ends = bool(last.nodes) and any(y in last.nodes for y in x.args)
        else:
            ends = size != last.size
        if ends:
            found += [last] if last.nodes else []
            last = Pass(size)
        if isinstance(x, Node) and size:
            last.nodes[x] = None
        else:
            found.append(x)
    return [*found, last] if last.nodes else found


def made_by(item: Item) -> list[Node]:
    return list(item.nodes) if isinstance(item, Pass) else [item] if isinstance(item, Node) else []


def read_by(item: Item) -> Sequence[Node]:
    if isinstance(item, Node):
        return () if item.op == "history" else item.args
    if isinstance(item, Pass):
        return [y for x in item.nodes for y in x.args]
    return item if isinstance(item, Write) else ()


def allocated(
    items: Sequence[Item], parts: Sequence[int], outputs: Iterable[Node]
) -> tuple[dict[Node, int], int]:
    """Where each array lies, and each scalar that outlives its part; and the bytes that one lane
    needs. Memory is used again, so that a step stays in the cache."""
    closes = {x.loop: k for k, x in enumerate(items) if isinstance(x, Edge)}
    born, last, around = dict[Node, int](), dict[Node, int](), list[tuple[int, int]]()
    for k, item in enumerate(items):
        if isinstance(item, Edge):
            around = [*around, (k, closes[item.loop])] if item.opens else around[:-1]
        for x in made_by(item):
            born[x] = k
        for x in read_by(item):
            if x in born:
                # A loop reads what was made before it until its last iteration.
                last[x] = next((end for start, end in around if start > born[x]), k)
    last |= dict.fromkeys(outputs, len(items))

    offsets, workspace = dict[Node, int](), 0
    free, ending = defaultdict[object, list[int]](list), defaultdict[int, list[Node]](list)
    for k, item in enumerate(items):
        for x in made_by(item):
            end = last.get(x, k)
            # Only a pass can do without memory for an array that nothing else reads.
            if (end > k or x is item) if x.size > 1 else parts[end] != parts[k]:
                # A place keeps its type, or on a GPU one thread's entries would cover another's.
                if spare := free[x.dtype, x.size]:
                    offsets[x] = spare.pop()
                else:
                    offsets[x], workspace = workspace, workspace + _bytes(x)
                ending[end].append(x)
        for x in ending.pop(k, ()):
            free[x.dtype, x.size].append(offsets[x])
    return offsets, workspace


def _bytes(x: Node) -> int:
    """A mask is as wide as the main float."""
    return x.size * (8 if x.dtype == torch.bool else x.dtype.itemsize)
