"""A graph's adjoint and its second-order tangent, as more nodes."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cache, reduce
from itertools import product
from typing import NamedTuple

import torch

from .graph import (
    DIRECTION,
    LOOP_RESULTS,
    Loop,
    Moves,
    Node,
    ancestors,
    apply,
    carry,
    dense,
    history,
    is_literal,
    literal,
    loop_of,
    picked,
    reads_weights,
    rebuilt,
    result,
    route,
    scopes,
    sliced,
    spread,
    summed,
    total,
    where,
    zeros,
)
from .operations import OPERATIONS


class Cotangent(NamedTuple):
    """Autograd skips what no cotangent reaches, where multiplying by 0 could give NaN. That can
    differ from step to step, so it is decided when the kernel runs."""

    value: Node
    conditions: frozenset[Node] = frozenset()
    """The value counts only if one of these masks is true, or if there is none. One that does
    not count starts as 0."""

    @property
    def present(self) -> Node:
        masks = sorted(self.conditions, key=lambda x: x.birth)
        return reduce(Node.__or__, masks) if masks else literal(True, torch.bool)

    @property
    def or_zero(self) -> Node:
        return apply("counted", self.present, self.value) if self.conditions else self.value


class Seed(NamedTuple):
    node: Node
    cotangent: Cotangent
    bystanders: Collection[Node] = ()
    """Entries of the tensors that lead to the node. Autograd gives the unused ones a cotangent of
    0 and goes on from them, which an infinite slope turns into NaN."""


def adjoint(
    seeds: Sequence[Seed], sources: Iterable[Node], weights: bool = False
) -> dict[Node, Cotangent]:
    """The cotangent of each node that depends on the sources, or on the weights if asked."""
    nodes = ancestors([x for seed in seeds for x in (seed.node, *seed.bystanders)], bystanders=True)
    inside, sweep = scopes(nodes), _Sweep(seeds, moved_by(sources, nodes, weights))
    return sweep.back([x for x in nodes if x not in inside])


def moved_by(sources: Iterable[Node], nodes: Sequence[Node], weights: bool = False) -> set[Node]:
    """The sources, and those of some `ancestors` that may have a derivative in them."""
    moving = set(sources)
    for node in nodes:
        own = node.op == "carry" or (weights and reads_weights(node))
        if _passes(node) and (own or not moving.isdisjoint(node.args)):
            moving.add(node)
    return moving


class _Sweep:
    """The backward pass over the nodes outside all loops, or over one iteration of a loop."""

    def __init__(self, seeds: Sequence[Seed], moving: set[Node]) -> None:
        self.moving = moving
        self.idle: dict[Node, list[Cotangent]] = defaultdict(list)
        self.terms: dict[Node, list[tuple[Cotangent, Moves | None]]] = defaultdict(list)
        for node, cotangent, bystanders in seeds:
            self.terms[node].append((cotangent, None))
            for x in bystanders:
                self.idle[x].append(cotangent)

    def back(self, nodes: Sequence[Node]) -> dict[Node, Cotangent]:
        found, results = {}, defaultdict[Loop, list[Node]](list)
        for node in nodes:
            if node.op in LOOP_RESULTS:
                results[loop_of(node)].append(node)
        for node in reversed(nodes):
            if node.op in LOOP_RESULTS:
                # All that reads a loop's results was made after the last of them.
                if ends := {x: g for x in results.pop(loop_of(node), ()) if (g := self.take(x))}:
                    self._through(loop_of(node), ends)
            elif cotangent := self.take(node):
                value, conditions = found[node] = cotangent
                for k, x in enumerate(node.args):
                    if x in self.moving and (term := _pulled(node, k, value)):
                        self.terms[x].append((Cotangent(term[0], conditions), term[1]))
        return found

    def take(self, node: Node) -> Cotangent | None:
        terms, idle = self.terms.pop(node, None), self.idle.pop(node, None)
        if node not in self.moving:
            return None
        if terms:
            return _added(node.size, terms)
        return Cotangent(zeros(node), _either(idle)) if idle else None

    def _through(self, loop: Loop, ends: dict[Node, Cotangent]) -> None:
        """A loop the other way, which computes each iteration again from its kept carries."""
        nodes, back = ancestors(ends, bystanders=True), Loop(loop.count, loop.parent, True)
        inside = scopes(nodes)
        body = [x for x in nodes if _within(inside.get(x), loop)]
        carries = [x for x in body if x.op == "carry" and inside[x] is loop]
        slices = [x for x in body if x.op == "slice" and inside[x] is loop]
        entries = {x: sliced(back, history(loop, x)) for x in carries}
        entries |= {x: sliced(back, x.args[0]) for x in slices}
        new = rebuilt(body, dict(entries), loops={loop: back})
        self.moving.update([new[x] for x in body if x in self.moving])

        given, flows, seeds = {(x.op, x.args[0]): g for x, g in ends.items()}, {}, []
        for x in filter(_passes, carries):
            last = given.get(("final", x)) or _absent(x)
            flows[x] = carry(back, last.or_zero), carry(back, last.present)
            arriving = [Cotangent(flows[x][0], frozenset(flows[x][1:]))]
            if each := given.get(("history", x)):
                arriving.append(each._replace(value=sliced(back, each.value)))
            following, *others = (new.get(y, y) for y in (x.detail.next, *x.detail.bystanders))
            seeds += [Seed(following, g, others) for g in arriving]
        inner = _Sweep(seeds, self.moving)
        inner.back([new[x] for x in body if inside[x] is loop and x not in entries])

        @cache
        def ever(conditions: frozenset[Node]) -> frozenset[Node]:
            seen = carry(back, literal(False, torch.bool))
            seen.detail.next = seen | Cotangent(seen, conditions).present
            return frozenset([result("final", seen)])

        for x, (value, present) in flows.items():
            g = inner.take(new[x]) or _absent(x)
            value.detail.next, present.detail.next = g.or_zero, g.present
            g = Cotangent(result("final", value), frozenset([result("final", present)]))
            self.terms[x.args[0]].append((g, None))
        for x in slices:
            if part := inner.take(new[x]):
                g = Cotangent(history(back, part.or_zero), ever(part.conditions))
                self.terms[x.args[0]].append((g, None))
        # What is left has reached nodes outside the loop, and is summed over the iterations.
        for x in list(inner.terms):
            if part := inner.take(x):
                kept = carry(back, zeros(x))
                kept.detail.next = summed([kept, part.or_zero])
                g = Cotangent(result("final", kept), ever(part.conditions))
                self.terms[x].append((g, None))
        for x, idle in inner.idle.items():
            self.idle[x].append(Cotangent(x, ever(_either(idle))))


def _within(scope: Loop | None, loop: Loop) -> bool:
    return scope is not None and (scope is loop or _within(scope.parent, loop))


def _absent(like: Node) -> Cotangent:
    return Cotangent(zeros(like), frozenset([literal(False, torch.bool)]))


def _passes(node: Node) -> bool:
    return node.dtype.is_floating_point and node.op not in ("detach", "factor")


def _solved(node: Node, b: Node, transposed: bool = False) -> Node:
    """By the same factors."""
    system = node.detail._replace(transposed=node.detail.transposed != transposed)
    return Node("solve", (*node.args[:2], b), node.dtype, node.size, system)


def _crossing(node: Node) -> tuple[list[int], list[int]]:
    """For each entry of a `solve`'s matrix, its equation and the unknown that it multiplies."""
    rows, columns = map(list, zip(*product(range(node.size), repeat=2), strict=True))
    return (columns, rows) if node.detail.transposed else (rows, columns)


