"""What a store says of one cell: its record, and the large arrays that the record describes."""

import io
import json
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal, NotRequired, TypedDict, TypeVar, cast

import numpy as np

from ...tasks.spec.results import METHOD_VERSION, VARIABLES, Result
from . import earlier
from .chunks import DamagedChunk, Position, Store

RECORD, STATE, HISTORY = "record", "training", "history"
# In front of the names of the arrays that hold a cell's second side. See `keeper.py`.
SECOND = "second/"
BULKY = [
    name
    for name, variable in VARIABLES.items()
    if {"parameter", "trajectory"} & set(variable.dims) and variable.dtype is not str
]
MAX_ARRAY_BYTES = 2 * 10**9

Status = Literal["pending", "done", "failed"]
Read = TypeVar("Read")


class ArrayInfo(TypedDict):
    shape: list[int]
    dtype: str
    # Of a page whose array is about to be written again, larger. The chunk has either shape.
    next_shape: NotRequired[list[int]]


class CellRecord(TypedDict, total=False):
    status: Status
    error: str
    labels: dict[str, list[str]]
    values: dict[str, Any]
    arrays: dict[str, ArrayInfo]
    dropped: list[str]
    # Of a finished analysis: its `max_trajectories`, or 0.
    limit: int
    # Of a cell that is computed in segments: the work so far.
    trajectories: int
    iterations: int
    # Of a training, whose results are in pages of this many iterations. See `history.py`.
    page_rows: int
    # Whether its chunks are on the cell's second side.
    second: bool
    # Whether one of its chunks cannot be read.
    damaged: bool
    # The successor that is being computed, and of that one, whether it began from this result.
    draft: "CellRecord"
    continues: bool


@dataclass(frozen=True)
class WriteOptions:
    """The variables that a run leaves out, and the version of the user's code that it runs."""

    drop: tuple[str, ...] = ()
    code_version: int = 1

    def applied(self, result: Result) -> Result:
        versions = {"method_version": METHOD_VERSION, "code_version": self.code_version}
        kept = {name: value for name, value in result.values.items() if name not in self.drop}
        return Result(versions | kept, result.labels)


def page_array(name: str) -> str:
    return f"{HISTORY}/{name}"


def on_side(record: CellRecord, array: str) -> str:
    """Where this record keeps its chunks of an array."""
    return SECOND + array if record.get("second") else array


def kept_and_draft(record: CellRecord | None) -> tuple[CellRecord | None, CellRecord | None]:
    """A cell's record as two: the result that must stay, and the work in progress."""
    if record is None or (record["status"] != "done" and "draft" not in record):
        return None, record
    kept = record.copy()
    return kept, kept.pop("draft", None)


def split_result(result: Result) -> tuple[CellRecord, dict[str, np.ndarray]]:
    """A record with the small variables, and the large arrays that it describes."""
    values: dict[str, Any] = {}
    arrays: dict[str, np.ndarray] = {}
    for name, value in result.values.items():
        array = np.asarray(value)
        if VARIABLES[name].dtype is not str and array.dtype.kind != "f":
            array = array.astype(float)
        if name not in BULKY:
            values[name] = array.tolist()
        elif array.size:
            arrays[name] = array
    return {
        "status": "done",
        "labels": {dim: list(map(str, names)) for dim, names in result.labels.items()},
        "values": values,
        "arrays": {k: {"shape": list(a.shape), "dtype": a.dtype.name} for k, a in arrays.items()},
    }, arrays


def check_array_size(name: str, size: int) -> None:
    if size > MAX_ARRAY_BYTES:
        raise MemoryError(
            f"`{name}` takes {size / 1e9:.1f} GB in this cell; the limit is "
            f"{MAX_ARRAY_BYTES / 1e9:.0f} GB. Use fewer trajectories or parameters, or `drop` it"
        )


def read_record(store: Store, position: Position, array: str = RECORD) -> CellRecord | None:
    """None if there is none, or if it is damaged."""
    try:
        content = store.get(array, position)
    except DamagedChunk:
        return None
    return cast(CellRecord, earlier.upgraded_record(json.loads(content))) if content else None


def trajectories_used(record: CellRecord) -> int:
    counts = record.get("values", {}).get("trajectory_count", 0)
    return record.get("trajectories") or int(np.nansum(counts))


def read_each(
    read: Callable[[Position], Read], store: Store, positions: Iterable[Position]
) -> Iterator[Read]:
    """`read(position)` for each position, in order. A remote store gets several at once."""
    positions = iter(positions)
    if store.local:
        yield from map(read, positions)
        return
    with ThreadPoolExecutor(16) as pool:
        while batch := list(islice(positions, 256)):
            yield from pool.map(read, batch)


def read_array(store: Store, position: Position, record: CellRecord, name: str) -> np.ndarray:
    if (content := store.get(on_side(record, name), position)) is None:
        raise store.damaged(on_side(record, name), position)
    return np.asarray(np.load(io.BytesIO(content)))
