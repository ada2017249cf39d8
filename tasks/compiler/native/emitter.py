"""Write a graph as a C function that does one step for one tile of rows.

Its macros make it SIMD code after lanes.h, and CUDA after threads.h.
Only numbers and the fixed texts of this package enter the source.
"""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import groupby
from typing import NamedTuple

import torch

from .graph import Loop, Node, ancestors
from .operations import OPERATIONS
from .schedule import Edge, Item, Pass, Write, allocated, distinct, made_by, scheduled

TYPES = {
    torch.float32: "f32",
    torch.float64: "f64",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.bool: "mask",
}
PARAMETERS = "const Port *restrict port, long t, long tile, char *restrict work"
FALLBACK = "fallback"
"""The port that holds the function that a CPU calls in place of the stores, if any row is in doubt.
The step then returns 1."""
# Fewer moves than this are written out, and more go into a table.
FEWEST_IN_A_TABLE = 5
# A compiler's time grows faster than a function's length, so a long step is cut into parts.
LONGEST_PART = 300


class SystemType(NamedTuple):
    """matrices.c is compiled once for each."""

    dtype: torch.dtype
    factors: str
    size: int

    @property
    def name(self) -> str:
        return f"{self.factors}{self.size}_{TYPES[self.dtype]}"


class CSource(NamedTuple):
    text: str
    ports: tuple[str, ...]
    """The names of the ports and shared buffers, in the order in which the function takes them."""
    read: frozenset[str]
    workspace: int
    """The bytes that each lane needs for arrays."""
    floats: frozenset[torch.dtype]
    systems: frozenset[SystemType]
    straight: bool
    """Whether it is mostly a long line of scalars."""


class Ahead(NamedTuple):
    """Fetch all that a port holds this many steps from the present one."""

    port: str
    steps: int


def emit(
    stores: dict[str, Node],
    ahead: Ahead | None = None,
    doubt: Node | None = None,
    records: Collection[str] = (),
) -> CSource:
    """All loads come before any store, so a port can be both read and written.

    The `records` are ports that no other overlaps, and whose entries lie side by side. A loop
    writes its history straight into one.
    """
    roots = distinct([*stores.values(), *([doubt] if doubt else [])])
    nodes = ancestors(roots)
    # Numbers, and arrays that are only read entry by entry, need no copy of their own.
    copied = {*roots, *(y for x in nodes for y in _by_address(x))}
    in_place = {
        x for x in nodes if x.op == "literal" or (x.op in ("load", "shared") and x.size > 1)
    }
    stores, uses = dict(zip(stores, roots, strict=False)), Counter(roots)
    uses.update(y for x in nodes for y in x.args)
    uses.update(x.detail.next for x in nodes if x.op == "carry")
    histories = {
        x: port
        for port, x in stores.items()
        if port in records and x.op == "history" and uses[x] == 1 and x.dtype != torch.bool
    }
    emitter = _Emitter(scheduled(nodes, in_place - copied), roots, records, histories)
    stores = {port: x for port, x in stores.items() if x not in histories}
    return emitter.source(stores, ahead, doubt and roots[-1])


def _by_address(x: Node) -> Sequence[Node]:
    """The arguments that a routine reads from memory."""
    if x.op == "route":
        pairs = zip(x.args, x.detail, strict=True)
        return [y for y, moves in pairs if len(moves) >= FEWEST_IN_A_TABLE]
    return x.args if x.op in ("dense", "factor", "solve") else ()


def _parts(items: Sequence[Item]) -> list[int]:
    """The function that each item is in, and last the one that stores. 0 is the step itself."""
    if len(items) <= 3 * LONGEST_PART and not any(isinstance(x, Edge) for x in items):
        return [0] * (len(items) + 1)
    parts, part, length = [], 1, 0
    for x in items:
        length += 1
        if isinstance(x, Edge) or length > LONGEST_PART:
            part, length = part + 1, 0
        parts.append(0 if isinstance(x, Edge) else part)
    return [*parts, 0]