def _system_times(node: Node, matrix: Node, x: Node) -> Node:
    equations, unknowns = _crossing(node)
    return route(node.size, [(matrix * picked(x, unknowns), tuple(enumerate(equations)))])


def _pulled(node: Node, k: int, g: Node) -> tuple[Node, Moves | None] | None:
    """What an argument receives, and where its entries go if they move."""
    if node.op == "route":
        return g, tuple([(target, source) for source, target in node.detail[k]])
    if node.op == "dense":
        return dense(node.detail.transposed(), g), None
    if node.op == "solve":
        pulled, (equations, unknowns) = _solved(node, g, True), _crossing(node)
        return pulled if k else -(picked(pulled, equations) * picked(node, unknowns)), None
    if (term := _by_rule(node, k, g)) is None:
        return None
    term = spread(term, node.size)
    return term if node.args[k].size == node.size else total(term), None


def _by_rule(node: Node, k: int, g: Node) -> Node | None:
    rules = OPERATIONS[node.op].rules
    rule = rules[k] if k < len(rules) else None
    return rule(g, node, *node.args) if rule else None


def _either(cotangents: Sequence[Cotangent]) -> frozenset[Node]:
    sets = [x.conditions for x in cotangents]
    return frozenset().union(*sets) if all(sets) else frozenset()


