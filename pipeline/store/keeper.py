"""Keeps the rule of a store: a finished result is replaced only by a finished result.

No other module writes or deletes a chunk of a cell. A cell has two sides for its chunks, and its
record says which side holds its result. Work on a successor, the draft, goes to the other side.
Writing the record is the one atomic step that replaces the result, and only then is the old side
cleared. So a kill at any point leaves a whole cell, old or new.
"""

import io
import json
import uuid
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from ...tasks.spec.errors import GradsweepWarning
from ...tasks.spec.results import Result
from .chunks import RUN_FOLDER, Position, Store, chunk_key
from .records import (
    BULKY,
    HISTORY,
    RECORD,
    SECOND,
    STATE,
    CellRecord,
    WriteOptions,
    check_array_size,
    kept_and_draft,
    on_side,
    page_array,
    read_record,
    split_result,
)

# A chunk of a cell: its array, and for a training's page also the page's number.
Chunk = tuple[str, Position]

_PAGED = (*map(page_array, BULKY), HISTORY)


class Draft:
    """The work in progress on one cell. `record` says how far it is.

    A log has no successor: it is `appending`, and adds iterations to its result. Once `is_mine`
    says that another process has taken the work over, nothing more is written.
    """

    def __init__(
        self,
        store: Store,
        position: Position,
        appending: bool = False,
        is_mine: Callable[[], bool] = lambda: True,
    ) -> None:
        self.store, self.position = store, position
        self._appending, self._is_mine = appending, is_mine
        kept, draft = self._stored()
        # False if the cell is finished, and no run has asked for a successor.
        self.is_wanted = kept is None or draft is not None
        self.record: CellRecord = draft or _blank(beside=kept)

    def put(self, array: str, content: bytes, page: Position = ()) -> None:
        kept = self._stored()[0]
        if not self._is_late(kept):
            place, raw = self.position + page, array.startswith(page_array(""))
            self.store.put(on_side(self.record, array), place, content, raw, durable=bool(kept))

    def drop_state(self) -> None:
        if not self._is_late(self._stored()[0]):
            self.store.remove(on_side(self.record, STATE), self.position)

    def save(self, record: CellRecord, keep_state: bool = True) -> None:
        """Record the progress. With the status "done", the draft becomes the cell's result."""
        kept, _ = self._stored()
        if self._is_late(kept):
            return
        if self._appending and record["iterations"] < self.record.get("iterations", 0):
            raise ValueError("a log's iterations can only be added to")
        self.record = record | {"second": self.record.get("second", False)}
        if record["status"] != "done":
            _write(self.store, self.position, kept, self.record)
            return
        self.record.pop("continues", None)
        _write(self.store, self.position, None, self.record, durable=bool(kept))
        if kept:
            for array, page in [(STATE, ()), *_results(kept)]:
                self.store.remove(on_side(kept, array), self.position + page)
        if not keep_state:
            self.store.remove(on_side(self.record, STATE), self.position)

    def finish(
        self,
        result: Result,
        options: WriteOptions,
        limit: int | None = None,
        keep_state: bool = True,
    ) -> None:
        """Store an analysis. `limit` is the `max_trajectories` that it had."""
        record, arrays = split_result(options.applied(result))
        for name, array in arrays.items():
            check_array_size(name, array.nbytes)
            buffer = io.BytesIO()
            np.save(buffer, array)
            self.put(name, buffer.getvalue())
        self.save(record | {"dropped": list(options.drop), "limit": limit or 0}, keep_state)

    def fail(self, error: str) -> None:
        self.save(self.record | {"status": "failed", "error": error})

    def _stored(self) -> tuple[CellRecord | None, CellRecord | None]:
        record = read_record(self.store, self.position)
        return (None, record) if self._appending else kept_and_draft(record)

    def _is_late(self, kept: CellRecord | None) -> bool:
        """Dask may run a task twice. Once one has finished the draft, the other writes nothing."""
        side = self.record.get("second", False)
        return (kept is not None and kept.get("second", False) == side) or not self._is_mine()


def begin_draft(
    store: Store, position: Position, source: tuple[Position, CellRecord] | None = None
) -> None:
    """Start a cell's draft again: from nothing, or from the state and pages of `source`."""
    kept, draft = kept_and_draft(read_record(store, position))
    # A training that was not finished is worth keeping too, once it has saved a state.
    if not kept and draft and draft.get("iterations") and _has_state(store, position, draft):
        kept = draft
    record = _blank(beside=kept)
    store.remove(on_side(record, STATE), position)
    _write(store, position, kept, record)
    if source is None:
        return
    place, origin = source

    def copy(array: str, page: Position = ()) -> None:
        old = chunk_key(on_side(origin, array), place + page)
        store.copy(old, chunk_key(on_side(record, array), position + page))

    if origin.get("page_rows"):
        for array, page in _results(origin):
            copy(array, page)
        record |= {"iterations": origin["iterations"], "page_rows": origin["page_rows"]}
    record |= {"continues": place == position, "dropped": origin.get("dropped", [])}
    _write(store, position, kept, record)
    copy(STATE)  # Last, since it relies on the rest.


