"""From a program on a batch to a graph for one row."""

from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import reduce
from operator import or_
from typing import Any

import torch
from torch import Tensor

from ...core.declining import Attempt
from ...core.torch_private import writes_in_place
from ...spec.errors import UnsupportedError
from ..program import (
    Operation,
    Program,
    Slot,
    TensorType,
    aten,
    renamed,
    slots_in,
)
from . import elementwise, indexing, matrices, reductions
from .calls import AtenCall, Rule
from .emitter import TYPES
from .graph import (
    WEIGHTS,
    Loop,
    Node,
    ancestors,
    carry,
    joined,
    literal,
    load,
    result,
    sliced,
    where,
    zeros,
)
from .lowered import Lowered
from .repeats import Repeat, rolled
from .symbolic import SharedTable, Space, Symbols

# A tensor of symbols takes 8 bytes for each entry, and several copies are made.
MOST_SYMBOLS = 2**24
# A loop that cannot stay one is written out, unless the program has more operations than this.
MOST_UNROLLED = 8000

RULES: dict[str, Rule] = elementwise.RULES | indexing.RULES | matrices.RULES | reductions.RULES
BROADCASTING = {*elementwise.RULES, "bmm", "cat", "linalg_cross", "mm", "stack", "sum"}
SIMPLER = "Write it with arithmetic, sums, products and indexing, which compile"
ADVICE = {
    **dict.fromkeys(
        ["linalg_pinv", "linalg_lstsq", "linalg_qr", "triangular_solve"],
        "Use `torch.linalg.solve`, `cholesky` or `solve_triangular`, which compile",
    ),
    **dict.fromkeys(
        ["_linalg_eigh", "_linalg_svd", "linalg_matrix_exp"],
        "Use a closed form, such as Rodrigues' for a rotation, or a fixed number of iterations",
    ),
    **dict.fromkeys(["topk", "median", "kthvalue"], "Use `sort`, `min` or `max`, which compile"),
}
FILLS = {"zeros_like": 0, "new_zeros": 0, "ones_like": 1, "new_ones": 1}
MOVES = frozenset(
    "alias cat clone diagonal expand flip permute repeat reshape roll select slice split "  # noqa: SIM905
    "split_with_sizes squeeze stack t transpose unbind unfold unsafe_split unsqueeze "
    "unsafe_split_with_sizes squeeze_ unsqueeze_ t_ transpose_".split()
)
"""The operations that only move entries, and so run on symbols as they are."""


def lower(
    program: Program, rows: int, weights: int, constants: Sequence[Tensor], learned: Collection[int]
) -> Lowered:
    """The program's arguments are its inputs, then that many weights, and then the constants.

    Inputs and outputs whose first dimension is `rows` hold one row for each lane. Raises
    `UnsupportedError` for a program that has no such graph.
    """
    program = program.between(program.arguments, program.outputs)
    edge = len(program.arguments) - len(constants)
    if unknown := {program.layouts[x].dtype for x in program.arguments[:edge]} - TYPES.keys():
        raise UnsupportedError(f"it computes in {unknown.pop()}. Use float32 or float64")
    # A policy's layers look alike, but each is contracted with its own weights.
    if not weights:
        items, looped = rolled(program, dict(zip(program.arguments[edge:], constants, strict=True)))
        if any(isinstance(x, Repeat) for x in items):
            # A body may need to know what only the iteration knows, such as an index.
            with Attempt() if len(program.operations) <= MOST_UNROLLED else nullcontext():
                return _Lowering(looped, rows, weights, constants).run(items, learned)
    return _Lowering(program, rows, weights, constants).run(program.operations, learned)


