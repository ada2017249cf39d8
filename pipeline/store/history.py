"""A training's results, written as they come in pages of a fixed number of iterations.

A page is a record of its own under `cells/history`, at the cell's position followed by the page's
number. Its large arrays are padded to the full page and encoded as the root's chunks are, so that
a local store can share one file between the two.
"""

import math
from collections.abc import Iterator

import numpy as np

from ...tasks.spec.results import VARIABLES, Result
from .chunks import DamagedChunk, Position, Store
from .records import (
    BULKY,
    RECORD,
    ArrayInfo,
    Record,
    Status,
    WriteOptions,
    read_record,
    split_result,
    write_record,
)
from .state import STATE
from .table import Labels, Table

HISTORY = "history"
PAGE_ROWS, PAGE_BYTES = 64, 4 * 2**20


def page_rows(row_size: int) -> int:
    """Iterations in a page, if the largest variable has `row_size` numbers in each."""
    return max(1, min(PAGE_ROWS, PAGE_BYTES // max(8 * row_size, 1)))


def page_array(name: str) -> str:
    return f"{HISTORY}/{name}"


class History:
    """Writes one cell's iterations. It holds one page in memory, however many there are."""

    def __init__(self, store: Store, position: Position, options: WriteOptions) -> None:
        self.store, self.position, self.options = store, position, options
        self.iterations = self.page_rows = self._trajectories = 0
        self._page = Table(0)

    def resume(self, iterations: int, rows: int) -> None:
        """Go on after the first `iterations` that are stored, in pages of `rows`."""
        self.iterations, self.page_rows, self._page = iterations, rows, Table(rows)
        number, filled = divmod(iterations - 1, rows)
        page = _read_page(self.store, self.position, number)
        values = {name: np.asarray(value, object) for name, value in page["values"].items()}
        counts = values.get("trajectory_count", np.zeros(0))[filled + 1 :]
        self._trajectories = page["trajectories"] - int(counts.sum())
        if kept := iterations % rows:
            for name in page["arrays"]:
                values[name] = _read_array(self.store, self.position, number, page, name)
            first = {k: v[:kept] for k, v in values.items() if k not in self.options.drop}
            self._page.put(slice(kept), Result(first, page["labels"]))

    def append(self, result: Result) -> None:
        self._trajectories += int(result.values.get("trajectory_count", 0))
        result = self.options.applied(result)
        if not self.page_rows:
            sizes = [np.size(value) for name, value in result.values.items() if name in BULKY]
            self.page_rows = page_rows(max(sizes, default=0))
            self._page = Table(self.page_rows)
        self._page.put(self.iterations % self.page_rows, result)
        self.iterations += 1
        if self.iterations % self.page_rows == 0:
            self._write_page()
            self._page = Table(self.page_rows)

    def commit(self, status: Status = "pending") -> None:
        """Write the page that is being filled, and then the record that shows it to readers."""
        if self.iterations and self.iterations % self.page_rows:
            self._write_page()
        record: Record = {
            "status": status,
            "iterations": self.iterations,
            "trajectories": self._trajectories,
            "page_rows": self.page_rows,
            "dropped": list(self.options.drop),
        }
        write_record(self.store, self.position, record)

    def _write_page(self) -> None:
        number, last = divmod(self.iterations - 1, self.page_rows)
        page, arrays = split_result(self._page.result())
        for name, array in arrays.items():
            content = array.astype("<f8", copy=False).tobytes()
            self.store.put(page_array(name), (*self.position, number), content, raw=True)
        page["values"] = {name: rows[: last + 1] for name, rows in page["values"].items()}
        page["trajectories"] = self._trajectories
        write_record(self.store, (*self.position, number), page, HISTORY)


def read_cell(store: Store, position: Position, verify: bool = False) -> Record | None:
    """A cell's record, with a training's pages joined. None if it is absent or damaged.

    `verify` also reads the large arrays, to find damage there.
    """
    record = read_record(store, position)
    try:
        if record and record.get("page_rows"):
            return _joined(store, position, record, verify)
        arrays = record.get("arrays", {}) if record and verify else {}
        return None if any(store.get(name, position) is None for name in arrays) else record
    except DamagedChunk:
        return None


def restart_if_damaged(store: Store, position: Position) -> None:
    """For a cell that `read_cell` cannot read. If a page is at fault, the training starts again."""
    if (record := read_record(store, position)) and record.get("page_rows"):
        store.remove(STATE, position)
        store.remove(RECORD, position)


def read_rows(
    store: Store, position: Position, record: Record, name: str, start: int, stop: int
) -> Iterator[tuple[int, np.ndarray, Labels]]:
    """The pages of a large variable that hold these iterations: first iteration, array, labels."""
    rows, iterations = record["page_rows"], record["iterations"]
    for number in range(start // rows, -(-min(stop, iterations) // rows)):
        page = _read_page(store, position, number)
        if name in page["arrays"]:
            array = _read_array(store, position, number, page, name)
            yield number * rows, array[: iterations - number * rows], page["labels"]


def _joined(store: Store, position: Position, record: Record, verify: bool) -> Record:
    iterations = record["iterations"]
    table = Table(iterations)
    arrays: dict[str, ArrayInfo] = {}
    for number, first in enumerate(range(0, iterations, record["page_rows"])):
        page = _read_page(store, position, number)
        count = min(len(page["values"]["code_version"]), iterations - first)
        values = {name: rows[:count] for name, rows in page["values"].items() if name in VARIABLES}
        table.put(slice(first, first + count), Result(values, page["labels"]))
        for name, info in page["arrays"].items():
            if verify:
                _read_array(store, position, number, page, name)
            own = map(max, info["shape"][1:], arrays.get(name, info)["shape"][1:])
            arrays[name] = {"shape": [iterations, *own], "dtype": info["dtype"]}
    values = dict(table.result().values)
    return {**record, "labels": table.labels, "values": values, "arrays": arrays}


def _read_page(store: Store, position: Position, number: int) -> Record:
    if page := read_record(store, (*position, number), HISTORY):
        return page
    raise DamagedChunk(f"{store.url} has lost some of a cell's iterations; run the workflow again")


def _read_array(
    store: Store, position: Position, number: int, page: Record, name: str
) -> np.ndarray:
    shape = page["arrays"][name]["shape"]
    content = store.get(page_array(name), (*position, number), raw=True)
    if content is None or len(content) != 8 * math.prod(shape):
        raise DamagedChunk(f"{store.url} has lost a cell's `{name}`; run the workflow again")
    return np.frombuffer(content, "<f8").reshape(shape)
