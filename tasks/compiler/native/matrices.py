"""ATen's small dense linear algebra.

A system is a `solve` node, whose derivatives are further solves by the same factors. Only torch
can say whether its own rounding makes a matrix singular, so one that is nearly so is a fault.
"""

import operator
from functools import cache, partial, reduce
from typing import Any

import torch

from .calls import AtenCall, Rules
from .graph import Node, System, apply, picked, where
from .symbolic import Symbols

RULES = Rules()
# Expansion by minors has the right derivatives at a singular matrix too, but doubles with each row.
LARGEST_DETERMINANT = 6


def _transposed(x: Symbols, wanted: bool = True) -> Symbols:
    return x.moved(lambda ids: ids.mT) if wanted else x


def _flat(x: Symbols) -> Symbols:
    return x.moved(lambda ids: ids.flatten(-2))


def _lower(call: AtenCall, x: Symbols, unit: bool = False) -> Symbols:
    below = torch.ones(x.ids.shape[-2:], dtype=torch.bool).tril(-unit)
    rest = call.space.numbers(torch.eye(len(below), dtype=x.dtype) * unit)
    return Symbols(torch.where(below, x.ids, rest.ids), x.dtype)


def _solved(
    call: AtenCall, a: Symbols, factors: Symbols, b: Symbols, system: System, left: bool = True
) -> Symbols:
    """X with A X = B, or X A = B. The factors lie along one last dimension."""
    system = system._replace(transposed=system.transposed == left)

    def solve(*nodes: Node) -> Node:
        return Node("solve", nodes, b.dtype, nodes[-1].size, system)

    operands = [x.moved(lambda ids: ids.unsqueeze(-2)) for x in (_flat(a), factors)]
    return _transposed(call.space.vectors(solve, *operands, _transposed(b, left)), left)


def _factored(call: AtenCall, a: Symbols) -> Symbols:
    size = a.ids.shape[-1]

    def factor(matrix: Node) -> Node:
        found = Node("factor", (matrix,), a.dtype, size * (size + 1) + 2, size)
        call.space.require(picked(found, [found.size - 1]).equals(0))
        return found

    return call.space.vectors(factor, _flat(a))


def _identity(call: AtenCall, a: Symbols) -> Symbols:
    return call.space.numbers(torch.eye(a.ids.shape[-1], dtype=a.dtype))


def _hidden(call: AtenCall) -> Symbols:
    """LAPACK's own form of the factors, which only `lu_solve` may read."""
    return call.space.shared(Node("unavailable", (), call.dtype, 1, call.operation), [])


@RULES.of("_linalg_solve_ex")
def _solve(call: AtenCall, a: Symbols, b: Symbols, left: bool = True, **_: Any) -> list[Any]:
    vector = b.ids.ndim == 1 or b.ids.shape == a.ids.shape[:-1]
    b = b.moved(lambda ids: ids[..., None]) if vector else b
    found = _solved(call, a, _factored(call, a), b, System("lu"), left)
    return [found.moved(lambda ids: ids[..., 0]) if vector else found, *[_hidden(call)] * 2, 0]


@RULES.of("linalg_inv_ex")
def _inverse(call: AtenCall, a: Symbols, **_: Any) -> list[Any]:
    return [_solved(call, a, _factored(call, a), _identity(call, a), System("lu")), 0]


@RULES.of("linalg_lu_factor_ex")
def _lu_factor(call: AtenCall, a: Symbols, pivot: bool = True, **_: Any) -> Any:
    hidden = _hidden(call)
    call.space.factored.append((hidden.ids.expand(a.ids.shape), a.moved(torch.clone)))
    return [hidden, hidden, 0] if pivot else NotImplemented


@RULES.of("linalg_lu_solve")
def _lu_solve(
    call: AtenCall, lu: Symbols, _: Symbols, b: Symbols, left: bool = True, adjoint: bool = False
) -> Any:
    if (a := _origin(call, lu)) is None:
        return NotImplemented
    return _solved(call, a, _factored(call, a), b, System("lu", adjoint), left)


def _origin(call: AtenCall, factors: Symbols) -> Symbols | None:
    """The matrix whose factors these are, if this program made them."""
    return next((a for ids, a in call.space.factored if ids.equal(factors.ids)), None)


