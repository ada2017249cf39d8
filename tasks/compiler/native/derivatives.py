"""A graph's adjoint and its second-order tangent, as more nodes."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import reduce
from typing import NamedTuple

import torch

from .graph import (
    DIRECTION,
    Moves,
    Node,
    ancestors,
    apply,
    dense,
    is_literal,
    literal,
    reads_weights,
    route,
    spread,
    total,
    where,
)
from .operations import OPERATIONS


class Cotangent(NamedTuple):
    """Autograd skips what no cotangent reaches, where multiplying by 0 could give NaN. That can
    differ from step to step, so it is decided when the kernel runs."""

    value: Node
    conditions: frozenset[Node] = frozenset()
    """The value counts only if one of these masks is true, or if there is none."""

    @property
    def present(self) -> Node:
        masks = sorted(self.conditions, key=lambda x: x.birth)
        return reduce(Node.__or__, masks) if masks else literal(True, torch.bool)

    @property
    def or_zero(self) -> Node:
        return where(self.present, self.value, 0) if self.conditions else self.value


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
    idle: dict[Node, list[Cotangent]] = defaultdict(list)
    terms: dict[Node, list[tuple[Cotangent, Moves | None]]] = defaultdict(list)
    for node, cotangent, bystanders in seeds:
        terms[node].append((cotangent, None))
        for x in bystanders:
            idle[x].append(cotangent)
    nodes, moving = ancestors([*terms, *idle]), set(sources)
    for node in nodes:
        if _passes(node) and (
            not moving.isdisjoint(node.args) or (weights and reads_weights(node))
        ):
            moving.add(node)

    found = {}
    for node in reversed(nodes):
        if node not in moving or not (node in terms or node in idle):
            continue
        if node in terms:
            g, conditions = found[node] = _added(node.size, terms.pop(node))
        else:
            zero = spread(literal(0, node.dtype), node.size)
            g, conditions = found[node] = Cotangent(zero, _either(idle[node]))
        for k, x in enumerate(node.args):
            if x in moving and (term := _pulled(node, k, g)):
                terms[x].append((Cotangent(term[0], conditions), term[1]))
    return found


def _passes(node: Node) -> bool:
    return node.dtype.is_floating_point and node.op != "detach"


def _pulled(node: Node, k: int, g: Node) -> tuple[Node, Moves | None] | None:
    """What an argument receives, and where its entries go if they move."""
    if node.op == "route":
        return g, tuple([(target, source) for source, target in node.detail[k]])
    if node.op == "dense":
        return dense(node.detail.transposed(), g), None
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
    return Cotangent(reduce(Node.__add__, parts), conditions)


class Jets:
    """First and second derivatives along a curve, on which the weights move in a straight line.

    None stands for a derivative that is known to be zero.
    """

    def __init__(self, given: dict[Node, tuple[Node, Node]], outputs: Iterable[Node]) -> None:
        self.first: dict[Node, Node | None] = {x: jet[0] for x, jet in given.items()}
        self.second: dict[Node, Node | None] = {x: jet[1] for x, jet in given.items()}
        for node in ancestors(outputs):
            if node not in given:
                moves = self._tangent(node) is not None
                self.second[node] = self._bend(node) if moves else None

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
        if node.op == "cast":
            return [rates[0][1].to(node.dtype)]
        return [_unless_still(node, rate, _by_rule(node, k, rate)) for k, rate in rates]


def _along_direction(node: Node, *args: Node) -> Node:
    return Node(node.op, args, node.dtype, node.size, node.detail._replace(buffer=DIRECTION))


def _unless_still(node: Node, rate: Node, term: Node | None) -> Node | None:
    return where(rate.equals(0), 0, term) if term and OPERATIONS[node.op].steep else term


def _sum(terms: Iterable[Node | None], size: int) -> Node | None:
    present = [x for x in terms if x and not is_literal(x, 0)]
    return spread(reduce(Node.__add__, present), size) if present else None
