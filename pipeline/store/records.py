"""One cell in the store: its large arrays, and then a record that says how far it is."""

import io
import json
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal, NotRequired, TypedDict, TypeVar

import numpy as np

from ...tasks.spec.results import METHOD_VERSION, VARIABLES, Result
from .chunks import DamagedChunk, Position, Store

RECORD = "record"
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


class Record(TypedDict):
    status: Status
    error: NotRequired[str]
    labels: NotRequired[dict[str, list[str]]]
    values: NotRequired[dict[str, Any]]
    arrays: NotRequired[dict[str, ArrayInfo]]
    dropped: NotRequired[list[str]]
    # Of a cell that is computed in segments: the work so far.
    trajectories: NotRequired[int]
    iterations: NotRequired[int]
    # Of a training, whose results are in pages of this many iterations. See `history.py`.
    page_rows: NotRequired[int]


@dataclass(frozen=True)
class WriteOptions:
    """The variables that a run leaves out, and the version of the user's code that it runs."""

    drop: tuple[str, ...] = ()
    code_version: int = 1

    def applied(self, result: Result) -> Result:
        versions = {"method_version": METHOD_VERSION, "code_version": self.code_version}
        kept = {name: value for name, value in result.values.items() if name not in self.drop}
        return Result(versions | kept, result.labels)


DEFAULT_OPTIONS = WriteOptions()


def write_result(
    store: Store, position: Position, result: Result, options: WriteOptions = DEFAULT_OPTIONS
) -> None:
    record, arrays = split_result(options.applied(result))
    for name, array in arrays.items():
        check_array_size(name, array.nbytes)
        buffer = io.BytesIO()
        np.save(buffer, array)
        store.put(name, position, buffer.getvalue())
    write_record(store, position, record | {"dropped": list(options.drop)})


def split_result(result: Result) -> tuple[Record, dict[str, np.ndarray]]:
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


def write_failure(store: Store, position: Position, error: str) -> None:
    """A cell that is computed in segments keeps what it has recorded so far."""
    found = read_record(store, position)
    record: Record = found if found and found["status"] != "done" else {"status": "failed"}
    write_record(store, position, record | {"status": "failed", "error": error})


def write_record(store: Store, position: Position, record: Record, array: str = RECORD) -> None:
    store.put(array, position, json.dumps(record, separators=(",", ":")).encode())


def check_array_size(name: str, size: int) -> None:
    if size > MAX_ARRAY_BYTES:
        raise MemoryError(
            f"`{name}` takes {size / 1e9:.1f} GB in this cell; the limit is "
            f"{MAX_ARRAY_BYTES / 1e9:.0f} GB. Use fewer trajectories or parameters, or `drop` it"
        )


def read_record(store: Store, position: Position, array: str = RECORD) -> Record | None:
    """None if there is none, or if it is damaged."""
    try:
        content = store.get(array, position)
    except DamagedChunk:
        return None
    if content is None:
        return None
    record: Record = json.loads(content)
    if (values := record.get("values")) and "method_version" not in values:
        values |= first_versions(values.get("trajectory_count", 1))
    return record


def first_versions(trajectory_count: Any) -> dict[str, Any]:
    """Release 0.1.0 recorded no versions. They are 1 wherever it has a result."""
    ones = np.where(np.isnan(trajectory_count), np.nan, 1.0).tolist()
    return {"method_version": ones, "code_version": ones}


def trajectories_used(record: Record) -> int:
    counts = record.get("values", {}).get("trajectory_count", 0)
    return record.get("trajectories") or int(np.nansum(counts))


def iterations_done(record: Record) -> int:
    """Of a training. A record of release 0.1.0 has no count, but holds the results itself."""
    return record.get("iterations", len(record.get("values", {}).get("loss", ())))


def read_each(
    read: Callable[[Store, Position], Read], store: Store, positions: Iterable[Position]
) -> Iterator[Read]:
    """`read(store, position)` for each position, in order. A remote store gets several at once."""
    positions = iter(positions)
    if store.local:
        yield from (read(store, position) for position in positions)
        return
    with ThreadPoolExecutor(16) as pool:
        while batch := list(islice(positions, 256)):
            yield from pool.map(read, [store] * len(batch), batch)


def read_array(store: Store, name: str, position: Position) -> np.ndarray:
    content = store.get(name, position)
    if content is None:
        raise DamagedChunk(f"{store.url} has lost a cell's `{name}`; run the workflow again")
    return np.asarray(np.load(io.BytesIO(content)))
