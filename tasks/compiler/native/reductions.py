"""ATen's reductions and products, and what is built from them."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch

from .calls import AtenCall, Rules
from .elementwise import larger, smaller
from .graph import WEIGHTS, Node, apply, literal, where
from .symbolic import Symbols

Dims = int | Sequence[int] | None

RULES = Rules()
# A smaller constant matrix is spelled out, which saves a call.
SMALLEST_DENSE = 16
MOST_PRODUCTS = 2**24
LONGEST_SORT = 64


def _last(x: Symbols, dims: Dims) -> tuple[Symbols, Callable[[Symbols, bool], Symbols]]:
    """With `dims` as one last dimension, and a function that gives a reduction its shape."""
    shape = x.ids.shape
    listed = [dims] if isinstance(dims, int) else dims or range(len(shape))
    chosen = sorted(k % len(shape) for k in listed) if shape else []
    others = [k for k in range(len(shape)) if k not in chosen]
    kept = [1 if k in chosen else size for k, size in enumerate(shape)]
    flat = x.moved(
        lambda ids: ids.permute([*others, *chosen]).reshape(*(shape[k] for k in others), -1)
    )
    return flat, lambda y, keepdim: y.moved(lambda ids: ids.reshape(kept)) if keepdim else y


def _entries(x: Symbols) -> list[Symbols]:
    return [Symbols(ids, x.dtype) for ids in x.ids.unbind(-1)]


def _fold(
    call: AtenCall, function: Callable[..., Node], x: Symbols, dims: Dims, keep: bool
) -> Symbols:
    flat, shaped = _last(x, dims)
    return shaped(call.space.map(lambda *xs: reduce(function, xs), *_entries(flat)), keep)


@RULES.of("sum")
def _sum(call: AtenCall, x: Symbols, dims: Dims = None, keepdim: bool = False, **_: Any) -> Symbols:
    if not x.ids.numel():
        return call.cast(0)
    flat, shaped = _last(call.cast(x), dims)
    return shaped(call.space.sum(flat), keepdim)


@RULES.of("mean")
def _mean(
    call: AtenCall, x: Symbols, dims: Dims = None, keepdim: bool = False, **_: Any
) -> Symbols:
    count = _last(x, dims)[0].ids.shape[-1]
    return call.map(operator.truediv, _sum(call, x, dims, keepdim), count)


@RULES.of("prod", "any", "all")
def _folded(
    call: AtenCall, x: Symbols, dims: Dims = None, keepdim: bool = False, **_: Any
) -> Symbols:
    function = {"prod": operator.mul, "any": operator.or_, "all": operator.and_}[call.name]
    return _fold(call, function, call.cast(x), dims, keepdim)


@RULES.of("cumsum", "cumprod")
def _running(call: AtenCall, x: Symbols, dim: int, **_: Any) -> Symbols:
    function = operator.add if call.name == "cumsum" else operator.mul
    found, *rest = (Symbols(ids, call.dtype) for ids in call.cast(x).ids.unbind(dim))
    parts = [found.ids, *((found := call.map(function, found, y)).ids for y in rest)]
    return Symbols(torch.stack(parts, dim), call.dtype)


def _extreme(
    call: AtenCall, pick: Callable[..., Node], x: Symbols, dims: Dims, keep: bool
) -> Symbols:
    """Ties share the derivative evenly."""
    if not x.dtype.is_floating_point:
        return _fold(call, pick, x, dims, keep)

    def shared(*xs: Node) -> Node:
        best = apply("detach", reduce(pick, xs))
        ties = [y.equals(best).to(y.dtype) for y in xs]
        count = reduce(operator.add, ties)
        # Each term is 0 in value, and carries its entry's share of the derivative.
        moves = [apply("displacement", y) * (tie / count) for y, tie in zip(xs, ties, strict=True)]
        return reduce(operator.add, moves, best)

    flat, shaped = _last(x, dims)
    return shaped(call.space.map(shared, *_entries(flat)), keep)


@RULES.of("amax", "amin")
def _amax(call: AtenCall, x: Symbols, dims: Dims = None, keepdim: bool = False) -> Symbols:
    return _extreme(call, larger if call.name == "amax" else smaller, x, dims, keepdim)


@RULES.of("max", "min", "argmax", "argmin")
def _first_extreme(
    call: AtenCall, x: Symbols, dim: int | None = None, keepdim: bool = False
) -> Any:
    """The first of a tie takes the whole derivative, and the first NaN wins."""
    most, indexed = call.name.endswith("max"), call.name.startswith("arg")
    if dim is None and not indexed:
        return _extreme(call, larger if most else smaller, x, None, False)

    def search(*xs: Node) -> tuple[Node, Node]:
        best, index = xs[0], literal(0, torch.int64)
        for k, y in enumerate(xs[1:], 1):
            wins = ~(y <= best if most else y >= best) & best.equals(best)
            best, index = where(wins, y, best), where(wins, k, index)
        return best, index

    flat, shaped = _last(call.cast(x, torch.int32) if x.dtype == torch.bool else x, dim)
    found = [call.space.map(lambda *xs, k=k: search(*xs)[k], *_entries(flat)) for k in range(2)]
    return shaped(found[1], keepdim) if indexed else [shaped(y, keepdim) for y in found]


@RULES.of("linalg_vector_norm")
def _norm(
    call: AtenCall, x: Symbols, order: float = 2, dims: Dims = None, keepdim: bool = False, **_: Any
) -> Any:
    if order == 2:
        squares = _sum(call, call.map(lambda y: y * y, x), dims, keepdim)
        return call.map(partial(apply, "norm"), squares)
    sizes = call.map(partial(apply, "abs"), x)
    if order == math.inf:
        return _extreme(call, larger, sizes, dims, keepdim)
    return _sum(call, sizes, dims, keepdim) if order == 1 else NotImplemented


@RULES.of("sort")
def _sort(call: AtenCall, x: Symbols, dim: int = -1, descending: bool = False, **_: Any) -> Any:
    """By counting the entries before each. Ties keep their order, and NaN is largest."""
    if not x.ids.ndim or x.ids.shape[dim] > LONGEST_SORT or x.dtype == torch.bool:
        return NotImplemented

    def precedes(a: Node, b: Node, earlier: Node) -> Node:
        a, b = (b, a) if descending else (a, b)
        tied = earlier & (a.equals(b) | ~b.equals(b))
        return ((a < b) | (a.equals(a) & ~b.equals(b)) | tied).to(torch.int64)

    space, places = call.space, torch.arange(x.ids.shape[dim])
    across = x.moved(lambda ids: ids.movedim(dim, -1).unsqueeze(-2))
    earlier = space.numbers(places < places[:, None])
    ranks = space.sum(space.map(precedes, across, across.moved(lambda ids: ids.mT), earlier))
    hit = space.map(
        Node.equals, ranks.moved(lambda ids: ids.unsqueeze(-2)), space.numbers(places[:, None])
    )
    found = (
        space.map(lambda m, y: where(m, y, 0), hit, y) for y in (across, space.numbers(places))
    )
    return [space.sum(y).moved(lambda ids: ids.movedim(-1, dim)) for y in found]


@RULES.of("mm", "bmm")
def _product(call: AtenCall, a: Symbols, b: Symbols) -> Any:
    space, transposed = call.space, partial(Symbols.moved, function=lambda ids: ids.mT)
    if not a.ids.numel():
        return call.cast(0)
    if call.dtype.is_floating_point:
        for fixed, other, back in ((transposed(b), a, False), (a, transposed(b), True)):
            first = fixed.moved(lambda ids: ids[0] if ids.ndim == 3 else ids)
            matrix = space.matrix(first) if (fixed.ids == first.ids).all() else None
            large = matrix and (matrix.buffer == WEIGHTS or first.ids.numel() >= SMALLEST_DENSE)
            if matrix and large and (matrix.buffer != WEIGHTS or space.in_rows(other)):
                found = space.times(matrix, other)
                return transposed(found) if back else found
    if a.ids.numel() * b.ids.shape[-1] > MOST_PRODUCTS:
        return NotImplemented
    left, right = a.moved(lambda ids: ids[..., None, :]), b.moved(lambda ids: ids.mT.unsqueeze(-3))
    return space.sum(call.map(operator.mul, left, right))


@RULES.of("linalg_cross")
def _cross(call: AtenCall, a: Symbols, b: Symbols, dim: int = -1) -> Symbols:
    rolled = [x.moved(operator.methodcaller("roll", k, dim)) for k in (-1, 1) for x in (a, b)]
    return call.map(lambda a1, b1, a2, b2: a1 * b2 - a2 * b1, *rolled)
