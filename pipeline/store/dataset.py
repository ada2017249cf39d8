"""The named variables of a sweep, assembled from its cells' records."""

import json
import math
import warnings
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import dask.array
import numpy as np
import xarray

from ...tasks.spec.errors import GradsweepWarning
from ...tasks.spec.results import VARIABLES, Result
from ..workflow.axes import coordinate
from .cells import StoredCells
from .chunks import DamagedChunk, Position, Store
from .history import Pages, page_rows
from .manifest import Manifest
from .origins import current_versions
from .records import BULKY, RECORD, CellRecord, read_array, read_each
from .table import Labels, ResultTable, place

CHUNK_BYTES = 16 * 2**20
CHUNK_CELLS = 1024

# Of a cell's array, along its first dimension: the first index, the values and their record.
_Part = tuple[int, np.ndarray, CellRecord]


def from_records(store: Store, manifest: Manifest) -> xarray.Dataset:
    table = ResultTable(math.prod(manifest.shape), ("iteration",) if manifest.trains else ())
    status = np.full(table.rows, "pending", dtype=object)
    errors = np.full(table.rows, "", dtype=object)
    bulky: dict[str, np.dtype[Any]] = {}
    stored = VARIABLES.keys() - manifest.drop
    cells = StoredCells(store, manifest)
    present = set(cells.positions())
    rows = {
        row: position for row, position in enumerate(manifest.positions()) if position in present
    }
    for row, record in zip(rows, read_each(cells.read, store, rows.values()), strict=True):
        status[row], errors[row] = record["status"], record["error"]
        values = {k: v for k, v in record.get("values", {}).items() if k in stored}
        table.put(row, Result(values, record.get("labels", {})))
        for name, info in record.get("arrays", {}).items():
            if name in stored:
                table.make_room(table.dims(name), info["shape"])
                bulky[name] = np.promote_types(info["dtype"], bulky.get(name, info["dtype"]))

    sweep = tuple(axis.dimension for axis in manifest.axes)
    variables: dict[str, Any] = {
        "status": (sweep, status.reshape(manifest.shape), {"long_name": "state of the cell"}),
        "error": (sweep, errors.reshape(manifest.shape), {"long_name": "why the cell failed"}),
    }
    columns = dict(table.result().values)
    for name, version in current_versions(manifest).items():
        if name in columns and np.nanmin(columns[name]) == np.nanmax(columns[name]) == version:
            del columns[name]  # It would tell nothing.
    for name in (name for name in VARIABLES if name in columns or name in bulky):
        shape = (*manifest.shape, *(table.sizes[dim] for dim in table.dims(name)))
        # A bulky variable starts as a view of one NaN, which `with_bulky` replaces.
        data = columns[name] if name in columns else np.broadcast_to(bulky[name].type("nan"), shape)
        attrs = {"long_name": VARIABLES[name].long_name}
        if name == "code_version":
            earlier = enumerate(manifest.earlier_code, 1)
            shown = {n: code.model_dump(include={"hashes", "versions"}) for n, code in earlier}
            attrs["earlier"] = json.dumps(shown)
        variables[name] = (sweep + table.dims(name), data.reshape(shape), attrs)
    dataset = xarray.Dataset(variables, _coordinates(manifest, table), manifest.attrs())
    return with_bulky(dataset, list(bulky), store, manifest)


def _coordinates(manifest: Manifest, table: ResultTable) -> dict[str, Any]:
    coordinates: dict[str, Any] = {
        axis.dimension: (
            axis.dimension,
            coordinate(axis.values)[axis.order],
            {"long_name": axis.key},
        )
        for axis in manifest.axes
    }
    if manifest.epochs and "checkpoint" in coordinates:
        epochs = [manifest.epochs.get(path, np.nan) for path in coordinates["checkpoint"][1]]
        coordinates["epoch"] = ("checkpoint", np.array(epochs), {"long_name": "epoch"})
    if "iteration" in table.sizes:
        coordinates["iteration"] = np.arange(table.sizes["iteration"])
    labels = table.labels.items()
    return coordinates | {dim: np.array(names, object) for dim, names in labels if names}


def with_bulky(
    dataset: xarray.Dataset, names: list[str], store: Store, manifest: Manifest
) -> xarray.Dataset:
    """Back these variables lazily by `cells/`."""
    done, stored, replaced = dataset["status"].values == "done", StoredCells(store, manifest), {}
    shown, loss = done, dataset["loss"].values if "loss" in dataset else None
    for name in {"loss", "trajectory_count"} & {*dataset}:  # An unfinished cell may have numbers.
        shown = shown | dataset[name].notnull().values.reshape(*done.shape, -1).any(-1)
    for name in names:
        variable = dataset[name].variable
        dims, shape = tuple(map(str, variable.dims[shown.ndim :])), variable.shape[shown.ndim :]
        labels = {dim: dataset[dim].values.tolist() for dim in dims if dim in dataset.coords}
        reader = _BulkyReader(
            stored, name, shown, done, loss, dims, labels, variable.shape, variable.dtype
        )
        cells = cell_chunks(shown.shape, math.prod(shape) * variable.dtype.itemsize, CHUNK_CELLS)
        chunks = page_chunks(dataset, name) if manifest.trains else (*cells, *shape)
        meta = np.empty((0,) * variable.ndim, variable.dtype)
        # With `fancy=False` Dask would read a chunk's other cells too, and meet their damage.
        data = dask.array.from_array(reader, chunks, name=False, meta=meta)
        replaced[name] = xarray.Variable(variable.dims, data, variable.attrs)
    return dataset.assign(replaced)


