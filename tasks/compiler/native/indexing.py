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
from .graph import Node, apply, where
from .symbolic import Symbols

RULES = Rules()
# A computed index into anything but a table compares itself with every value that it can take.
MOST_CHOICES = 1024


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


@RULES.of("select_scatter", "slice_scatter", "diagonal_scatter")
def _inserted(call: AtenCall, x: Symbols, source: Symbols, *options: Any) -> Symbols:
    return x.moved(lambda ids: call.operation.func(ids, call.cast(source).ids, *options))


@RULES.of("replication_pad1d", "reflection_pad1d")
def _extended(call: AtenCall, x: Symbols, widths: list[int]) -> Symbols:
    return x.moved(lambda ids: ids.take(call.operation.func(_places(x).double(), widths).long()))


@RULES.of("index")
def _index(call: AtenCall, x: Symbols, indices: Sequence[Symbols | None]) -> Any:
    return _read(call, x, *_split(call, x, indices), call.name == "index")


def _split(
    call: AtenCall, x: Symbols, indices: Sequence[Symbols | None]
) -> tuple[Tensor, dict[int, Symbols]]:
    """The places that the indices reach if all computed ones are 0, and those by dimension."""
    given = {k: index for k, index in enumerate(indices) if index is not None}
    known = {k: call.value(index) for k, index in given.items()}
    zeros = {k: torch.zeros_like(given[k].ids) for k, value in known.items() if value is None}
    fixed = [zeros.get(k, known.get(k)) for k in range(len(indices))]
    # The indexed dimensions stay in their place only if they are neighbours.
    first = min(given) if max(given) - min(given) < len(given) else 0
    trailing = (1,) * (x.ids.ndim - len(given) - first)
    computed = {k: given[k].moved(lambda ids: ids.reshape(ids.shape + trailing)) for k in zeros}
    return aten.index(_places(x), fixed), computed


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
    space = call.space
    if not computed:
        return x.moved(lambda ids: ids.take(base))
    if table := space.table(x, computed):
        address, positions, strides = table

        def look_up(start: Node, offset: Node) -> Node:
            place = start + offset
            return Node("lookup", (place,), x.dtype, place.size, address)

        # Each row may have a table of its own, such as its terrain.
        starts = positions.take(base).int()
        by_row = starts.shape[:1] == (space.rows,) and (starts != starts[:1]).any()
        start = call.constant(starts) if by_row else space.numbers(starts)
        return space.map(look_up, start, _offset(call, x, computed, strides, wraps))
    if not (found := _choices(call, x, base, computed, wraps)):
        return NotImplemented
    places, hit = found
    numbers = call.cast(x, torch.int32) if x.dtype == torch.bool else x
    candidates = numbers.moved(lambda ids: ids.take(places))
    return space.sum(space.map(lambda mask, y: where(mask, y, 0), hit, candidates))


def _offset(
    call: AtenCall, x: Symbols, computed: dict[int, Symbols], strides: Sequence[int], wraps: bool
) -> Symbols:
    def offset(*indices: Node) -> Node:
        pairs = [(_narrow(k), x.ids.shape[d]) for k, d in zip(indices, computed, strict=True)]
        pairs = [(where(k < 0, k + n, k) if wraps else k, n) for k, n in pairs]
        inside = reduce(operator.and_, [(k >= 0) & (k < n) for k, n in pairs])
        call.space.require(inside)
        terms = [k * stride for (k, _), stride in zip(pairs, strides, strict=True)]
        return where(inside, reduce(operator.add, terms), 0)

    return call.space.map(offset, *computed.values())


def _narrow(index: Node) -> Node:
    """Most processors compare 64-bit integers one lane at a time. No table needs that many bits."""
    wide = index.dtype == torch.int64
    return apply("narrow", index, dtype=torch.int32) if wide else index.to(torch.int32)


def _choices(
    call: AtenCall, x: Symbols, base: Tensor, computed: dict[int, Symbols], wraps: bool
) -> tuple[Tensor, Symbols] | None:
    """Along a new last dimension: each place that the indices can reach, and whether they do."""
    sizes, strides = ([of[k] for k in computed] for of in (x.ids.shape, _places(x).stride()))
    if math.prod(sizes) > MOST_CHOICES:
        return None
    choices = torch.tensor(
        [sum(map(operator.mul, ks, strides)) for ks in product(*map(range, sizes))]
    )
    offset = _offset(call, x, computed, strides, wraps).moved(lambda ids: ids[..., None])
    return base[..., None] + choices, call.space.map(
        Node.equals, offset, call.space.numbers(choices.int())
    )


@RULES.of("index_put")
def _index_put(
    call: AtenCall,
    x: Symbols,
    indices: Sequence[Symbols | None],
    source: Symbols,
    adds: bool = False,
) -> Any:
    masks = [k for k in indices if k and k.dtype == torch.bool and call.value(k) is None]
    if not masks:
        base, computed = _split(call, x, indices)
        if not computed:
            return _written(call, x, base, source, adds)
        return _written_by_choice(call, x, _choices(call, x, base, computed, True), source, adds)
    *skipped, mask = indices
    if any(skipped) or mask is None or adds or source.ids.numel() > 1:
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
    base = _places(x).gather(dim, torch.zeros_like(index.ids))
    return _written_by_choice(call, x, _choices(call, x, base, {dim: index}, False), source, adds)


def _written_by_choice(
    call: AtenCall, x: Symbols, choices: tuple[Tensor, Symbols] | None, source: Symbols, adds: bool
) -> Any:
    if not choices:
        return NotImplemented
    places, hit = choices
    other = 0 if adds else x.moved(lambda ids: ids.take(places))
    return _written(
        call, x, places, choose(call, hit, source.moved(lambda ids: ids[..., None]), other), adds
    )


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
