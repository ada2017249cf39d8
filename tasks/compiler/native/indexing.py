"""ATen's reads and writes by an index, which is a constant or is computed in each row."""

import math
import operator
from collections.abc import Sequence
from functools import reduce
from itertools import product
from typing import Any

import torch
from torch import Tensor

from ..program import aten
from .calls import AtenCall, Rules
from .elementwise import choose
from .graph import Address, Node, where
from .symbolic import Symbols

RULES = Rules()
# A computed index into anything but a table compares itself with every value that it can take.
MOST_CHOICES = 64


@RULES.of("cat", "stack")
def _join(call: AtenCall, parts: list[Symbols], dim: int = 0) -> Symbols:
    return Symbols(getattr(torch, call.name)([call.cast(x).ids for x in parts], dim), call.dtype)


@RULES.of("constant_pad_nd", "tril", "triu", "diag_embed")
def _padded(call: AtenCall, x: Symbols, *options: Any) -> Symbols:
    value = 0
    if call.name == "constant_pad_nd" and options[1:]:
        value, options = options[1], options[:1]
    ids = getattr(aten, call.name)(x.ids + 1, *options)
    return Symbols(torch.where(ids == 0, call.cast(value).ids, ids - 1), x.dtype)


@RULES.of("index")
def _index(call: AtenCall, x: Symbols, indices: list[Symbols | None]) -> Any:
    given = {k: index for k, index in enumerate(indices) if index is not None}
    known = {k: call.value(index) for k, index in given.items()}
    zeros = {k: torch.zeros_like(given[k].ids) for k, value in known.items() if value is None}
    fixed = [zeros.get(k, known.get(k)) for k in range(len(indices))]
    # The indexed dimensions stay in their place only if they are neighbours.
    first = min(given) if max(given) - min(given) < len(given) else 0
    trailing = (1,) * (x.ids.ndim - len(given) - first)
    computed = {k: given[k].moved(lambda ids: ids.reshape(ids.shape + trailing)) for k in zeros}
    return _read(call, x, aten.index(_places(x), fixed), computed, call.name == "index")


@RULES.of("index_select")
def _index_select(call: AtenCall, x: Symbols, dim: int, index: Symbols) -> Any:
    if (value := call.value(index)) is not None:
        return x.moved(lambda ids: ids.index_select(dim, value))
    return (
        _index(call, x, [*[None] * (dim % x.ids.ndim), index]) if index.ids.ndim else NotImplemented
    )


@RULES.of("embedding")
def _embedding(call: AtenCall, x: Symbols, index: Symbols, *options: Any) -> Any:
    # Autograd gives a padding row no gradient, and can scale rows by their frequency.
    return _index(call, x, [index]) if options[:2] in ((), (-1,), (-1, False)) else NotImplemented


@RULES.of("gather")
def _gather(call: AtenCall, x: Symbols, dim: int, index: Symbols, **_: Any) -> Any:
    if (value := call.value(index)) is not None:
        return x.moved(lambda ids: ids.gather(dim, value))
    return _read(call, x, _places(x).gather(dim, torch.zeros_like(index.ids)), {dim: index}, False)


def _places(x: Symbols) -> Tensor:
    return torch.arange(x.ids.numel()).view(x.ids.shape)


def _read(
    call: AtenCall, x: Symbols, base: Tensor, computed: dict[int, Symbols], wraps: bool
) -> Any:
    """The entries at `base`, moved along each dimension that has a computed index."""
    space, flat = call.space, x.moved(torch.flatten)
    if not computed:
        return flat.moved(lambda ids: ids[base])
    sizes, strides = ([of[k] for k in computed] for of in (x.ids.shape, _places(x).stride()))

    def offset(*indices: Node) -> Node:
        pairs = [(index.to(torch.int64), n) for index, n in zip(indices, sizes, strict=True)]
        pairs = [(where(k < 0, k + n, k) if wraps else k, n) for k, n in pairs]
        inside = reduce(operator.and_, [(k >= 0) & (k < n) for k, n in pairs])
        terms = [k * stride for (k, _), stride in zip(pairs, strides, strict=True)]
        space.require(inside)
        return where(inside, reduce(operator.add, terms), 0)

    offsets = space.map(offset, *computed.values())
    table = space.matrix(flat.moved(lambda ids: ids[None]))
    by_row = base.ndim and len(base) == space.rows and (base != base[:1]).any()
    if table and table.column_stride == 1 and not by_row:

        def look_up(start: Node, k: Node) -> Node:
            place = start + k
            return Node("lookup", (place,), x.dtype, place.size, Address(*table[:2]))

        return space.map(look_up, space.numbers(base), offsets)
    if math.prod(sizes) > MOST_CHOICES:
        return NotImplemented
    choices = [sum(map(operator.mul, ks, strides)) for ks in product(*map(range, sizes))]

    def select(k: Node, found: Node, *candidates: Node) -> Node:
        for choice, candidate in zip(choices[1:], candidates, strict=True):
            found = where(k.equals(choice), candidate, found)
        return found

    return space.map(select, offsets, *(Symbols(flat.ids[base + k], x.dtype) for k in choices))


