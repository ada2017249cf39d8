"""Find the loops that a recording has unrolled, such as a simulator's substeps.

Runs of like operations are only candidates. One becomes a `Repeat` if every read of every
iteration follows the same wiring, so a `Repeat` computes what the operations did.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...core.torch_private import writes_in_place
from ..program import Operation, Program, Slot, aten, renamed, slots_in

# The operations that a loop must save. One whose iterations read or leave tensors of their own is
# often over links or joints, and runs faster when written out.
FEWEST_SAVED, FEWEST_SAVED_WITH_SLICES = 48, 400
# A larger constant that differs between iterations is a layer's matrix, not a substep's number.
LARGEST_SLICED_CONSTANT = 64
# This many operations in a row mark a place in a loop's body.
CONTEXT = 8
MOST_CANDIDATES = 8
SELECT = aten.select.int


@dataclass
class Repeat:
    """`body` is the first iteration. It reads some slots that only the `Repeat` defines."""

    count: int
    body: list["Operation | Repeat"]
    carries: dict[Slot, tuple[Slot, Slot]]
    """Each has its first value, and then that of a result of the iteration before."""
    slices: dict[Slot, list[Slot]]
    """Each has another value from outside in each iteration."""
    results: dict[Slot, dict[int, Slot]]
    """The names by which later operations read a result of the body, by iteration."""
    buffers: list[Slot]
    """The tensors from outside whose memory the body writes into."""
    equal: list[list[Slot]]
    """Constants for all of which the body reads the first."""
    reads: list[Slot]


def rolled(program: Program, constants: Mapping[Slot, Tensor]) -> tuple[list[Any], Program]:
    """The operations and `Repeat`s, and a program that has their outputs and layouts."""
    # A tensor keeps one name however often it is overwritten.
    names: dict[Slot, Slot] = {}
    operations = []
    for x in program.operations:
        operations.append(x := _renamed(x, names) if names else x)
        if _overwrites(x):
            names[x.results] = x.args[0]
    outputs = tuple(renamed(program.outputs, lambda x: names.get(x, x)))
    program = replace(program, outputs=outputs, layouts=dict(program.layouts))
    return _RepeatFinder(
        operations, set(slots_in(outputs)), program.layouts, constants
    ).items(), program


def _overwrites(x: Operation) -> bool:
    writes = writes_in_place(x.func) and isinstance(x.results, Slot)
    return writes and torch.Tag.inplace_view not in x.func.tags


def _renamed(x: Operation, names: Mapping[Slot, Slot]) -> Operation:
    args, kwargs = renamed((x.args, x.kwargs), lambda slot: names.get(slot, slot))
    return replace(x, args=args, kwargs=kwargs)


class _RepeatFinder:
    def __init__(
        self,
        operations: Sequence[Operation],
        outputs: Collection[Slot],
        layouts: dict[Slot, Any],
        constants: Mapping[Slot, Tensor],
    ) -> None:
        self.operations, self.layouts, self.constants = operations, layouts, constants
        self.reads = [x.reads for x in operations]
        self.made = [x.makes for x in operations]
        self.places = {x: (k, j) for k, made in enumerate(self.made) for j, x in enumerate(made)}
        self.last = {x: k for k, reads in enumerate(self.reads) for x in reads}
        self.last |= dict.fromkeys(outputs, len(operations))
        self.roots: dict[Slot, Slot] = {}
        """The tensor whose memory each view may share."""
        self.writes: dict[int, Slot] = {}
        for k, x in enumerate(operations):
            if writes_in_place(x.func):
                self.writes[k] = self._root(self.reads[k][0])
            if x.func.is_view or k in self.writes:
                self.roots |= dict.fromkeys(self.made[k], self._root(self.reads[k][0]))
        kinds: dict[object, int] = {}
        self.kinds = np.array([kinds.setdefault(self._kind(x), len(kinds)) for x in operations])
        changes = [0] * (len(operations) + 2)
        for slot in self.places.keys() & self.last.keys():
            changes[self._position(slot) + 1] += (size := layouts[slot].shape.numel())
            changes[self.last[slot] + 1] -= size
        self.live = np.cumsum(changes)
        """The entries that pass from earlier operations to each one or later ones."""

    def items(self, first: int = 0, stop: int | None = None) -> list[Any]:
        stop = len(self.operations) if stop is None else stop
        for start, period, count in self._candidates(first, stop):
            if found := self._repeat(start, period, count):
                return [
                    *self.items(first, start),
                    *found,
                    *self.items(start + period * count, stop),
                ]
        return list(self.operations[first:stop])

    def _kind(self, x: Operation) -> object:
        """All but which tensors it reads. `select` may pick another entry in each iteration."""
        args = x.args[:2] if x.func is SELECT else x.args
        return id(x.func), self._described(args), self._described(x.kwargs.items())

    def _described(self, parts: Iterable[Any]) -> object:
        """Other numbers than integers go by their text, since 1, 1.0 and True are equal."""
        found = list[object]()
        for x in parts:
            if type(x) is Slot:
                found.append(self.layouts[x])
            elif type(x) is int:
                found.append(x)
            else:
                found.append(self._described(x) if isinstance(x, (list, tuple)) else repr(x))
        return tuple(found)

    def _root(self, x: Slot) -> Slot:
        return self.roots.get(x, x)

    def _position(self, x: Slot) -> int:
        return self.places.get(x, (-1, 0))[0]

    def _candidates(self, first: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """A start, a period and a count. Those that would save most come first."""
        kinds = self.kinds[first:stop]
        if len(kinds) <= FEWEST_SAVED:
            return
        runs = [(*_longest_run(kinds[:-p] == kinds[p:]), p) for p in _periods(kinds)]
        runs.sort(key=lambda run: (-(run[1] // run[2] * run[2]), run[2]))
        for start, length, period in runs[:MOST_CANDIDATES]:
            start, end = first + start, first + start + length + period
            # The body may begin anywhere in the run, and the first or last iterations may differ.
            phases = np.argsort(self.live[start + period :][:period], kind="stable")
            spans = [(int(k), 0, 0) for k in phases[phases <= length % period][:2]]
            spans += [
                (int(k), head, tail) for k in phases[:2] for head in (0, 1) for tail in (0, 1)
            ]
            for phase, head, tail in dict.fromkeys(spans):
                begin = start + phase + head * period
                count = (end - begin) // period - tail
                if (count - 1) * period >= FEWEST_SAVED:
                    yield begin, period, count

    def _repeat(self, start: int, period: int, count: int) -> list[Any] | None:
        """The `select`s that differ between iterations, and then the loop."""
        stop = start + period * count
        loop, lifted = Repeat(count, [], {}, {}, {}, [], [], []), list[int]()
        names: dict[Slot, Slot] = {}
        for k in range(start, start + period):
            x, copies = self.operations[k], range(k, stop, period)
            if x.func is SELECT and len({self.operations[j].args[2] for j in copies}) > 1:
                if any(self._position(self.reads[j][0]) >= start for j in copies):
                    return None
                lifted += copies
                names[x.results] = self._fresh(x.results, f"picked at {start}")
                loop.slices[names[x.results]] = [self.made[j][0] for j in copies]
                continue
            columns = zip(*[self.reads[j] for j in copies], strict=True)
            reads = [self._wired(loop, list(column), start, period) for column in columns]
            if None in reads:
                return None
            following = iter(reads)
            args, kwargs = renamed((x.args, x.kwargs), lambda _, rest=following: next(rest))  # type: ignore[misc]
            loop.body.append(_renamed(replace(x, args=args, kwargs=kwargs), names))
        loop.carries = {x: (a, names.get(b, b)) for x, (a, b) in loop.carries.items()}
        for k in sorted({*range(start, stop)} - {*lifted}):
            iteration, place = divmod(k - start, period)
            for x, own in zip(self.made[k], self.made[start + place], strict=True):
                if self.last.get(x, 0) >= stop:
                    loop.results.setdefault(own, {})[iteration] = x
        stacked = any(min(uses) < count - 1 for uses in loop.results.values())
        sliced = any(x[0] not in self.constants for x in loop.slices.values())
        if (stacked or sliced) and (count - 1) * period < FEWEST_SAVED_WITH_SLICES:
            return None
        if not self._writes_fit(loop, start, period):
            return None
        body: list[Any] = loop.body
        loop.reads = [x for item in body for x in item.reads] + loop.buffers
        loop.reads += slots_in([*loop.carries.values(), *loop.slices.values()])
        outputs = {*loop.results, *(following for _, following in loop.carries.values())}
        loop.body = _RepeatFinder(body, outputs, self.layouts, self.constants).items()
        return [*(self.operations[k] for k in lifted), loop]

    def _wired(self, loop: Repeat, column: list[Slot], start: int, period: int) -> Slot | None:
        """The slot that the body reads, in place of one for each iteration."""
        first, places = column[0], [self.places.get(x, (-1, 0)) for x in column]
        if max(places)[0] < start:
            if len(set(column)) == 1:
                return first
            values = [self.constants[x] for x in column if x in self.constants]
            if len(values) == len(column) and all(map(values[0].equal, values)):
                loop.equal.append(column)
                return first
            small = self.layouts[first].shape.numel() <= LARGEST_SLICED_CONSTANT
            if values and not (small and values[0].is_floating_point()):
                return None
            loop.slices[name := self._fresh(first, f"slice {len(loop.slices)} at {start}")] = column
            return name
        relative = [(k - start - period * i, j) for i, (k, j) in enumerate(places)]
        if len(set(relative)) == 1 and relative[0][0] >= 0:
            return first
        if len(set(relative[1:])) == 1 and -period <= relative[1][0] < 0 and relative[0][0] < 0:
            loop.carries[name := self._fresh(first, f"then {column[1]}")] = first, column[1]
            return name
        return None

    def _writes_fit(self, loop: Repeat, start: int, period: int) -> bool:
        """Whether no write reaches a tensor of which the loop would hold a copy."""
        stop, written = start + period * loop.count, set()
        copied = slots_in([*loop.carries.values(), *loop.slices.values()])
        left = [x for uses in loop.results.values() for x in uses.values()]
        roots = [self._root(x) for x in left]
        handed = self._handed_on(loop, start, period)
        for k in range(start, stop):
            iteration, overwrites = (
                (k - start) // period,
                k in self.writes and _overwrites(self.operations[k]),
            )
            if (root := self.writes.get(k)) is None or (overwrites and (iteration, root) in handed):
                continue
            if self._position(root) < start and overwrites:
                written.add(root)
            elif self._position(root) < start + iteration * period:
                return False
        if not written.isdisjoint([*map(self._root, copied), *roots]):
            return False
        later = {root for k, root in self.writes.items() if k >= stop}
        if any(
            y in later and (x != y or roots.count(y) > 1) for x, y in zip(left, roots, strict=True)
        ):
            return False
        shared = [x for x in self.last if self._root(x) in written] if written else []
        loop.buffers = [x for x in shared if self._position(x) < start <= self.last[x]]
        return True

    def _handed_on(self, loop: Repeat, start: int, period: int) -> set[tuple[int, Slot]]:
        """The tensors that an iteration gets as a carry, and that nothing else can see from then
        on. The iteration may as well write into a copy."""
        if not self.writes:
            return set()
        copied = Counter(map(self._root, slots_in([*loop.carries.values(), *loop.slices.values()])))
        seen_until: dict[Slot, int] = {}
        for x, k in self.last.items():
            seen_until[self._root(x)] = max(k, seen_until.get(self._root(x), 0))
        found = set[tuple[int, Slot]]()
        for first, following in loop.carries.values():
            if self.places.keys() >= {first, following} and copied[first] == copied[following] == 1:
                k, j = self.places[following]
                chain = [first, *(self.made[k + period * i][j] for i in range(loop.count - 1))]
                if all(
                    x not in self.roots and seen_until[x] < start + period * (i + 1)
                    for i, x in enumerate(chain)
                ):
                    found.update(enumerate(chain))
        return found

    def _fresh(self, like: Slot, role: str) -> Slot:
        self.layouts[slot := Slot(f"({like}, {role})")] = self.layouts[like]
        return slot


def _periods(kinds: NDArray[np.int64]) -> list[int]:
    """The distances at which the same few operations come again, and twice those."""
    contexts = zip(*(kinds[k:].tolist() for k in range(CONTEXT)), strict=False)
    seen: dict[tuple[int, ...], int] = {}
    found = set()
    for k, context in enumerate(contexts):
        found.add(k - seen.get(context, k))
        seen[context] = k
    return sorted(p for p in found | {2 * p for p in found} if 0 < 2 * p <= len(kinds))


def _longest_run(mask: NDArray[np.bool_]) -> tuple[int, int]:
    """Its start and its length."""
    edges = np.flatnonzero(np.r_[True, ~mask, True])
    k = int(np.diff(edges).argmax())
    return int(edges[k]), int(edges[k + 1] - edges[k] - 1)