def _added(size: int, terms: Sequence[tuple[Cotangent, Moves | None]]) -> Cotangent:
    conditions = _either([x for x, _ in terms])
    values = [(x.value if x.conditions == conditions else x.or_zero, moves) for x, moves in terms]
    parts = [x for x, moves in values if moves is None]
    if moved := [(x, moves) for x, moves in values if moves is not None]:
        parts.append(route(size, moved))
    return Cotangent(summed(parts), conditions)


class Jets:
    """First and second derivatives along a curve, on which the weights move in a straight line.

    None stands for a derivative that is known to be zero.
    """

    def __init__(self, given: dict[Node, tuple[Node, Node]], outputs: Iterable[Node]) -> None:
        self.first: dict[Node, Node | None] = {x: jet[0] for x, jet in given.items()}
        self.second: dict[Node, Node | None] = {x: jet[1] for x, jet in given.items()}
        carries = []
        for node in ancestors(outputs):
            if node.op == "carry" and _passes(node):
                carries.append(node)
                for order in self.first, self.second:
                    order[node] = rate = carry(loop_of(node), order[node.args[0]] or zeros(node))
                    rate.detail.next = zeros(node)
            elif node not in given:
                moves = self._tangent(node) is not None
                self.second[node] = self._bend(node) if moves else None
        for node, order in product(carries, (self.first, self.second)):
            if (own := order[node]) and (following := order[node.detail.next]):
                own.detail.next = following

    def _tangent(self, node: Node) -> Node | None:
        if node not in self.first:
            self.first[node] = None
            if _passes(node):
                terms = self._pushed(node, self._tangent)
                if reads_weights(node):
                    terms.append(_along_direction(node, *node.args))
                self.first[node] = _sum(terms, node.size)
        return self.first[node]

    def _bend(self, node: Node) -> Node | None:
        terms = self._pushed(node, self.second.__getitem__)
        if node.op == "dense":
            if reads_weights(node) and (rate := self.first[node.args[0]]):
                terms.append(2 * _along_direction(node, rate))
        elif node.op == "solve":
            if (change := self.first[node.args[0]]) and (rate := self.first[node]):
                # One solve serves both terms.
                (linear,) = filter(None, terms or [_solved(node, zeros(node))])
                terms = [_solved(node, linear.args[2] - 2 * _system_times(node, change, rate))]
        elif node.op in OPERATIONS and node.op != "cast":
            # How each partial derivative changes, while the tangent that it multiplies is held.
            for k, x in enumerate(node.args):
                if (rate := self.first[x]) and (term := _by_rule(node, k, apply("detach", rate))):
                    terms.append(_unless_still(node, rate, self._tangent(term)))
        return _sum(terms, node.size)

    def _pushed(self, node: Node, derivative: Callable[[Node], Node | None]) -> list[Node | None]:
        """The part of the node's derivative that is linear in its arguments' derivatives."""
        rates = [(k, rate) for k, x in enumerate(node.args) if (rate := derivative(x))]
        if not rates:
            return []
        if node.op == "route":
            return [route(node.size, [(rate, node.detail[k]) for k, rate in rates])]
        if node.op == "dense":
            return [dense(node.detail, rates[0][1])]
        if node.op == "solve":
            sides = [x if k else -_system_times(node, x, node) for k, x in rates]
            return [_solved(node, summed(sides))]
        if node.op == "slice" or node.op in LOOP_RESULTS:
            return [Node(node.op, (rates[0][1],), node.dtype, node.size, node.detail)]
        if node.op == "cast":
            return [rates[0][1].to(node.dtype)]
        return [_unless_still(node, rate, _by_rule(node, k, rate)) for k, rate in rates]


def _along_direction(node: Node, *args: Node) -> Node:
    return Node(node.op, args, node.dtype, node.size, node.detail._replace(buffer=DIRECTION))


def _unless_still(node: Node, rate: Node, term: Node | None) -> Node | None:
    return where(rate.equals(0), 0, term) if term and OPERATIONS[node.op].steep else term


def _sum(terms: Iterable[Node | None], size: int) -> Node | None:
    present = [x for x in terms if x and not is_literal(x, 0)]
    return spread(summed(present), size) if present else None