class _Emitter:
    def __init__(
        self,
        items: list[Item],
        roots: Sequence[Node],
        records: Collection[str],
        histories: dict[Node, str],
    ) -> None:
        items = [x for x in items if not (isinstance(x, Node) and x in histories)]
        self.items, self.parts = items, _parts(items)
        self.records, self.histories = records, histories
        self.offsets, self.workspace = allocated(items, self.parts, roots)
        self.lines: list[str] = []
        self.names: dict[Node, str] = {}
        """The variables of the function that is being written."""
        self.ports: dict[str, int] = {}
        self.systems: set[SystemType] = set()

    def source(self, stores: dict[str, Node], ahead: Ahead | None, doubt: Node | None) -> CSource:
        functions, main, loops = [], [], list[Loop]()
        for part, group in groupby(zip(self.parts, self.items, strict=False), lambda x: x[0]):
            self.lines, self.names = [], {}
            for _, item in group:
                self._item(item, loops)
            if part:
                head = f"APART void part{part}({PARAMETERS}, Ahead *ahead, long k)"
                functions.append(_function(head, self.lines))
                self.lines = [f"part{part}(port, t, tile, work, ahead, {'k' if loops else 0});"]
                self.names = {}
            main += self.lines
        if doubt:
            main.append(f"FALL_BACK_IF({self._entry(doubt)}, {self._port(FALLBACK)});")
        read = frozenset(self.ports) - {*self.histories.values()}
        for port, x in stores.items():
            place, value = f"{self._port(port)}, i", self._entry(x)
            store = f"AT({TYPES[x.dtype]}, {place}) = {value}"
            store = f"STORE_MASK({place}, {value})" if x.dtype == torch.bool else store
            main.append(f"if ({self._port(port)}.data) EACH({x.size}) {store};")
        fetched = f"AHEAD({self._port(ahead.port)}, {ahead.steps})" if ahead else "{0}"
        main.insert(0, f"Ahead ahead[] = {{{fetched}}};")
        text = "".join(
            [*functions, _function(f"EXPORT int step({PARAMETERS})", [*main, "return 0;"])]
        )
        types = {x.dtype for item in self.items for x in made_by(item)}
        floats = frozenset(x for x in types if x.is_floating_point)
        straight = bool(functions) and 50 * sum(isinstance(x, Pass) for x in self.items) < len(
            self.items
        )
        systems = frozenset(self.systems)
        return CSource(text, tuple(self.ports), read, self.workspace, floats, systems, straight)

    def _item(self, item: Item, loops: list[Loop]) -> None:
        if isinstance(item, Node):
            self._node(item)
        elif isinstance(item, Pass):
            self._pass(item)
        elif isinstance(item, Write) and item.target in self.histories:
            port, x = self._port(self.histories[item.target]), item.source
            self.lines.append(
                f"if ({port}.data) {_in_record(port, x, f'own[i] = {self._entry(x)}')}"
            )
        elif isinstance(item, Write):
            target, source = item
            place = "i" if target.op == "carry" else f"k * {source.size} + i"
            self._each(source.size, f"{self._array(target)}[{place}] = {self._entry(source)};")
        elif item.opens:
            loops.append(item.loop)
            count = item.loop.count
            span = f"k = {count}; k--;" if item.loop.backwards else f"k = 0; k < {count}; k++"
            self.lines.append(f"for (long {span}) {{")
        else:
            loops.pop()
            self.lines.append("}")

    def _each(self, size: int, statement: str) -> None:
        self.lines.append(
            f"EACH({size}) {statement}" if size > 1 else statement.replace("i]", "0]")
        )

    def _port(self, name: str) -> str:
        return f"port[{self.ports.setdefault(name, len(self.ports))}]"

    def _array(self, x: Node) -> str:
        return f"ARRAY({TYPES[x.dtype]}, {self.offsets[x]})"

    def _entry(self, x: Node, index: object = "i") -> str:
        if x in self.names:
            return self.names[x]
        if x in self.offsets:
            return f"ENTRY({TYPES[x.dtype]}, {self.offsets[x]}, {index if x.size > 1 else 0})"
        return self._value(x, [], index)

    def _address(self, x: Node) -> str:
        return f"&{self.names[x]}" if x in self.names else self._array(x)

    def _value(self, x: Node, args: list[str], index: object = "i") -> str:
        kind, i = TYPES[x.dtype], index if x.size > 1 else 0
        if x.op == "literal":
            return f"SPLAT({kind}, {_number(x.detail)})"
        if x.op == "load":
            place = f"{self._port(x.detail)}, {i}"
            return f"LOAD_MASK({place})" if x.dtype == torch.bool else f"AT({kind}, {place})"
        if x.op in ("shared", "lookup"):
            buffer, start = self._port(x.detail.buffer), x.detail.start
            sign = "-" if x.dtype == torch.bool else ""
            if x.op == "lookup":
                return f"{sign}lookup_{kind}(SHARED({kind}, {buffer}) + {start}, {args[0]})"
            return f"SPLAT({kind}, {sign}SHARED({kind}, {buffer})[{start} + {i}])"
        if x.op == "slice":
            return self._entry(x.args[0], f"k * {x.size} + {i}")
        if x.op in ("carry", "final"):
            return args[0]
        if x.op in ("add", "sum", "sub", "mul", "neg") and kind in ("i32", "i64"):
            args = [f"WRAPPING({y})" for y in args]
        return OPERATIONS[x.op].code.format(*args, t=kind)

    def _pass(self, fused: Pass) -> None:
        self.lines.append(f"EACH({fused.size}) {{")
        local: dict[Node, str] = {}
        for x in fused.nodes:
            value = self._value(x, [local.get(y) or self._entry(y) for y in x.args])
            local[x] = f"e{len(local)}"
            kept = f"{self._entry(x)} = " if x in self.offsets else ""
            self.lines.append(f"    {TYPES[x.dtype]} {local[x]} = {kept}{value};")
        self.lines.append("}")

    def _node(self, x: Node) -> None:
        kind = TYPES[x.dtype]
        if x.op == "history":
            return
        if x.op == "slice" and x.size > 1 and self._is_record(whole := x.args[0]):
            self.lines.append(_in_record(self._port(whole.detail), x, f"{self._entry(x)} = own[i]"))
            return
        if x.op == "route" and x.size == len(x.args) == len(x.detail[0]) == 1:
            value = self._entry(x.args[0], x.detail[0][0][0])
        elif x.op in ("route", "dense", "factor", "solve", "sincos"):
            if x not in self.offsets:
                self.lines.append(f"{kind} {self._named(x)};")
            (self._route if x.op == "route" else self._routine)(x)
            return
        else:
            value = self._value(x, [self._entry(y) for y in x.args])
        if x.size > 1:
            self.lines.append(f"EACH({x.size}) {self._entry(x)} = {value};")
        else:
            kept = f"{self._entry(x)} = " if x in self.offsets else ""
            self.lines.append(f"{kind} {self._named(x)} = {kept}{value};")

    def _is_record(self, x: Node) -> bool:
        return x.op == "load" and x.detail in self.records and x.dtype != torch.bool

    def _named(self, x: Node) -> str:
        return self.names.setdefault(x, f"v{len(self.names)}")

    def _routine(self, x: Node) -> None:
        kind = TYPES[x.dtype]
        if x.op == "sincos":
            self.lines.append(f"sincos_{kind}({self._entry(*x.args)}, {self._array(x)});")
            return
        arrays = ", ".join(map(self._address, (*x.args[x.op == "solve" :], x)))
        if x.op == "dense":
            buffer, start, *shape = x.detail
            matrix = f"SHARED({kind}, {self._port(buffer)}) + {start}, {', '.join(map(str, shape))}"
            self.lines.append(f"dense_{kind}({matrix}, {arrays}, ahead);")
        elif x.op == "factor":
            self.lines.append(f"factor_{self._system(x.dtype, 'lu', x.detail)}({arrays});")
        else:
            factors, transposed = x.detail
            name = self._system(x.dtype, factors, x.size)
            self.lines.append(f"solve_{name}({transposed:d}, {arrays});")

    def _system(self, dtype: torch.dtype, factors: str, size: int) -> str:
        self.systems.add(system := SystemType(dtype, factors, size))
        return system.name

    def _route(self, x: Node) -> None:
        kind, targets = TYPES[x.dtype], [target for moves in x.detail for _, target in moves]
        adds = len(targets) > len(set(targets))
        if adds or len(targets) < x.size:
            clear = f"clear_{kind}({self._address(x)}, {x.size});"
            self.lines.append(clear if x.size > 1 else f"{self._entry(x)} = SPLAT({kind}, 0);")
        sign, routine = ("+=", "add") if adds else ("=", "copy")
        for y, moves in zip(x.args, x.detail, strict=True):
            if len(moves) < FEWEST_IN_A_TABLE:
                self.lines += [f"{self._entry(x, b)} {sign} {self._entry(y, a)};" for a, b in moves]
            else:
                table = f"{len(moves)}, MOVES({', '.join(f'{a}, {b}' for a, b in moves)})"
                arrays = f"{self._address(x)}, {self._address(y)}"
                self.lines.append(f"{routine}_{kind}({arrays}, {table});")


def _in_record(port: str, x: Node, statement: str) -> str:
    """For each entry of `own`, which is this iteration's part of a history of such nodes."""
    kind = TYPES[x.dtype]
    return f"{{ {kind} *own = &AT({kind}, {port}, k * {x.size}); EACH({x.size}) {statement}; }}"


def _function(head: str, lines: Sequence[str]) -> str:
    return "\n    ".join([f"{head} {{", *lines]) + "\n}\n"


def _number(value: float) -> str:
    if isinstance(value, bool):
        return "-1" if value else "0"
    if isinstance(value, int):
        return f"{value % 2**64}ULL"
    if math.isfinite(value):
        return repr(value)
    return "NOT_A_NUMBER" if math.isnan(value) else "-" * (value < 0) + "UNBOUNDED"
