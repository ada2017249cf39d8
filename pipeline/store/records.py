"""One cell in the store: its large arrays, and then a record that marks it done or failed."""

import io
import json
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from typing import Any, NotRequired, TypedDict

import numpy as np

from ...tasks.spec.results import VARIABLES, Result
from .chunks import DamagedChunk, Position, Store

RECORD, TRAINING = "record", "training"
BULKY = [name for name, v in VARIABLES.items() if {"parameter", "trajectory"} & set(v.dims)]
MAX_ARRAY_BYTES = 2 * 10**9


class ArrayInfo(TypedDict):
    shape: list[int]
    dtype: str


class Record(TypedDict):
    status: str
    error: NotRequired[str]
    labels: NotRequired[dict[str, list[str]]]
    values: NotRequired[dict[str, Any]]
    arrays: NotRequired[dict[str, ArrayInfo]]


def write_result(store: Store, position: Position, result: Result, error: str = "") -> None:
    """With an `error`, the result is the iterations that a failed training completed."""
    values: dict[str, Any] = {}
    arrays: dict[str, ArrayInfo] = {}
    for name, value in result.values.items():
        array = np.asarray(value)
        if VARIABLES[name].dtype is not str and array.dtype.kind != "f":
            array = array.astype(float)
        if name not in BULKY:
            values[name] = array.tolist()
            continue
        check_array_size(name, array.nbytes)
        buffer = io.BytesIO()
        np.save(buffer, array)
        store.put(name, position, buffer.getvalue())
        arrays[name] = {"shape": list(array.shape), "dtype": array.dtype.name}
    labels = {dim: list(map(str, names)) for dim, names in result.labels.items()}
    record: Record = {"status": "done", "labels": labels, "values": values, "arrays": arrays}
    _put(store, position, record | {"status": "failed", "error": error} if error else record)


def write_failure(store: Store, position: Position, error: str) -> None:
    """A training keeps the iterations that its worker recorded, or else those of its last save."""
    found = read_record(store, position)
    record: Record = found if found and found["status"] == "failed" else {"status": "failed"}
    saved = read_training(store, position)
    if saved and len(saved[1].values["loss"]) > len(record.get("values", {}).get("loss", ())):
        write_result(store, position, saved[1], error)
    else:
        _put(store, position, record | {"error": error})


def _put(store: Store, position: Position, record: Record) -> None:
    store.put(RECORD, position, json.dumps(record, separators=(",", ":")).encode())


def check_array_size(name: str, size: int) -> None:
    if size > MAX_ARRAY_BYTES:
        raise MemoryError(
            f"`{name}` takes {size / 1e9:.1f} GB in this cell; the limit is "
            f"{MAX_ARRAY_BYTES / 1e9:.0f} GB. Use fewer trajectories, iterations or parameters"
        )


def read_record(store: Store, position: Position, verify: bool = False) -> Record | None:
    """None if the cell is pending or damaged. `verify` also reads its arrays for damage."""
    try:
        content = store.get(RECORD, position)
        if content is None:
            return None
        record: Record = json.loads(content)
        if verify and any(store.get(name, position) is None for name in record.get("arrays", ())):
            return None
    except DamagedChunk:
        return None
    return record


def read_records(
    store: Store, positions: Iterable[Position], verify: bool = False
) -> Iterator[Record | None]:
    read, positions = partial(read_record, store, verify=verify), iter(positions)
    if store.local:
        yield from map(read, positions)
        return
    with ThreadPoolExecutor(16) as pool:
        while batch := list(islice(positions, 256)):
            yield from pool.map(read, batch)


def read_array(store: Store, name: str, position: Position) -> np.ndarray:
    content = store.get(name, position)
    if content is None:
        raise DamagedChunk(f"{store.url} has lost a cell's `{name}`; run the workflow again")
    return np.asarray(np.load(io.BytesIO(content)))


def write_training(store: Store, position: Position, state: bytes, history: Result) -> None:
    """One chunk, so that the state and the results so far can never be from different times."""
    arrays: dict[str, Any] = {
        name: np.asarray(value, dtype=str if VARIABLES[name].dtype is str else None)
        for name, value in history.values.items()
    }
    arrays["_labels"] = json.dumps({dim: list(names) for dim, names in history.labels.items()})
    arrays["_state"] = np.frombuffer(state, np.uint8)
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    store.put(TRAINING, position, buffer.getvalue())


def read_training(store: Store, position: Position) -> tuple[bytes, Result] | None:
    try:
        content = store.get(TRAINING, position)
    except DamagedChunk:
        return None
    if content is None:
        return None
    arrays = dict(np.load(io.BytesIO(content)))
    state, labels = arrays.pop("_state").tobytes(), json.loads(arrays.pop("_labels").item())
    return state, Result(arrays, labels)
