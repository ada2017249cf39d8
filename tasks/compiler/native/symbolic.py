"""Tensors of symbols, which say what each entry is and which row of the batch it belongs to.

A symbol is an integer, so torch itself can slice, join and overwrite tensors of them. Arithmetic
then checks that every row does the same to its own entries, and makes nodes for one row.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...spec.errors import UnsupportedError
from .graph import (
    WEIGHTS,
    Address,
    Matrix,
    Node,
    dense,
    literal,
    load,
    route,
    spread,
    summed,
    total,
)

Codes = NDArray[np.int64]

# A symbol holds an entry's code, and in this many low bits its row plus 1, or 0 for all rows.
ROW_BITS = 24
# From this many entries on, a loop compiles faster than a statement for each.
SHORTEST_LOOP = 6
MIXES = "it mixes trajectories, or treats them differently by their place in the batch"


@dataclass(frozen=True, eq=False)
class Symbols:
    ids: Tensor
    dtype: torch.dtype

    def moved(self, function: Callable[[Tensor], Tensor]) -> "Symbols":
        return Symbols(function(self.ids), self.dtype)


class SharedTable(NamedTuple):
    """A tensor that is the same at every step: the weights, or the constant with this name."""

    name: str
    dtype: torch.dtype
    size: int


class RowConstant(NamedTuple):
    """A port that holds each row's own entries of a constant."""

    table: SharedTable
    positions: Tensor
    """[entry, row]"""