@RULES.of("linalg_solve_triangular")
def _solve_triangular(
    call: AtenCall,
    a: Symbols,
    b: Symbols,
    upper: bool,
    left: bool = True,
    unitriangular: bool = False,
) -> Symbols:
    a = _lower(call, _transposed(a, upper), unitriangular)
    return _solved(call, a, _detached(call, a), b, System("lower", upper), left)


def _detached(call: AtenCall, a: Symbols) -> Symbols:
    return call.space.vectors(partial(apply, "detach"), _flat(a))


@RULES.of("cholesky_solve")
def _cholesky_solve(call: AtenCall, b: Symbols, root: Symbols, upper: bool = False) -> Symbols:
    root = _transposed(root, upper)
    if a := _origin(call, root):
        return _solved(call, a, _detached(call, root), b, System("cholesky"))
    root = _lower(call, root)
    half = _solved(call, root, _detached(call, root), b, System("lower"))
    return _solved(call, root, _detached(call, root), half, System("lower", True))


@RULES.of("cholesky_inverse")
def _cholesky_inverse(call: AtenCall, root: Symbols, upper: bool = False) -> Symbols:
    return _cholesky_solve(call, _identity(call, root), root, upper)


@RULES.of("linalg_cholesky_ex")
def _cholesky(call: AtenCall, a: Symbols, upper: bool = False, **_: Any) -> Any:
    """As in torch, the value comes from one triangle, and the derivative from both."""
    size, given = a.ids.shape[-1], _transposed(a, upper)
    below = torch.ones(size, size, dtype=torch.bool).tril()
    a = call.map(
        lambda x, y: (
            apply("detach", x) + 0.5 * (apply("displacement", x) + apply("displacement", y))
        ),
        given.moved(lambda ids: torch.where(below, ids, ids.mT)),
        given.moved(lambda ids: torch.where(below, ids.mT, ids)),
    )

    def checked(pivot: Node, entry: Node) -> Node:
        call.space.require(~(pivot <= size * torch.finfo(a.dtype).eps * apply("abs", entry)))
        return apply("sqrt", pivot)

    def part(x: Symbols, *index: Any) -> Symbols:
        return x.moved(lambda ids: ids[(..., *index)])

    root, info = call.cast(0).moved(lambda ids: ids.repeat(a.ids.shape)), call.cast(0, torch.int32)
    for k in range(size):
        column = part(a, slice(k, None), k)
        if k:
            products = part(root, slice(k, None), slice(k)), part(root, slice(k, k + 1), slice(k))
            column = call.map(
                operator.sub, column, call.space.sum(call.map(operator.mul, *products))
            )
        corner = call.map(checked, part(column, 0), part(a, k, k))
        root.ids[..., k, k] = corner.ids
        if k + 1 < size:
            rest = call.map(operator.truediv, part(column, slice(1, None)), part(corner, None))
            root.ids[..., k + 1 :, k] = rest.ids
        info = call.space.map(
            lambda x, y, k=k: where(x.equals(0) & ~(y > 0), k + 1, x), info, corner
        )
    call.space.factored.append((root.ids.clone(), a))
    return [_transposed(root, upper), info]


@RULES.of("_linalg_check_errors")
def _check(call: AtenCall, info: Symbols, *_: Any, **options: Any) -> list[Any]:
    def checked(x: Node) -> Node:
        call.space.require(x.equals(0))
        return x

    call.space.map(checked, info)
    return []


@RULES.of("_linalg_det", "_linalg_slogdet")
def _determinant(call: AtenCall, a: Symbols) -> Any:
    size = a.ids.shape[-1]
    if size > LARGEST_DETERMINANT:
        return NotImplemented

    def expanded(*entries: Node) -> Node:
        @cache
        def minor(columns: tuple[int, ...]) -> Node:
            row = entries[(size - len(columns)) * size :]
            if len(columns) == 1:
                return row[columns[0]]
            terms = [row[j] * minor(tuple(k for k in columns if k != j)) for j in columns]
            return reduce(lambda rest, term: term - rest, reversed(terms))

        return minor(tuple(range(size)))

    found = [call.map(expanded, *(Symbols(x, a.dtype) for x in _flat(a).ids.unbind(-1)))]
    if call.name == "_linalg_slogdet":
        size_of = call.map(lambda x: apply("log", apply("abs", x)), *found)
        found = [call.map(partial(apply, "sign"), *found), size_of]
    return [*found, *[_hidden(call)] * 2]
