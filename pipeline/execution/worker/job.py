"""What every task of one cell is told, and what passes from one task to the next."""

import pickle
from dataclasses import dataclass, field
from typing import Any

from ....tasks.stats.stopping import Look
from ...store.chunks import Position, Store
from ...store.keeper import Draft
from ...store.records import WriteOptions
from ...workflow.grid import Cell


@dataclass(frozen=True)
class RunContext:
    """What all the tasks of one call of `run` share."""

    id: str
    store: Store
    cells: int
    timeout: float | None
    versions: dict[str, str]
    options: WriteOptions = field(default_factory=WriteOptions)
    # How long a cell trains before it saves its state.
    save_seconds: float = 30.0

    @property
    def notice_topic(self) -> str:
        """Of the Dask events in which workers say what takes them long."""
        return f"gradsweep-notices-{self.id}"


@dataclass(frozen=True)
class Job:
    """One cell to compute, and its position in the store."""

    run: RunContext
    position: Position
    cell: Cell
    stamp: str = ""
    """Of a cell that grows: names the code whose saved stats it may use."""
    saved: int = 0
    """Of a cell that grows: the trajectories in its saved stats, when this graph was made."""

    def draft(self) -> Draft:
        return Draft(self.run.store, self.position)

    @property
    def grows(self) -> bool:
        return self.cell.train is None and self.cell.settings.max_trajectories is not None

    @property
    def batches(self) -> range:
        """What this graph simulates, in units of the setting `trajectories`."""
        first, limit = self.cell.settings.trajectories, self.cell.settings.max_trajectories
        count = Look(self.saved, first, limit).next_count if self.saved and limit else first
        return range(self.saved // first, count // first)

    @property
    def in_segments(self) -> bool:
        """Whether its graph does only some of the work, and is submitted until the cell is done."""
        return self.cell.train is not None or self.grows

    def __dask_tokenize__(self) -> tuple[str, Position]:
        """Spares Dask from hashing the whole cell, which costs more than a small task."""
        return self.run.id, self.position


class StageOutput:
    """A stage's output. After a transfer it is unpickled only by the task that opens it.

    It may hold the user's classes. If Dask unpickled it, on a worker that has not imported them
    yet, the worker would die.
    """

    def __init__(self, content: Any, packed: bytes | None = None, makeup: Any = None) -> None:
        self._content, self._packed = content, packed
        self.makeup = makeup
        """The `Makeup` of the objects that it was computed from."""

    def open(self) -> Any:
        return self._content if self._packed is None else pickle.loads(self._packed)

    def __reduce__(self) -> tuple[type, tuple[None, bytes, Any]]:
        return StageOutput, (None, self._packed or pickle.dumps(self._content), self.makeup)
