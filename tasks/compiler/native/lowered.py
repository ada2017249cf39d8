"""A program's graph, and how the program's constants become the tables that the graph reads."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ..program import Program, Slot
from .graph import Address, Node, ancestors
from .symbolic import RowConstant, SharedTable

# The zeros and ones of a larger table are not built into the kernels.
LARGEST_FOLDED = 4096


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
    constants: tuple[Slot, ...]
    equal: list[list[Slot]]
    """Constants for all of which a loop reads the first."""
    learned: set[Slot]
    """The tables that follow from learned weights."""

    def fits(self, constants: Sequence[Tensor]) -> bool:
        given = dict(zip(self.constants, constants, strict=True))
        if not all(given[x].equal(given[group[0]]) for group in self.equal for x in group[1:]):
            return False
        values = self._values(constants) if self.indices else {}
        return all(values[slot].equal(index) for slot, index in self.indices.items())

    def tables(self, constants: Sequence[Tensor]) -> dict[str, Tensor]:
        """The shared buffers, and the columns [entry, row]."""
        values = self._values(constants)
        return {
            name: torch.cat([values[table.name].reshape(-1) for table in tables])
            for name, tables in self.buffers.items()
        } | {name: values[x.table.name].take(x.positions) for name, x in self.columns.items()}

    def simple_entries(self, constants: Sequence[Tensor]) -> dict[Address, float]:
        """The entries that are 0, 1 or -1 in the tables that give a robot its structure.

        Single numbers, weights, and tables that are looked up, such as terrains, may change.
        """
        values, found = self._values(constants), dict[Address, float]()
        looked_up = [x.detail for x in ancestors(filter(None, self.outputs)) if x.op == "lookup"]
        for buffer, tables in self.buffers.items():
            for table, end in zip(tables, accumulate(x.size for x in tables), strict=True):
                places = [Address(buffer, k) for k in range(end - table.size, end)[:LARGEST_FOLDED]]
                free = table.name in self.learned or not set(places).isdisjoint(looked_up)
                if 1 < table.size <= LARGEST_FOLDED and not free:
                    entries = zip(places, values[table.name].flatten().tolist(), strict=True)
                    found |= {place: x for place, x in entries if x in (0, 1, -1)}
        return found

    def _values(self, constants: Sequence[Tensor]) -> dict[Any, Tensor]:
        values: dict[Any, Tensor] = dict(zip(self.constants, constants, strict=True))
        if self.prelude.operations:
            found = self.prelude.module(*[values[x] for x in self.prelude.arguments])
            values |= zip(self.prelude.outputs, found, strict=True)
        return values
