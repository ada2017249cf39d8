"""From a program on a batch to a graph for one row."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ...core.torch_private import writes_in_place
from ...spec.errors import UnsupportedError
from ..program import Operation, Program, Slot, aten, renamed, slots_in
from . import elementwise, indexing, reductions
from .calls import AtenCall, Rule
from .emitter import TYPES
from .graph import WEIGHTS, Node, literal, load, where
from .symbolic import RowConstant, SharedTable, Space, Symbols

# A tensor of symbols takes 8 bytes for each entry, and several copies are made.
MOST_SYMBOLS = 2**24

RULES: dict[str, Rule] = elementwise.RULES | indexing.RULES | reductions.RULES
FILLS = {"zeros_like": 0, "new_zeros": 0, "ones_like": 1, "new_ones": 1}
MOVES = frozenset(
    "alias cat clone diagonal expand flip permute repeat reshape roll select slice split "  # noqa: SIM905
    "split_with_sizes squeeze stack t transpose unbind unfold unsafe_split unsqueeze "
    "unsafe_split_with_sizes squeeze_ unsqueeze_ t_ transpose_".split()
)
"""The operations that only move entries, and so run on symbols as they are."""


@dataclass(frozen=True)
class Lowered:
    """Input k is the port `x{k}`. A tensor with no entries has None for a node."""

    inputs: tuple[Node | None, ...]
    outputs: tuple[Node | None, ...]
    bystanders: tuple[tuple[Node, ...], ...]
    """For each output, the entries of all tensors through which its gradient flows."""
    fault: Node | None
    """In a row on which torch would raise an error, 1 plus that error's position in `errors`."""
    errors: tuple[str, ...]
    prelude: Program
    """From the program's constants to the tables that the graph reads, and the `indices`."""
    buffers: dict[str, list[SharedTable]]
    columns: dict[str, RowConstant]
    indices: dict[Slot, Tensor]
    """The constants whose values are built into the graph."""

    def fits(self, constants: Sequence[Tensor]) -> bool:
        values = self._values(constants) if self.indices else {}
        return all(values[slot].equal(index) for slot, index in self.indices.items())

    def tables(self, constants: Sequence[Tensor]) -> dict[str, Tensor]:
        """The shared buffers, and the columns [entry, row]."""
        values = self._values(constants)
        return {
            name: torch.cat([values[table.name].reshape(-1) for table in tables])
            for name, tables in self.buffers.items()
        } | {name: values[x.table.name].take(x.positions) for name, x in self.columns.items()}

    def _values(self, constants: Sequence[Tensor]) -> dict[Any, Tensor]:
        values: dict[Any, Tensor] = dict(zip(self.prelude.arguments, constants, strict=True))
        if self.prelude.operations:
            values |= zip(self.prelude.outputs, self.prelude.module(*constants), strict=True)
        return values


def lower(program: Program, rows: int, weights: int, constants: Sequence[Tensor]) -> Lowered:
    """The program's arguments are its inputs, then that many weights, and then the constants.

    Inputs and outputs whose first dimension is `rows` hold one row for each lane. Raises
    `UnsupportedError` for a program that has no such graph.
    """
    program = program.between(program.arguments, program.outputs)
    for slot in slots_in([program.arguments, [x.results for x in program.operations]]):
        shape, dtype, _ = program.layouts[slot]
        if dtype not in TYPES:
            raise UnsupportedError(f"it computes in {dtype}")
        if shape.numel() > MOST_SYMBOLS:
            raise UnsupportedError(f"it has a tensor of {shape.numel():,} entries")
    return _Lowering(program, rows, weights, constants).run()