class Space:
    """The symbols of one program, whose tensors have `rows` rows."""

    def __init__(self, rows: int) -> None:
        self.rows = rows
        self.buffers: dict[str, list[SharedTable]] = {}
        """The constants that lie end to end in each shared buffer."""
        self.columns: dict[str, RowConstant] = {}
        self.violations: list[Node] = []
        """A mask for each condition of `require`, which is true in the rows that break it."""
        self.factored: list[tuple[Tensor, Symbols]] = []
        """The symbols of each factorisation so far, and its matrix."""
        self._nodes: dict[bytes, Node] = {}
        self._owners: list[Node | SharedTable] = []
        self._starts = [0]
        self._addresses: dict[SharedTable, Address] = {}
        self._literals: dict[tuple[str, torch.dtype], int] = {}

    def shared(self, owner: Node | SharedTable, shape: Sequence[int]) -> Symbols:
        return Symbols(torch.from_numpy(self._add(owner) << ROW_BITS).view(shape), owner.dtype)

    def by_row(self, node: Node, shape: Sequence[int]) -> Symbols:
        return Symbols(self._for_each_row(self._add(node)[None]).view(shape), node.dtype)

    def number(self, value: Any, dtype: torch.dtype) -> Symbols:
        key = repr(value), dtype
        if key not in self._literals:
            self._literals[key] = int(self._add(literal(value, dtype))[0]) << ROW_BITS
        return Symbols(torch.tensor(self._literals[key]), dtype)

    def numbers(self, values: Tensor) -> Symbols:
        distinct, places = values.unique(return_inverse=True)
        ids = torch.stack([self.number(x, values.dtype).ids for x in distinct.tolist()])
        return Symbols(ids[places], values.dtype)

    def require(self, condition: Node) -> None:
        """Torch raises an error unless every entry of this mask is true."""
        broken = ~condition
        self.violations.append(broken if broken.size == 1 else total(broken.to(torch.int32)) > 0)

    def output(self, x: Symbols, batched: bool) -> Node:
        """The entries of one row. A tensor that is not `batched` must belong to no row."""
        ids = x.ids.numpy().reshape(1, self.rows if batched else 1, -1)
        tags = _tags(ids)
        if ((tags != 0) & (tags != batched * np.arange(1, ids.shape[1] + 1)[:, None])).any():
            raise UnsupportedError(MIXES)
        return self._node(self._of_one_row(ids).ravel())

    def map(self, function: Callable[..., Node], *operands: Symbols) -> Symbols:
        """Apply a function of nodes to each entry."""
        tensors = torch.broadcast_tensors(*(x.ids for x in operands))
        codes, restore = self._rowwise(np.stack([x.numpy().ravel() for x in tensors], 1))
        parts = [codes] if len(codes) >= SHORTEST_LOOP else codes[:, None]
        results = [spread(function(*map(self._operand, part.T)), len(part)) for part in parts]
        return Symbols(restore(results).view(tensors[0].shape), results[0].dtype)

    def sum(self, x: Symbols) -> Symbols:
        """Over the last dimension."""
        codes, restore = self._rowwise(x.ids.numpy().reshape(-1, x.ids.shape[-1]))
        if max(codes.shape) >= SHORTEST_LOOP:
            targets = np.repeat(np.arange(len(codes)), codes.shape[1])
            results = [self._routed(codes.ravel(), targets, len(codes))]
        else:
            results = [summed(map(self._node, row[:, None])) for row in codes]
        return Symbols(restore(results).view(x.ids.shape[:-1]), x.dtype)

    def times(self, matrix: Matrix, x: Symbols) -> Symbols:
        """The matrix times each vector along the last dimension."""
        return self.vectors(partial(dense, matrix), x)

    def vectors(self, function: Callable[..., Node], *operands: Symbols) -> Symbols:
        """Apply a function of nodes to each vector along the last dimension."""
        shape = np.broadcast_shapes(*(x.ids.shape[:-1] for x in operands))
        ids = torch.cat([x.ids.expand(*shape, -1) for x in operands], -1)
        codes, restore = self._rowwise(ids.numpy().reshape(-1, ids.shape[-1]))
        edges = np.cumsum([x.ids.shape[-1] for x in operands[:-1]], dtype=int)
        results = [function(*map(self._node, np.split(row, edges))) for row in codes]
        return Symbols(restore(results).view(*shape, -1), results[0].dtype)

    def places(self, x: Symbols) -> Tensor:
        """The positions [row, entry] of each row's entries, or of all in one row if it has none."""
        tags = torch.from_numpy(_tags(x.ids.numpy().ravel()))
        if tags.all() and len(tags) % self.rows == 0:
            return tags.argsort(stable=True).view(self.rows, -1)
        return torch.arange(len(tags)).view(self.rows if x.ids.shape[:1] == (self.rows,) else 1, -1)

    def gathered(self, x: Symbols, places: Tensor) -> Node:
        return self.output(x.moved(lambda ids: ids.take(places)), len(places) == self.rows)

    def scattered(self, node: Node, places: Tensor, shape: Sequence[int]) -> list[Symbols]:
        """The tensors that lie end to end in the node, with their entries in these places."""
        codes = self._add(node).reshape(-1, places.shape[1])
        batched = len(places) == self.rows
        ids = self._for_each_row(codes) if batched else torch.from_numpy(codes << ROW_BITS)
        ordered = ids.flatten(1)[:, places.flatten().argsort()]
        return [Symbols(x.clone().view(shape), node.dtype) for x in ordered]

    def matrix(self, x: Symbols) -> Matrix | None:
        """Where the matrix lies, if it lies in a table at regular strides."""
        codes = x.ids.numpy() >> ROW_BITS
        (rows, columns), first = codes.shape, int(codes[0, 0])
        owner, offset = self._owner(first)
        if not isinstance(owner, SharedTable) or self._owner(int(codes[-1, -1]))[0] is not owner:
            return None
        down, across = int(codes[1 % rows, 0]) - first, int(codes[0, 1 % columns]) - first
        regular = first + down * np.arange(rows)[:, None] + across * np.arange(columns)
        if min(down, across) < 0 or not np.array_equal(codes, regular):
            return None
        buffer, start = self._address(owner)
        return Matrix(buffer, start + offset, rows, columns, down, across)

    def table(self, x: Symbols, dims: Iterable[int]) -> tuple[Address, Tensor, list[int]] | None:
        """If x lies in one table, at regular strides along these dimensions: that table, the
        position in it of each entry, and those strides."""
        codes = x.ids >> ROW_BITS
        low, high = map(int, codes.aminmax())
        owner, offset = self._owner(low)
        if not isinstance(owner, SharedTable) or self._owner(high)[0] is not owner:
            return None
        differences = [codes.diff(dim=k) for k in dims]
        steps = [{*map(int, x.aminmax())} if x.numel() else {0} for x in differences]
        regular = all(len(step) == 1 for step in steps)
        return (
            (self._address(owner), codes - low + offset, [k for k, *_ in steps])
            if regular
            else None
        )

    def in_rows(self, x: Symbols) -> bool:
        """Whether any entry belongs to a row."""
        return bool(_tags(x.ids.numpy()).any())

    def nodes(self, x: Symbols) -> list[Node]:
        """The nodes that an operation has just made for this result."""
        first, last = (bisect_right(self._starts, int(k) >> ROW_BITS) for k in x.ids.aminmax())
        return [owner for owner in self._owners[first - 1 : last] if isinstance(owner, Node)]

    def _rowwise(self, ids: Codes) -> tuple[Codes, Callable[[list[Node]], Tensor]]:
        """From the operands [place, operand] of all rows to those of one row, and the way back."""
        tags = _tags(ids)
        owners = tags.max(1)
        if not owners.any():
            # As bytes, rows sort far sooner than with `axis=0`.
            rows = np.ascontiguousarray(ids, ">i8").view(f"V{8 * ids.shape[1]}").ravel()
            _, firsts, places = np.unique(rows, return_index=True, return_inverse=True)
            distinct = ids[firsts] >> ROW_BITS
            return distinct, lambda nodes: torch.from_numpy(
                self._added(nodes).reshape(len(distinct), -1)[places.ravel()] << ROW_BITS
            )
        # Whatever views were taken, the places are laid out as [outer, row, inner].
        inner = int(np.argmax(owners == 2) - np.argmax(owners == 1)) if self.rows > 1 else 1
        if inner < 1 or len(ids) % (inner * self.rows):
            raise UnsupportedError(MIXES)
        ids = ids.reshape(-1, self.rows, inner * ids.shape[1])
        tags = tags.reshape(ids.shape)
        if ((tags != 0) & (tags != np.arange(1, self.rows + 1)[:, None])).any():
            raise UnsupportedError(MIXES)
        codes = self._of_one_row(ids).reshape(len(ids) * inner, -1)
        return codes, lambda nodes: self._for_each_row(self._added(nodes).reshape(len(ids), -1))

    def _of_one_row(self, ids: Codes) -> Codes:
        """Rows [outer, row, inner] may differ only in reading their own entries of a constant."""
        codes = ids >> ROW_BITS
        first, differs = codes[:, 0].copy(), (codes != codes[:, :1]).any(1)
        if not differs.any():
            return first
        varied = codes.transpose(0, 2, 1)[differs]
        owners = np.searchsorted(self._starts, varied, "right") - 1
        replaced = np.empty(len(varied), np.int64)
        for k in np.unique(owners):
            table, own = self._owners[k], (owners == k).any(1)
            if (
                not isinstance(table, SharedTable)
                or table.name == WEIGHTS
                or (owners[own] != k).any()
            ):
                raise UnsupportedError(MIXES)
            port = f"column{len(self.columns)}"
            self.columns[port] = RowConstant(table, torch.from_numpy(varied[own] - self._starts[k]))
            replaced[own] = self._add(load(port, table.dtype, int(own.sum())))
        first[differs] = replaced
        return first

    def _for_each_row(self, codes: Codes) -> Tensor:
        return torch.from_numpy((codes[:, None] << ROW_BITS) + np.arange(1, self.rows + 1)[:, None])

    def _add(self, owner: Node | SharedTable) -> Codes:
        self._owners.append(owner)
        self._starts.append(self._starts[-1] + owner.size)
        return np.arange(*self._starts[-2:], dtype=np.int64)

    def _added(self, nodes: list[Node]) -> Codes:
        return np.concatenate([self._add(node) for node in nodes])

    def _owner(self, code: int) -> tuple[Node | SharedTable, int]:
        k = bisect_right(self._starts, code) - 1
        return self._owners[k], code - self._starts[k]

    def _operand(self, codes: Codes) -> Node:
        return self._node(codes[:1] if (codes == codes[0]).all() else codes)

    def _node(self, codes: Codes) -> Node:
        if (key := codes.tobytes()) not in self._nodes:
            self._nodes[key] = self._routed(codes, range(len(codes)), len(codes))
        return self._nodes[key]

    def _routed(self, codes: Codes, targets: Any, size: int) -> Node:
        moves: dict[Node | SharedTable, list[tuple[int, int]]] = {}
        for code, target in zip(codes.tolist(), targets, strict=True):
            owner, entry = self._owner(code)
            moves.setdefault(owner, []).append((entry, int(target)))
        parts = []
        for owner, pairs in moves.items():
            if isinstance(owner, SharedTable):
                low, high = min(pairs)[0], max(pairs)[0]
                buffer, start = self._address(owner)
                owner = Node(
                    "shared", (), owner.dtype, high - low + 1, Address(buffer, start + low)
                )
                pairs = [(entry - low, target) for entry, target in pairs]
            parts.append((owner, tuple(pairs)))
        return route(size, parts)

    def _address(self, table: SharedTable) -> Address:
        if table.name == WEIGHTS:
            return Address(WEIGHTS, 0)
        if table not in self._addresses:
            buffer = f"constants_{str(table.dtype).removeprefix('torch.')}"
            earlier = self.buffers.setdefault(buffer, [])
            self._addresses[table] = Address(buffer, sum(x.size for x in earlier))
            earlier.append(table)
        return self._addresses[table]


def _tags(ids: Codes) -> Codes:
    return ids & ((1 << ROW_BITS) - 1)
