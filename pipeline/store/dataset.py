"""The named variables of a sweep, assembled from its cells' records."""

import math
import zlib
from dataclasses import dataclass
from typing import Any

import dask.array
import numpy as np
import xarray

from ...tasks.spec.results import VARIABLES, Result
from ..workflow.axes import coordinate
from .chunks import DamagedChunk, Store
from .manifest import Manifest
from .records import RECORD, read_array, read_record, read_records
from .table import Labels, Table, place

CHUNK_BYTES = 16 * 2**20
CHUNK_CELLS = 1024


def from_records(store: Store, manifest: Manifest) -> xarray.Dataset:
    table = Table(math.prod(manifest.shape), ("iteration",) if manifest.trains else ())
    status = np.full(table.rows, "pending", dtype=object)
    errors = np.full(table.rows, "", dtype=object)
    bulky: dict[str, np.dtype[Any]] = {}
    present = store.positions(RECORD)
    rows = {
        row: position for row, position in enumerate(manifest.positions()) if position in present
    }
    for row, record in zip(rows, read_records(store, rows.values()), strict=True):
        if record is None:
            continue
        status[row], errors[row] = record["status"], record.get("error", "")
        values = {k: v for k, v in record.get("values", {}).items() if k in VARIABLES}
        table.put(row, Result(values, record.get("labels", {})))
        for name, layout in record.get("arrays", {}).items():
            if name in VARIABLES:
                table.make_room(table.dims(name), layout["shape"])
                bulky[name] = np.promote_types(layout["dtype"], bulky.get(name, layout["dtype"]))

    sweep = tuple(axis.dimension for axis in manifest.axes)
    variables: dict[str, Any] = {
        "status": (sweep, status.reshape(manifest.shape), {"long_name": "state of the cell"}),
        "error": (sweep, errors.reshape(manifest.shape), {"long_name": "why the cell failed"}),
    }
    columns = table.result().values
    for name in (name for name in VARIABLES if name in columns or name in bulky):
        shape = (*manifest.shape, *(table.sizes[dim] for dim in table.dims(name)))
        # A bulky variable starts as a view of one NaN, which `with_bulky` replaces.
        data = columns[name] if name in columns else np.broadcast_to(bulky[name].type("nan"), shape)
        attrs = {"long_name": VARIABLES[name].long_name}
        variables[name] = (sweep + table.dims(name), data.reshape(shape), attrs)
    dataset = xarray.Dataset(variables, _coordinates(manifest, table), manifest.attrs())
    return with_bulky(dataset, list(bulky), store, manifest)


def _coordinates(manifest: Manifest, table: Table) -> dict[str, Any]:
    coordinates: dict[str, Any] = {
        axis.dimension: (
            axis.dimension,
            coordinate(axis.values)[axis.order],
            {"long_name": axis.key},
        )
        for axis in manifest.axes
    }
    if "iteration" in table.sizes:
        coordinates["iteration"] = np.arange(table.sizes["iteration"])
    return coordinates | {dim: np.array(names, object) for dim, names in table.labels.items()}


def with_bulky(
    dataset: xarray.Dataset, names: list[str], store: Store, manifest: Manifest
) -> xarray.Dataset:
    """Back these variables lazily by `cells/`, where a later run changes and moves nothing."""
    ended, replaced = dataset["status"].values != "pending", {}
    for name in names:
        variable = dataset[name].variable
        dims, shape = tuple(map(str, variable.dims[ended.ndim :])), variable.shape[ended.ndim :]
        labels = {dim: dataset[dim].values.tolist() for dim in dims if dim in dataset.coords}
        orders = [axis.order for axis in manifest.axes]
        reader = _BulkyReader(
            store, name, orders, ended, dims, labels, variable.shape, variable.dtype
        )
        cells = cell_chunks(ended.shape, math.prod(shape) * variable.dtype.itemsize, CHUNK_CELLS)
        meta = np.empty((0,) * variable.ndim, variable.dtype)
        data = dask.array.from_array(reader, (*cells, *shape), name=False, fancy=False, meta=meta)
        replaced[name] = xarray.Variable(variable.dims, data, variable.attrs)
    return dataset.assign(replaced)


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

    store: Store
    name: str
    orders: list[list[int]]
    ended: np.ndarray
    dims: tuple[str, ...]
    labels: Labels
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getitem__(self, index: tuple[int | slice, ...]) -> np.ndarray:
        axes = self.ended.ndim
        chosen = np.arange(self.ended.size).reshape(self.ended.shape)[index[:axes]]
        block = np.full(chosen.shape + self.shape[axes:], np.nan, self.dtype)
        for target, number in np.ndenumerate(chosen):
            cell = np.unravel_index(number, self.ended.shape)
            if not self.ended[cell]:
                continue
            position = tuple(order[i] for order, i in zip(self.orders, cell, strict=True))
            record = read_record(self.store, position)
            if record is None:
                raise DamagedChunk(f"{self.store.url} has a damaged record; run the workflow again")
            if self.name in record.get("arrays", ()):
                array = read_array(self.store, self.name, position)
                block[target][place(self.dims, array.shape, record["labels"], self.labels)] = array
        return block[(slice(None),) * chosen.ndim + index[axes:]]