class _Lowering:
    def __init__(self, program: Program, rows: int, weights: int, constants: Sequence[Tensor]):
        self.program, self.layouts, self.space = program, program.layouts, Space(rows)
        self.symbols: dict[Slot, Symbols] = {}
        self.bases: dict[Slot, Slot] = {}
        """The tensor of which each view is a view."""
        self.history: dict[Slot, int] = {}
        """By base: a bit for each entry of `made` through which its gradient flows."""
        self.made: list[list[Node]] = []
        self.written: set[Slot] = set()
        self.prelude: list[Operation] = []
        self.indices: dict[Slot, Tensor] = {}
        self.fault, self.errors = literal(0, torch.int32), list[str]()

        edge = len(program.arguments) - len(constants)
        inputs = program.arguments[: edge - weights]
        self.inputs = tuple(self._input(f"x{k}", slot) for k, slot in enumerate(inputs))
        self._weights(program.arguments[len(inputs) : edge])
        self.constants = program.arguments[edge:]
        self.known = dict(zip(self.constants, constants, strict=True))
        """The values of the constants, and of what is computed from them alone."""
        for slot in self.constants:
            self._table(slot)

    def run(self) -> Lowered:
        program, space = self.program, self.space
        last = {x: k for k, operation in enumerate(program.operations) for x in operation.reads}
        for k, operation in enumerate(program.operations):
            self._lower(operation)
            for slot in {x for x in operation.reads if last[x] == k} - {*program.outputs}:
                del self.symbols[slot]
        slots = list(slots_in(program.outputs))
        outputs = tuple(
            space.output(self.symbols[x], self._batched(x)) if self._size(x) else None
            for x in slots
        )
        tables = [table for tables in space.buffers.values() for table in tables]
        tables += [column.table for column in space.columns.values()]
        prelude = replace(program, operations=tuple(self.prelude)).between(
            self.constants, [*(Slot(table.name) for table in tables), *self.indices]
        )
        bystanders = tuple(map(self._bystanders, slots))
        return Lowered(
            self.inputs,
            outputs,
            bystanders,
            self.fault if self.errors else None,
            tuple(self.errors),
            prelude,
            space.buffers,
            space.columns,
            self.indices,
        )

    def _input(self, port: str, slot: Slot) -> Node | None:
        shape, dtype, _ = self.layouts[slot]
        batched = self._batched(slot)
        node = load(port, dtype, shape[batched:].numel())
        self.symbols[slot] = (self.space.by_row if batched else self.space.shared)(node, shape)
        return node if node.size else None

    def _weights(self, slots: Sequence[Slot]) -> None:
        sizes, dtypes = list(map(self._size, slots)), {self.layouts[x].dtype for x in slots}
        if len(dtypes) > 1:
            raise UnsupportedError("its weights have several types")
        for dtype in dtypes:
            flat = self.space.shared(SharedTable(WEIGHTS, dtype, sum(sizes)), [-1])
            for slot, ids in zip(slots, flat.ids.split(sizes), strict=True):
                self.symbols[slot] = Symbols(ids.view(self.layouts[slot].shape), dtype)

    def _table(self, slot: Slot) -> None:
        shape, dtype, _ = self.layouts[slot]
        self.symbols[slot] = self.space.shared(SharedTable(slot, dtype, shape.numel()), shape)

    def _lower(self, operation: Operation) -> None:
        func, args, kwargs, results = operation[:4]
        name = func.overloadpacket.__name__
        if name in FILLS:
            shape, dtype, _ = self.layouts[results]
            operation = Operation(
                aten.full.default, [shape, FILLS[name]], {"dtype": dtype}, results
            )
        reads, slots = list(operation.reads), list(slots_in(results))
        writes = writes_in_place(func)
        fixed = not writes and all(map(self._is_known, reads))
        if fixed:
            self._evaluate(operation)

        made: list[Node] = []
        if not any(map(self._size, slots)):
            types = [self.layouts[x] for x in slots]
            found = [Symbols(torch.zeros(x.shape, dtype=torch.int64), x.dtype) for x in types]
        elif name in MOVES and all(self.layouts[x].dtype == self._dtype(operation) for x in reads):
            ids = func(*renamed(args, lambda x: self.symbols[x].ids), **kwargs)
            found = [Symbols(x, self._dtype(operation)) for x in _listed(ids)]
        elif fixed and not reads and len(self.known[slots[0]].unique()) <= 2:
            found = [self.space.numbers(self.known[slots[0]])]
        elif fixed and not (reads and name in RULES and all(map(self._is_scalar, reads))):
            for slot in slots:
                self._table(slot)
            return
        else:
            found = self._by_rule(operation, name.removesuffix("_") if writes else name)
            made = self.space.nodes(found[0])
        if writes and name not in MOVES:
            target = self.symbols[args[0]]
            target.ids.copy_(found[0].ids.clone())
            self.written.add(self._base(args[0]))
            found = [target]
        self.symbols.update(zip(slots, found, strict=False))
        self._note_history(operation, made)

    def _by_rule(self, operation: Operation, name: str) -> list[Symbols]:
        func, args, kwargs, results = operation[:4]
        if name not in RULES or "out" in kwargs:
            raise UnsupportedError(f"there is no rule for {func}")
        slots = {id(self.symbols[x]): x for x in operation.reads}

        def value(x: Symbols) -> Tensor | None:
            if not self._is_known(slot := slots[id(x)]):
                return None
            self.indices[slot] = self.known[slot]
            return self.known[slot]

        call = AtenCall(self.space, name, self._dtype(operation), value)
        args, kwargs = renamed((args, kwargs), self.symbols.__getitem__)
        found = RULES[name](call, *args, **kwargs)
        if found is NotImplemented:
            raise UnsupportedError(f"there is no rule for this call of {func}")
        while self.space.violations:
            self.errors.append(f"{func} fails for some trajectory")
            self.fault = where(self.space.violations.pop(), len(self.errors), self.fault)
        types = [self.layouts[x] for x in slots_in(results)]
        return [
            _expanded(call.cast(x, dtype), shape)
            for x, (shape, dtype, _) in zip(_listed(found), types, strict=True)
        ]

    def _evaluate(self, operation: Operation) -> None:
        func, args, kwargs, results = operation[:4]
        args, kwargs = renamed((args, kwargs), self.known.__getitem__)
        self.known.update(zip(slots_in(results), _listed(func(*args, **kwargs)), strict=True))
        self.prelude.append(operation)

    def _note_history(self, operation: Operation, made: list[Node]) -> None:
        history = 1 << len(self.made)
        self.made.append(made)
        for x in operation.reads:
            history |= self.history.get(self._base(x), 0)
        cut = (
            operation.func is aten.detach.default or operation.func.overloadpacket.__name__ in FILLS
        )
        for slot in slots_in(operation.results):
            for x in operation.reads:
                if _memory(self.symbols[x]) == _memory(self.symbols[slot]):
                    self.bases[slot] = self._base(x)
            if self.layouts[slot].dtype.is_floating_point and not cut:
                self.history[self._base(slot)] = history

    def _bystanders(self, slot: Slot) -> tuple[Node, ...]:
        history = self.history.get(self._base(slot), 0)
        return tuple(x for k, nodes in enumerate(self.made) if history >> k & 1 for x in nodes)

    def _base(self, slot: Slot) -> Slot:
        return self.bases.get(slot, slot)

    def _is_known(self, slot: Slot) -> bool:
        return slot in self.known and self._base(slot) not in self.written

    def _is_scalar(self, slot: Slot) -> bool:
        return len(self.symbols[slot].ids.unique()) == 1

    def _batched(self, slot: Slot) -> bool:
        return self.layouts[slot].shape[:1] == (self.space.rows,)

    def _size(self, slot: Slot) -> int:
        return self.layouts[slot].shape.numel()

    def _dtype(self, operation: Operation) -> torch.dtype:
        return self.layouts[next(slots_in(operation.results))].dtype


def _expanded(x: Symbols, shape: torch.Size) -> Symbols:
    return x.moved(lambda ids: ids.expand(shape).contiguous())


def _listed(results: Any) -> list[Any]:
    return [results] if isinstance(results, Tensor | Symbols) else list(results)


def _memory(x: Symbols) -> int:
    return x.ids.untyped_storage().data_ptr()