def page_chunks(dataset: xarray.Dataset, name: str) -> tuple[int, ...]:
    """A large variable of a training has one chunk for each page of each cell."""
    axes = dataset["status"].ndim
    shapes = {other: dataset[other].shape[axes + 1 :] for other in BULKY if other in dataset}
    return (1,) * axes + (page_rows(max(map(math.prod, shapes.values()))), *shapes[name])


def checksum(dataset: xarray.Dataset) -> int:
    """Of the variables in memory. Zarr reads a lost chunk as NaN, and this shows the loss."""
    total = 0
    for name in sorted(map(str, dataset.variables)):
        variable = dataset.variables[name]
        total = zlib.crc32(f"{name}{variable.shape}".encode(), total)
        if variable.dtype == object:
            total = zlib.crc32("\0".join(variable.values.ravel().tolist()).encode(), total)
        elif variable.chunks is None:
            total = zlib.crc32(np.ascontiguousarray(variable.values).data, total)
    return total


def cell_chunks(shape: tuple[int, ...], cell_bytes: int, most: int) -> tuple[int, ...]:
    """A chunk's extent along each axis of the sweep."""
    room, chunks = min(most, CHUNK_BYTES // max(cell_bytes, 1)), []
    for size in reversed(shape):
        chunks.append(max(1, min(size, room)))
        room //= size
    return tuple(reversed(chunks))


@dataclass(frozen=True)
class _BulkyReader:
    """One bulky variable as an array that reads only the cells that are asked for."""

    cells: StoredCells
    name: str
    shown: np.ndarray
    done: np.ndarray
    loss: np.ndarray | None
    dims: tuple[str, ...]
    labels: Labels
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    # A training without pages is one chunk, which each of its pages here would read again.
    last: dict[Position, np.ndarray] = field(default_factory=dict)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getitem__(self, index: tuple[Any, ...]) -> np.ndarray:
        axes = self.shown.ndim
        chosen = np.arange(self.shown.size).reshape(self.shown.shape)[index[:axes]]
        shape, inner = self.shape[axes:], index[axes:]
        start, stop = 0, shape[0]
        if self.dims[0] == "iteration" and inner:  # Only these iterations are read.
            rows = np.arange(stop)[inner[0]]
            start, stop = (int(rows.min()), int(rows.max()) + 1) if rows.size else (0, 0)
            within = (
                slice(None, None, inner[0].step) if isinstance(inner[0], slice) else rows - start
            )
            inner = (within, *inner[1:])
        block = np.full((*chosen.shape, stop - start, *shape[1:]), np.nan, self.dtype)
        for target, number in np.ndenumerate(chosen):
            cell = np.unravel_index(number, self.shown.shape)
            axes_here = zip(self.cells.manifest.axes, cell, strict=True)
            position = tuple(axis.order[i] for axis, i in axes_here)
            parts = self._read(position, start, stop, self.done[cell]) if self.shown[cell] else ()
            for first, array, record in parts:
                if not self._is_same_result(cell, first, record):
                    continue
                array = array[max(start - first, 0) : stop - first]
                places = place(self.dims, array.shape, record["labels"], self.labels)
                block[target][max(first - start, 0) :][places] = array
        return np.asarray(block[(slice(None),) * chosen.ndim + inner])

    def _is_same_result(self, cell: tuple[Any, ...], first: int, record: CellRecord) -> bool:
        """A dataset must not pair its own small variables with a later result's large ones."""
        if self.loss is None or "loss" not in record["values"]:
            return True
        then, now = np.ravel(self.loss[cell])[first:], np.ravel(record["values"]["loss"])
        then, now = then[: len(now)], now[: len(then)]
        if not ((then < now) | (then > now)).any():
            return True
        message = (
            f"a run has replaced cells of {self.cells.store.url} since these results were opened, "
            f"so `{self.name}` is NaN there. Open them again, or load them before the next run"
        )
        warnings.warn(message, GradsweepWarning, stacklevel=2)
        return False

    def _read(self, position: Position, start: int, stop: int, done: bool) -> list[_Part]:
        """A cell that is not done shows what can be read of it. One that is must be whole."""
        record = self.cells.record(position)
        parts: list[_Part] = []
        if done and not (record.get("values") or record.get("page_rows")):
            raise self.cells.store.damaged(RECORD, position)
        for shown in self.cells.shown(position, record):
            try:
                parts.extend(self._parts(position, shown, start, stop))
            except DamagedChunk:
                if self.cells.record(position).get("second") != record.get("second"):
                    return self._read(position, start, stop, done)  # A run has just replaced it.
                if done:
                    raise
        return parts

    def _parts(
        self, position: Position, record: CellRecord, start: int, stop: int
    ) -> Iterator[_Part]:
        if record.get("page_rows"):
            yield from Pages(self.cells.store, position, record).rows(self.name, start, stop)
        elif self.name in record.get("arrays", ()):
            if (array := self.last.get(position)) is None:
                array = read_array(self.cells.store, position, record, self.name)
                self.last.clear()
                if stop < len(array):
                    self.last[position] = array
            yield 0, array, record
