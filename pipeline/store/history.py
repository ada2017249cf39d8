"""A training's results, written as they come in pages of a fixed number of iterations.

A page is a record of its own under `cells/history`, at the cell's position followed by the page's
number. Its large arrays are padded to the full page and encoded as the root's chunks are, so that
a local store can share one file between the two.
"""

import math
from collections.abc import Iterator
from itertools import count, takewhile

import numpy as np

from ...tasks.spec.results import VARIABLES, Result
from .chunks import DamagedChunk, Position, Store
from .keeper import Draft, encoded
from .records import (
    BULKY,
    HISTORY,
    ArrayInfo,
    CellRecord,
    Status,
    WriteOptions,
    on_side,
    page_array,
    read_record,
    split_result,
)
from .table import ResultTable

PAGE_ROWS, PAGE_BYTES = 64, 4 * 2**20


def page_rows(row_size: int) -> int:
    """Iterations in a page, if the largest variable has `row_size` numbers in each."""
    return max(1, min(PAGE_ROWS, PAGE_BYTES // max(8 * row_size, 1)))


class PageWriter:
    """Writes one cell's iterations. It holds one page in memory, however many there are."""

    def __init__(self, draft: Draft, options: WriteOptions) -> None:
        self.draft, self.options = draft, options
        self.iterations = self.page_rows = self._trajectories = 0
        self._page, self._dropped = ResultTable(0), set(options.drop)
        self._stored: dict[int, CellRecord] = {}  # The last page, as the store has it.

    def resume(self, iterations: int, rows: int) -> None:
        """Go on after the first `iterations` that are stored, in pages of `rows`."""
        self.iterations, self.page_rows, self._page = iterations, rows, ResultTable(rows)
        self._dropped.update(self.draft.record.get("dropped", ()))
        pages = Pages(self.draft.store, self.draft.position, self.draft.record)
        number, filled = divmod(iterations - 1, rows)
        page = self._stored[number] = pages.page(number)
        values = {name: np.asarray(value, object) for name, value in page["values"].items()}
        counts = values.get("trajectory_count", np.zeros(0))[filled + 1 :]
        self._trajectories = page["trajectories"] - int(np.nansum(counts.astype(float)))
        if kept := iterations % rows:  # These rows are written again, with all that they hold.
            values |= {name: pages.array(number, page, name) for name in page["arrays"]}
            first = {name: value[:kept] for name, value in values.items() if name in VARIABLES}
            self._page.put(slice(kept), Result(first, page["labels"]))

    def append(self, result: Result) -> None:
        self.append_whole(self.options.applied(result))

    def append_whole(self, result: Result) -> None:
        self._trajectories += int(result.values.get("trajectory_count", 0))
        if not self.page_rows:
            sizes = [np.size(value) for name, value in result.values.items() if name in BULKY]
            self.page_rows = page_rows(max(sizes, default=0))
            self._page = ResultTable(self.page_rows)
        self._page.put(self.iterations % self.page_rows, result)
        self.iterations += 1
        if self.iterations % self.page_rows == 0:
            self._write_page()
            self._page = ResultTable(self.page_rows)

    def commit(self, status: Status = "pending") -> None:
        """Write the page that is being filled, and then the record that shows it to readers."""
        if self.iterations and self.iterations % self.page_rows:
            self._write_page()
        record: CellRecord = {
            "status": status,
            "iterations": self.iterations,
            "trajectories": self._trajectories,
            "page_rows": self.page_rows,
            "dropped": sorted(self._dropped),
            "continues": self.draft.record.get("continues", False),
        }
        self.draft.save(record)

    def _write_page(self) -> None:
        number, last = divmod(self.iterations - 1, self.page_rows)
        page, arrays = split_result(self._page.result())
        if number in self._stored:
            self._announce_shapes(number, self._stored[number], page)
        for name, array in arrays.items():
            self.draft.put(page_array(name), array.astype("<f8", copy=False).tobytes(), (number,))
        page["values"] = {name: rows[: last + 1] for name, rows in page["values"].items()}
        page["trajectories"] = self._trajectories
        self.draft.put(HISTORY, encoded(page), (number,))
        self._stored = {number: page}

    def _announce_shapes(self, number: int, stored: CellRecord, page: CellRecord) -> None:
        """So that the stored rows still read after a kill between an array and its page."""
        old, new = stored["arrays"], page["arrays"]
        if grown := [k for k in old.keys() & new if old[k]["shape"] != new[k]["shape"]]:
            for name in grown:
                old[name]["next_shape"] = new[name]["shape"]
            self.draft.put(HISTORY, encoded(stored), (number,))


class Pages:
    """Reads the pages of one record of a cell."""

    def __init__(self, store: Store, position: Position, record: CellRecord) -> None:
        self.store, self.position, self.record = store, position, record

    def page(self, number: int) -> CellRecord:
        if page := self._found(number):
            return page
        raise self.store.damaged(on_side(self.record, HISTORY), (*self.position, number))

    def array(self, number: int, page: CellRecord, name: str) -> np.ndarray:
        info, place = page["arrays"][name], (*self.position, number)
        content = self.store.get(array := on_side(self.record, page_array(name)), place, raw=True)
        for shape in (info["shape"], info.get("next_shape")):
            if shape and content is not None and len(content) == 8 * math.prod(shape):
                return np.frombuffer(content, "<f8").reshape(shape)[*map(slice, info["shape"])]
        raise self.store.damaged(array, place)

    def rows(
        self, name: str, start: int, stop: int
    ) -> Iterator[tuple[int, np.ndarray, CellRecord]]:
        """The pages of a large variable with these iterations: first iteration, array, page."""
        rows, iterations = self.record["page_rows"], self.record["iterations"]
        for number in range(start // rows, -(-min(stop, iterations) // rows)):
            if name in (page := self.page(number))["arrays"]:
                array = self.array(number, page, name)
                yield number * rows, array[: iterations - number * rows], page

    def verify(self) -> None:
        """Raises `DamagedChunk` unless every page can be read in full."""
        for number in range(-(-self.record["iterations"] // self.record["page_rows"])):
            for name in (page := self.page(number))["arrays"]:
                self.array(number, page, name)

    def joined(self) -> CellRecord:
        """The record with its small variables. A lost page leaves NaN, and marks it `damaged`."""
        record, iterations = self.record, self.record["iterations"]
        table = ResultTable(iterations)
        arrays: dict[str, ArrayInfo] = {}
        for number, first in enumerate(range(0, iterations, record["page_rows"])):
            try:
                page = self.page(number)
            except DamagedChunk:
                record = record | {"damaged": True}
                continue
            filled = min(len(page["values"]["code_version"]), iterations - first)
            values = {k: rows[:filled] for k, rows in page["values"].items() if k in VARIABLES}
            table.put(slice(first, first + filled), Result(values, page["labels"]))
            for name, info in page["arrays"].items():
                own = map(max, info["shape"][1:], arrays.get(name, info)["shape"][1:])
                arrays[name] = {"shape": [iterations, *own], "dtype": info["dtype"]}
        values = dict(table.result().values)
        return {**record, "labels": table.labels, "values": values, "arrays": arrays}

    def recovered(self) -> CellRecord:
        """The record as far as the pages tell it, for a cell that has lost its own."""
        pages = [page for page in takewhile(bool, map(self._found, count())) if page]
        if not pages:
            return self.record
        lengths = [len(page["values"]["code_version"]) for page in pages]
        padded = [info["shape"][0] for info in pages[0]["arrays"].values()]
        rows = lengths[0] if len(pages) > 1 else max(padded or [PAGE_ROWS, *lengths])
        return self.record | {
            "iterations": (len(pages) - 1) * rows + lengths[-1],
            "page_rows": rows,
            "trajectories": pages[-1]["trajectories"],
        }

    def _found(self, number: int) -> CellRecord | None:
        return read_record(self.store, (*self.position, number), on_side(self.record, HISTORY))