class _Lowering:
    def __init__(self, program: Program, rows: int, weights: int, constants: Sequence[Tensor]):
        self.program, self.layouts, self.space = program, program.layouts, Space(rows)
        self.symbols = _OnFirstUse(self._table)
        self.bases: dict[Slot, Slot] = {}
        """The tensor of which each view is a view."""
        self.history: dict[Slot, int] = {}
        """By base: a bit for each entry of `made` through which its gradient flows."""
        self.made: list[list[Node]] = []
        self.viewed, self.written = set[Slot](), set[Slot]()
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
        self.equal: list[list[Slot]] = []
        self.loop: Loop | None = None

    def run(self, items: Sequence[Operation | Repeat], learned: Collection[int]) -> Lowered:
        program, space = self.program, self.space
        self._all(items, {*slots_in(program.outputs)})
        slots = slots_in(program.outputs)
        outputs = tuple(
            space.output(self.symbols[x], self._batched(x)) if self._size(x) else None
            for x in slots
        )
        tables = [table for tables in space.buffers.values() for table in tables]
        tables += [column.table for column in space.columns.values()]
        wanted = [*(Slot(table.name) for table in tables), *self.indices]
        read = {*wanted, *(x for operation in self.prelude for x in operation.reads)}
        prelude = replace(program, operations=tuple(self.prelude))
        prelude = prelude.between([x for x in self.constants if x in read], wanted)
        for x in ancestors(filter(None, outputs)):
            if x.op == "unavailable":
                raise x.detail.unsupported(
                    "it cannot read the factors of", "Use `lu_solve` on them"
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
            self.constants,
            self.equal,
            prelude.following(self.constants[k] for k in learned),
        )

    def _all(self, items: Sequence[Operation | Repeat], kept: Collection[Slot]) -> None:
        """Symbols take much memory, so the items' own are dropped after their last use."""
        last = {x: item for item in items for x in item.reads}
        own = {x for item in items if isinstance(item, Operation) for x in item.makes}
        for item in items:
            if isinstance(item, Repeat):
                self._repeat(item)
            else:
                self._lower(item)
            for slot in item.reads:
                # A later loop may write into a tensor through one of its views.
                viewed = self.program.mutates and slot in self.viewed
                if last[slot] is item and slot in own and slot not in kept and not viewed:
                    self.symbols.pop(slot, None)

    def _repeat(self, repeat: Repeat) -> None:
        """Lower the body once, on nodes that stand for the values of any iteration."""
        space, outer = self.space, self.loop
        self.loop = loop = Loop(repeat.count, outer)
        self.equal += repeat.equal
        buffers = dict.fromkeys(map(self._base, repeat.buffers))
        self.written.update(buffers)
        wiring = repeat.carries | {x: (x, x) for x in buffers}
        carries = {}
        for slot, (first, _) in wiring.items():
            places = space.places(self.symbols[first])
            carries[slot] = carry(loop, space.gathered(self.symbols[first], places)), places
            self._define(slot, *carries[slot], [first])
        for slot, sources in repeat.slices.items():
            places = space.places(self.symbols[sources[0]])
            whole = joined([space.gathered(self.symbols[x], places) for x in sources])
            self._define(slot, sliced(loop, whole), places, sources)
        self.fault = fault = carry(loop, self.fault)

        self._all(repeat.body, {*repeat.results, *(following for _, following in wiring.values())})

        self.loop, fault.detail.next = outer, self.fault
        # A result that is read afterwards is carried too, though no iteration reads it.
        ends = {wiring[slot][1]: x for slot, x in carries.items()}
        for slot in (x for x in repeat.results if x not in ends):
            places = space.places(self.symbols[slot])
            unread = zeros(space.gathered(self.symbols[slot], places))
            carries[slot] = ends[slot] = carry(loop, unread), places
        for slot, (node, places) in carries.items():
            following = wiring[slot][1] if slot in wiring else slot
            node.detail.next = space.gathered(self.symbols[following], places)
            node.detail.bystanders = self._bystanders(following)
        self.fault = fault.args[0] if self.fault is fault else result("final", fault)
        for slot, uses in (repeat.results | {x: {loop.count - 1: x} for x in buffers}).items():
            (node, places), shape = ends[slot], self.layouts[slot].shape
            node = result("final" if min(uses) == loop.count - 1 else "history", node)
            found = space.scattered(node, places, shape)
            self.made.append([node])
            for k, name in uses.items():
                self._assign(name, found[k - loop.count], slot in buffers)
                self.history[name] = 1 << len(self.made) - 1

    def _define(self, slot: Slot, node: Node, places: Tensor, sources: Sequence[Slot]) -> None:
        (found,) = self.space.scattered(node, places, self.layouts[slot].shape)
        self.history[slot] = reduce(or_, (self.history.get(self._base(x), 0) for x in sources))
        self._assign(slot, found, slot in sources)

    def _assign(self, slot: Slot, found: Symbols, in_place: bool) -> None:
        """Writing `in_place` reaches the tensor's views too."""
        if in_place:
            self.symbols[slot].ids.copy_(found.ids)
        else:
            self.symbols[slot] = found
            self.known.pop(slot, None)
            self.bases.pop(slot, None)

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

    def _table(self, slot: Slot) -> Symbols:
        x = self.known[slot]
        return self.space.shared(SharedTable(slot, x.dtype, x.numel()), x.shape)

    def _lower(self, operation: Operation) -> None:
        func, args, kwargs, results = operation
        name = func.overloadpacket.__name__
        for shape, dtype, _ in map(self.layouts.__getitem__, operation.reads + operation.makes):
            if dtype not in TYPES:
                raise operation.unsupported(f"it has no type {dtype} for", "Use float32 or float64")
            if shape.numel() > MOST_SYMBOLS:
                problem = f"it cannot hold the {shape.numel():,} entries of"
                raise operation.unsupported(problem, "Use a smaller table, or a smaller `block`")
        if name in FILLS:
            shape, dtype, _ = self.layouts[results]
            operation = Operation(
                aten.full.default, [shape, FILLS[name]], {"dtype": dtype}, results
            )
        reads, slots = operation.reads, operation.makes
        writes = writes_in_place(func)
        fixed = not writes and all(map(self._is_known, reads))
        if fixed:
            self._evaluate(operation)

        made: list[Node] = []
        if slots and not any(map(self._size, slots)):
            types = [self.layouts[x] for x in slots]
            found = [Symbols(torch.zeros(x.shape, dtype=torch.int64), x.dtype) for x in types]
        elif name in MOVES and all(self.layouts[x].dtype == self._dtype(operation) for x in reads):
            ids = func(*renamed(args, lambda x: self.symbols[x].ids), **kwargs)
            found = [Symbols(x, self._dtype(operation)) for x in _listed(ids)]
        elif fixed and not reads and len(self.known[slots[0]].unique()) <= 2:
            found = [self.space.numbers(self.known[slots[0]])]
        elif fixed and not (name in BROADCASTING and self._alike_in_rows(operation)):
            return
        else:
            found = self._by_rule(operation, name.removesuffix("_") if writes else name)
            made = self.space.nodes(found[0]) if found else []
        if writes and name not in MOVES:
            target = self.symbols[args[0]]
            target.ids.copy_(found[0].ids.clone())
            self.written.add(self._base(args[0]))
            found = [target]
        self.symbols.update(zip(slots, found, strict=False))
        self._note_history(operation, made)

    def _by_rule(self, operation: Operation, name: str) -> list[Symbols]:
        _, args, kwargs, _ = operation
        if name not in RULES or "out" in kwargs:
            raise operation.unsupported("it has no rule for", ADVICE.get(name, SIMPLER))
        slots = {id(self.symbols[x]): x for x in operation.reads}

        def value(x: Symbols) -> Tensor | None:
            if not self._is_known(slot := slots[id(x)]):
                return None
            self.indices[slot] = self.known[slot]
            return self.known[slot]

        def constant(x: Tensor) -> Symbols:
            self.layouts[slot := Slot(f"made {len(self.prelude)}")] = TensorType(
                x.shape, x.dtype, x.device
            )
            self._evaluate(Operation(aten.clone.default, [x], {}, slot))
            return self.symbols[slot]

        call = AtenCall(self.space, operation, name, self._dtype(operation), value, constant)
        args, kwargs = renamed((args, kwargs), self.symbols.__getitem__)
        with Attempt() as attempt:
            found = RULES[name](call, *args, **kwargs)
        if attempt.failure:
            raise operation.unsupported(f"{attempt.failure}, in", "Let each row read only itself")
        if found is NotImplemented:
            raise operation.unsupported(
                "it has no rule for these arguments of", ADVICE.get(name, SIMPLER)
            )
        while self.space.violations:
            self.errors.append(str(operation.unsupported("for some trajectory it cannot compute")))
            self.fault = where(self.space.violations.pop(), len(self.errors), self.fault)
        types = [self.layouts[x] for x in operation.makes]
        return [
            _expanded(call.cast(x, dtype), shape)
            for x, (shape, dtype, _) in zip(_listed(found), types, strict=True)
        ]

    def _evaluate(self, operation: Operation) -> None:
        args, kwargs = renamed((operation.args, operation.kwargs), self.known.__getitem__)
        found = operation.func(*args, **kwargs)
        self.known.update(
            zip(operation.makes, _listed(found if operation.makes else []), strict=True)
        )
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
                    self.viewed.add(self._base(x))
            if self.layouts[slot].dtype.is_floating_point and not cut:
                self.history[self._base(slot)] = history

    def _bystanders(self, slot: Slot) -> tuple[Node, ...]:
        history = self.history.get(self._base(slot), 0)
        return tuple(x for k, nodes in enumerate(self.made) if history >> k & 1 for x in nodes)

    def _base(self, slot: Slot) -> Slot:
        return self.bases.get(slot, slot)

    def _is_known(self, slot: Slot) -> bool:
        return slot in self.known and self._base(slot) not in self.written

    def _alike_in_rows(self, operation: Operation) -> bool:
        """Whether it works on single numbers, or on what was expanded to the rows. As a table, its
        result would give each row entries of its own."""
        counts = {x: len(self.symbols[x].ids.unique()) for x in operation.reads}
        expanded = any(n * self.space.rows <= self._size(x) for x, n in counts.items())
        return {*counts.values()} == {1} or (expanded and self.space.rows > 1)

    def _batched(self, slot: Slot) -> bool:
        return self.layouts[slot].shape[:1] == (self.space.rows,)

    def _size(self, slot: Slot) -> int:
        return self.layouts[slot].shape.numel()

    def _dtype(self, operation: Operation) -> torch.dtype:
        return self.layouts[(operation.makes or operation.reads)[0]].dtype


class _OnFirstUse(dict[Slot, Symbols]):
    """A constant gets its symbols only when it is read, and a loop reads few of its constants."""

    def __init__(self, make: Callable[[Slot], Symbols]) -> None:
        self.make = make

    def __missing__(self, slot: Slot) -> Symbols:
        return self.setdefault(slot, self.make(slot))


def _expanded(x: Symbols, shape: torch.Size) -> Symbols:
    return x.moved(lambda ids: ids.expand(shape).contiguous())


def _listed(results: Any) -> list[Any]:
    return [results] if isinstance(results, Tensor | Symbols) else list(results)


def _memory(x: Symbols) -> int:
    return x.ids.untyped_storage().data_ptr()
