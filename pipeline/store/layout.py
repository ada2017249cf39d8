"""Brings `cells/` into line with a run's manifest, in steps of which each is safe to kill.

Writing the manifest is the one step that commits. Before it, the store is a valid one for the old
manifest, and after it for the new. The next run deletes chunks that the manifest does not know.
"""

import json
import warnings
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import zarr
from zarr.codecs import ZstdCodec
from zarr.dtype import VariableLengthBytes

from .chunks import LEVEL, RUN_FOLDER, Position, Store
from .compatibility import RAISABLE, raised_limits
from .history import HISTORY, page_array, read_cell
from .manifest import Manifest, find_manifest, write_manifest
from .nodes import write_node
from .origins import is_up_to_date
from .records import BULKY, RECORD, read_each, read_record, write_record
from .root import clear_arrays, consolidate
from .state import STATE

# A chunk of a cell: its array, and for a training's page also the page's number.
Chunk = tuple[str, Position]

# In the order in which a worker writes them, so each needs only those before it.
_PAGED = (*map(page_array, BULKY), HISTORY)
_PER_CELL = (*BULKY, STATE, RECORD)


def initialize_store(store: Store, manifest: Manifest, recompute: bool = False) -> None:
    """`recompute` discards the cells that other code or earlier methods computed."""
    old, fresh = find_manifest(store), holds_nothing(store)
    with store.access():
        cells = _chunks_by_cell(store) if old else {}
        for position in list(cells):
            # A cell that the manifest does not know would be taken for the next new value.
            known = old and not fresh and old.contains(position)
            if not known or (recompute and not is_up_to_date(read_cell(store, position), manifest)):
                _remove(store, position, cells.pop(position))
        moved = {}
        if old and not fresh:
            _reopen(store, cells, raised_limits(old, manifest))
            moved = _new_positions(cells, old, manifest)
        for position, target in moved.items():
            _copy(store, position, target, cells[position])
        write_manifest(store, manifest)
        for position in moved:
            _remove(store, position, cells[position])
        if fresh:
            consolidate(store, manifest, {}, manifest.arrays or ())
            clear_arrays(store, manifest.arrays or ())
        _continue_shorter_trainings(store, manifest)
        _declare_arrays(store, manifest)


def holds_nothing(store: Store) -> bool:
    """A store in which every cell failed can start again, for example with corrected code."""
    records = read_each(read_record, store, store.positions(RECORD))
    return not store.positions(STATE) and all(r and r["status"] != "done" for r in records)


def _chunks_by_cell(store: Store) -> dict[Position, list[Chunk]]:
    cells = defaultdict(list)
    for array in _PAGED:
        for position in store.positions(array):
            cells[position[:-1]].append((array, position[-1:]))
    for array in _PER_CELL:
        for position in store.positions(array):
            cells[position].append((array, ()))
    return cells


def _remove(store: Store, position: Position, chunks: list[Chunk]) -> None:
    for array, page in reversed(chunks):
        store.remove(array, position + page)


def _copy(store: Store, position: Position, target: Position, chunks: list[Chunk]) -> None:
    for array, page in chunks:
        store.copy(array, position + page, target + page)


def _reopen(store: Store, cells: Iterable[Position], raised: list[str]) -> None:
    """Make the cells that a higher limit lets go on pending again. They keep their results."""
    for position in cells if raised else ():
        record = read_record(store, position)
        if record and record["status"] == "done" and any(RAISABLE[k](record) for k in raised):
            write_record(store, position, record | {"status": "pending"})


def _new_positions(
    cells: Iterable[Position], old: Manifest, new: Manifest
) -> dict[Position, Position]:
    """Where the cells go if the sweep has gained axes: to the first value of each new one."""
    places = {axis.key: index for index, axis in enumerate(old.axes)}
    return {
        position: tuple(position[places[a.key]] if a.key in places else 0 for a in new.axes)
        for position in (cells if len(new.axes) > len(old.axes) else ())
    }


def _continue_shorter_trainings(store: Store, manifest: Manifest) -> None:
    """Along an axis of `train.iterations`, a new cell starts where a shorter one has stopped."""
    for index, axis in enumerate(manifest.axes):
        if axis.key != "train.iterations":
            continue
        cells, saved = _chunks_by_cell(store), store.positions(STATE)
        for position in set(manifest.positions()) - saved:
            shorter = {
                iterations: other
                for place, iterations in enumerate(axis.values)
                if (other := (*position[:index], place, *position[index + 1 :])) in saved
                and iterations < axis.values[position[index]]
                and read_cell(store, other, verify=True)
            }
            record = read_record(store, position)
            if shorter and not (record and record["status"] == "done"):
                source = shorter[max(shorter)]
                chunks = [chunk for chunk in cells[source] if chunk[0] in (*_PAGED, STATE)]
                _copy(store, source, position, chunks)


def _declare_arrays(store: Store, manifest: Manifest) -> None:
    """Give each array under `cells/` the sweep's shape."""
    dimensions = [axis.dimension for axis in manifest.axes]
    template: dict[str, Any] = {}
    with warnings.catch_warnings(action="ignore"):
        zarr.create_array(
            template,
            shape=manifest.shape,
            chunks=(1,) * len(dimensions),
            dtype=VariableLengthBytes(),
            compressors=ZstdCodec(level=LEVEL, checksum=True),
            chunk_key_encoding={"name": "default", "separator": "."},
            dimension_names=dimensions,
        )
    # The folders of the run and of the pages are declared too, so that Zarr does not look inside.
    for folder in (RUN_FOLDER, *(f"cells/{name}" for name in (*_PER_CELL, HISTORY))):
        write_node(store, folder, json.loads(template["zarr.json"].to_bytes()))