def mark_damage(store: Store, position: Position, record: CellRecord, damaged: bool) -> None:
    """Say in a cell's record whether its result has lost a chunk. What is left of it stays."""
    if record.get("damaged", False) != damaged:
        _write(store, position, None, record | {"damaged": damaged}, durable=True)


def restore_record(store: Store, position: Position, record: CellRecord) -> None:
    """For a cell whose own record cannot be read."""
    if read_record(store, position) is None:
        _write(store, position, None, record)


def clear_unfinished(store: Store) -> None:
    """For a store that starts afresh."""
    if holds_results(store):
        raise ValueError("a store that holds a result never starts afresh")
    for position, chunks in _chunks_by_cell(store).items():
        _remove(store, position, chunks)


def holds_results(store: Store) -> bool:
    """Whether a cell is finished or has saved a state, or might be but cannot be read."""
    for position, chunks in _chunks_by_cell(store).items():
        record = read_record(store, position)
        if not record or kept_and_draft(record)[0] or _has_state(store, position, record):
            return bool(chunks)
    return False


def rearrange(
    store: Store, target: Callable[[Position], Position | None], commit: Callable[[], None]
) -> None:
    """Move each cell to `target(position)`, which holds from the moment of `commit`.

    The target is None for a cell that the manifest does not know. It must go, since it would be
    taken for an axis's next new value.
    """
    cells = _chunks_by_cell(store)
    targets = {position: target(position) for position in cells}
    if unknown := [position for position in cells if targets[position] is None]:
        known = {store.read(chunk_key(RECORD, p)) for p in cells if targets[p] is not None}
        for position in unknown:
            _evict(store, position, cells.pop(position), known)
    moved = {old: new for old in cells if (new := targets[old]) is not None and new != old}
    for old, new in moved.items():
        for array, page in cells[old]:
            store.copy(chunk_key(array, old + page), chunk_key(array, new + page))
    commit()
    for old, chunks in cells.items():
        _remove(store, old, chunks if old in moved else _left_over(store, old, chunks))


def _evict(store: Store, cell: Position, chunks: list[Chunk], known: set[bytes | None]) -> None:
    """Usually it is a copy that a killed move left. Any other result is put aside."""
    record = read_record(store, cell)
    if kept_and_draft(record)[0] and store.read(chunk_key(RECORD, cell)) not in known:
        folder = f"{RUN_FOLDER}/aside-{uuid.uuid4().hex[:8]}"
        for key in (chunk_key(array, cell + page) for array, page in chunks):
            store.copy(key, f"{folder}/{key}")
        message = (
            f"{store.url} holds a result whose settings its manifest does not record, as when the "
            f"manifest comes from an older backup. Its files were moved to {folder}"
        )
        warnings.warn(message, GradsweepWarning, stacklevel=2)
    _remove(store, cell, chunks)


def _left_over(store: Store, position: Position, chunks: list[Chunk]) -> list[Chunk]:
    """The side that a run was killed before it could clear."""
    second = [chunk for chunk in chunks if chunk[0].startswith(SECOND)]
    first = [chunk for chunk in chunks if chunk not in second and chunk[0] != RECORD]
    record = read_record(store, position) if first and second else None
    if not record or record["status"] != "done" or "draft" in record:
        return []
    return first if record.get("second") else second


def _blank(beside: CellRecord | None) -> CellRecord:
    return {"status": "pending", "second": beside is not None and not beside.get("second")}


def _has_state(store: Store, position: Position, record: CellRecord) -> bool:
    return store.exists(chunk_key(on_side(record, STATE), position))


def _results(record: CellRecord) -> Iterator[Chunk]:
    """The chunks that may hold the results of this record."""
    yield from ((name, ()) for name in record.get("arrays", ()))
    if rows := record.get("page_rows"):
        for number in range(-(-record["iterations"] // rows)):
            yield from ((array, (number,)) for array in _PAGED)


def _write(
    store: Store,
    position: Position,
    kept: CellRecord | None,
    record: CellRecord,
    durable: bool = False,
) -> None:
    """With `kept`, the record is its draft."""
    whole = kept | {"draft": record} if kept else record
    store.put(RECORD, position, encoded(whole), durable=durable or bool(kept))


def encoded(record: Mapping[str, object]) -> bytes:
    return json.dumps(record, separators=(",", ":")).encode()


def _chunks_by_cell(store: Store) -> dict[Position, list[Chunk]]:
    """In an order in which each chunk relies only on those before it."""
    cells = defaultdict(list)
    for side in ("", SECOND):
        for array in (side + name for name in _PAGED):
            for position in store.positions(array):
                cells[position[:-1]].append((array, position[-1:]))
        for array in (side + name for name in (*BULKY, STATE)):
            for position in store.positions(array):
                cells[position].append((array, ()))
    for position in store.positions(RECORD):
        cells[position].append((RECORD, ()))
    return cells


def _remove(store: Store, position: Position, chunks: list[Chunk]) -> None:
    for array, page in reversed(chunks):
        store.remove(array, position + page)
