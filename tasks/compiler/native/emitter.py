"""Write a graph as one C function, which does one step for one tile of rows.

Only numbers and the fixed texts of this package enter the source.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from .graph import Node, ancestors
from .operations import OPERATIONS

TYPES = {
    torch.float32: "f32",
    torch.float64: "f64",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.bool: "mask",
}
SIGNATURE = "EXPORT void step(const Port *restrict port, long t, long tile, char *work)"
# Fewer moves than this are written out, and more go into a table.
FEWEST_IN_A_TABLE = 5


class CSource(NamedTuple):
    text: str
    ports: tuple[str, ...]
    """The names of the ports and shared buffers, in the order in which the function takes them."""
    read: frozenset[str]
    workspace: int
    """The bytes that each lane needs for arrays."""
    floats: frozenset[torch.dtype]


class Ahead(NamedTuple):
    """Fetch all that a port holds this many steps from the present one."""

    port: str
    steps: int


@dataclass
class _Loop:
    """Elementwise nodes of one size, which share a pass over their entries."""

    size: int
    nodes: dict[Node, None] = field(default_factory=dict)


def emit(stores: dict[str, Node], ahead: Ahead | None = None) -> CSource:
    """All loads come before any store, so a port can be both read and written."""
    nodes, same = _distinct(ancestors(stores.values()))
    stores = {port: same[x] for port, x in stores.items()}
    # An array that is only read entry by entry needs no copy of its own.
    copied = {*stores.values(), *(y for x in nodes for y in _by_address(x))}
    in_place = {x for x in nodes if x.op in ("load", "shared") and x.size > 1} - copied
    return _Emitter(stores, _fused([x for x in nodes if x not in in_place])).source(ahead)


def _by_address(x: Node) -> list[Node]:
    """The arguments that a routine reads from memory."""
    if x.op == "route":
        pairs = zip(x.args, x.detail, strict=True)
        return [y for y, moves in pairs if len(moves) >= FEWEST_IN_A_TABLE]
    return [*x.args] if x.op == "dense" else []


def _distinct(nodes: list[Node]) -> tuple[list[Node], dict[Node, Node]]:
    """One node for each value, and the one that stands for each of the given nodes."""
    same: dict[Node, Node] = {}
    seen: dict[object, Node] = {}
    for x in nodes:
        args = tuple([same[y] for y in x.args])
        if x.op == "detach" or (x.op == "where" and args[1] is args[2] and args[1].size == x.size):
            same[x] = args[-1]
            continue
        # 0.0 and -0.0 are equal, and NaN is not equal to itself.
        detail = repr(x.detail) if x.op == "literal" else x.detail
        key = x.op, frozenset(args) if x.op in ("add", "mul") else args, x.dtype, x.size, detail
        if key not in seen:
            seen[key] = Node(x.op, args, x.dtype, x.size, x.detail)
        same[x] = seen[key]
    return list(seen.values()), same


def _fused(nodes: list[Node]) -> list[Node | _Loop]:
    items: list[Node | _Loop] = []
    loop = _Loop(0)
    for x in nodes:
        joins = x.size > 1 and x.op in OPERATIONS
        if x.size != loop.size if joins else any(y in loop.nodes for y in x.args):
            items += [loop] if loop.nodes else []
            loop = _Loop(x.size if joins else 0)
        if joins:
            loop.nodes[x] = None
        else:
            items.append(x)
    return [*items, loop] if loop.nodes else items


class _Emitter:
    def __init__(self, stores: dict[str, Node], items: list[Node | _Loop]) -> None:
        self.stores, self.items = stores, items
        self.lines: list[str] = []
        self.names: dict[Node, str] = {}
        self.ports: dict[str, int] = {}
        self.last_use = {y: k for k, item in enumerate(items) for x in _of(item) for y in x.args}
        self.last_use |= dict.fromkeys(stores.values(), len(items))
        self.offsets: dict[Node, int] = {}
        self.free: dict[int, list[int]] = defaultdict(list)
        self.workspace = 0

    def source(self, ahead: Ahead | None) -> CSource:
        for k, item in enumerate(self.items):
            for x in _of(item):
                self.names[x] = f"v{len(self.names)}"
                if x.size > 1 and self.last_use.get(x, k) > k:
                    self._allocate(x)
            if isinstance(item, _Loop):
                self._loop(item)
            else:
                self._node(item)
            # An array's memory is used again, so that a step stays in the cache.
            for y in dict.fromkeys(y for x in _of(item) for y in x.args):
                if y in self.offsets and self.last_use[y] == k:
                    self.free[y.size].append(self.offsets[y])
        read = frozenset(self.ports)
        for port, x in self.stores.items():
            store = f"STORE_{TYPES[x.dtype]}({self._port(port)}, i, {self._entry(x)});"
            self.lines.append(f"if ({self._port(port)}.data) EACH({x.size}) {store}")
        fetched = f"AHEAD({self._port(ahead.port)}, {ahead.steps})" if ahead else "{0}"
        body = "\n    ".join([f"Ahead ahead = {fetched};", *self.lines])
        text = f"{SIGNATURE} {{\n    {body}\n}}\n"
        floats = frozenset(x.dtype for x in self.names if x.dtype.is_floating_point)
        return CSource(text, tuple(self.ports), read, self.workspace, floats)

    def _allocate(self, x: Node) -> None:
        if self.free[x.size]:
            self.offsets[x] = self.free[x.size].pop()
        else:
            self.offsets[x], self.workspace = self.workspace, self.workspace + 8 * x.size
        self.names[x] = f"ARRAY({TYPES[x.dtype]}, {self.offsets[x]})"

    def _port(self, name: str) -> str:
        return f"port[{self.ports.setdefault(name, len(self.ports))}]"

    def _entry(self, x: Node, index: object = "i") -> str:
        if x not in self.names:
            return self._value(x, [], index)
        return f"{self.names[x]}[{index}]" if x in self.offsets else self.names[x]

    def _address(self, x: Node) -> str:
        return self.names[x] if x in self.offsets else f"&{self.names[x]}"

    def _value(self, x: Node, args: list[str], index: object = "i") -> str:
        kind, i = TYPES[x.dtype], index if x.size > 1 else 0
        if x.op == "literal":
            return f"SPLAT({kind}, {_number(x.detail)})"
        if x.op == "load":
            return f"LOAD_{kind}({self._port(x.detail)}, {i})"
        if x.op in ("shared", "lookup"):
            buffer, start = self._port(x.detail.buffer), x.detail.start
            sign = "-" if x.dtype == torch.bool else ""
            if x.op == "lookup":
                return f"{sign}lookup_{kind}(SHARED({kind}, {buffer}) + {start}, {args[0]})"
            return f"SPLAT({kind}, {sign}SHARED({kind}, {buffer})[{start} + {i}])"
        return OPERATIONS[x.op].code.format(*args, t=kind)

    def _loop(self, loop: _Loop) -> None:
        self.lines.append(f"EACH({loop.size}) {{")
        local: dict[Node, str] = {}
        for x in loop.nodes:
            value = self._value(x, [local.get(y) or self._entry(y) for y in x.args])
            local[x] = f"e{len(local)}"
            kept = f"{self._entry(x)} = " if x in self.offsets else ""
            self.lines.append(f"    {TYPES[x.dtype]} {local[x]} = {kept}{value};")
        self.lines.append("}")

    def _node(self, x: Node) -> None:
        kind, name = TYPES[x.dtype], self.names[x]
        if x.op in ("route", "dense") and x.size == 1:
            self.lines.append(f"{kind} {name};")
        if x.op == "route":
            self._route(x)
        elif x.op == "dense":
            buffer, start, *shape = x.detail
            matrix = f"SHARED({kind}, {self._port(buffer)}) + {start}, {', '.join(map(str, shape))}"
            vectors = ", ".join(map(self._address, (*x.args, x)))
            self.lines.append(f"dense_{kind}({matrix}, {vectors}, &ahead);")
        else:
            target = f"{kind} {name}" if x.size == 1 else f"EACH({x.size}) {name}[i]"
            self.lines.append(f"{target} = {self._value(x, [self._entry(y) for y in x.args])};")

    def _route(self, x: Node) -> None:
        kind, targets = TYPES[x.dtype], [target for moves in x.detail for _, target in moves]
        adds = len(targets) > len(set(targets))
        if adds or len(targets) < x.size:
            clear = f"clear_{kind}({self.names[x]}, {x.size});"
            self.lines.append(clear if x.size > 1 else f"{self.names[x]} = ({kind}){{0}};")
        sign, routine = ("+=", "add") if adds else ("=", "copy")
        for y, moves in zip(x.args, x.detail, strict=True):
            if len(moves) < FEWEST_IN_A_TABLE:
                self.lines += [f"{self._entry(x, b)} {sign} {self._entry(y, a)};" for a, b in moves]
            else:
                table = f"{len(moves)}, MOVES({', '.join(f'{a}, {b}' for a, b in moves)})"
                arrays = f"{self._address(x)}, {self._address(y)}"
                self.lines.append(f"{routine}_{kind}({arrays}, {table});")


def _of(item: Node | _Loop) -> list[Node]:
    return list(item.nodes) if isinstance(item, _Loop) else [item]


def _number(value: float) -> str:
    if isinstance(value, bool):
        return "-1" if value else "0"
    if isinstance(value, int):
        return f"{value % 2**64}ULL"
    if math.isfinite(value):
        return repr(value)
    return '__builtin_nan("")' if math.isnan(value) else f"{'-' * (value < 0)}__builtin_inf()"