@RULES.of("index_put")
def _index_put(
    call: AtenCall,
    x: Symbols,
    indices: Sequence[Symbols | None],
    source: Symbols,
    adds: bool = False,
) -> Any:
    values = [None if index is None else call.value(index) for index in indices]
    if all((a is None) == (b is None) for a, b in zip(indices, values, strict=True)):
        return _written(call, x, aten.index(_places(x), values), source, adds)
    *skipped, mask = indices
    if any(skipped) or mask is None or mask.dtype != torch.bool or adds or source.ids.numel() > 1:
        return NotImplemented
    shape = mask.ids.shape + (1,) * (x.ids.ndim - len(skipped) - mask.ids.ndim)
    return choose(call, mask.moved(lambda ids: ids.reshape(shape)), source.moved(torch.squeeze), x)


@RULES.of("index_add", "index_copy", "index_fill")
def _index_write(
    call: AtenCall, x: Symbols, dim: int, index: Symbols, source: Any, alpha: Any = 1
) -> Any:
    if (value := call.value(index)) is None:
        return NotImplemented
    source = source if alpha == 1 else call.map(operator.mul, source, alpha)
    return _written(call, x, _places(x).index_select(dim, value), source, call.name == "index_add")


@RULES.of("scatter", "scatter_add")
def _scatter(
    call: AtenCall, x: Symbols, dim: int, index: Symbols, source: Any, **options: Any
) -> Any:
    if options:
        return NotImplemented
    source, adds = call.cast(source), call.name == "scatter_add"
    source = source.moved(lambda ids: ids[tuple(map(slice, index.ids.shape[: ids.ndim]))])
    if (value := call.value(index)) is not None:
        return _written(call, x, _places(x).gather(dim, value), source, adds)
    size = x.ids.shape[dim]
    if index.ids.numel() * size != x.ids.numel() * index.ids.shape[dim]:
        return NotImplemented

    def checked(k: Node) -> Node:
        call.space.require((k >= 0) & (k < size))
        return k

    index = call.space.map(checked, call.cast(index, torch.int64))
    along = torch.arange(size).view(-1, *[1] * (x.ids.ndim - dim % x.ids.ndim - 1))
    parts = source.ids.expand(index.ids.shape).split(1, dim)
    if len(parts) > (MOST_CHOICES if adds else 1):
        return NotImplemented
    for k, ids in zip(index.ids.split(1, dim), parts, strict=True):
        hit = call.space.map(Node.equals, Symbols(k, torch.int64), call.space.numbers(along))
        part = Symbols(ids, x.dtype)
        x = choose(call, hit, call.map(operator.add, x, part) if adds else part, x)
    return x


def _written(call: AtenCall, x: Symbols, places: Tensor, source: Any, adds: bool) -> Any:
    """With each entry of `source` put in its place, or added there."""
    ids = call.cast(source).ids
    ids = ids.reshape(ids.shape[max(ids.ndim - places.ndim, 0) :]).expand(places.shape).flatten()
    places, order = places.flatten().sort(stable=True)
    # How many earlier entries go to the same place.
    rank = torch.arange(len(places)) - torch.searchsorted(places, places)
    if not adds:
        return NotImplemented if rank.any() else x.moved(lambda old: old.put(places, ids[order]))
    terms = call.cast(0).ids.repeat(x.ids.numel(), int(rank.max()) + 2)
    terms[:, 0], terms[places, rank + 1] = x.ids.flatten(), ids[order]
    return call.space.sum(Symbols(terms.view(*x.ids.shape, -1), x.dtype))
