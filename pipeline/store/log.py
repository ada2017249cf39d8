"""A user's own training loop, stored like one cell that trains."""

import uuid
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import PurePath
from typing import Self

import xarray

from ...tasks.spec.errors import did_you_mean
from ...tasks.spec.results import METHOD_VERSION, VARIABLES, Result
from ..errors import InputError
from .aggregate import aggregate
from .cells import StoredCells
from .chunks import DamagedChunk, Location, Store
from .history import Pages, PageWriter
from .keeper import Draft, restore_record
from .layout import initialize_store
from .lock import exclusive
from .manifest import LOOP, Manifest, find_manifest, upgraded_versions, versions
from .records import CellRecord, WriteOptions
from .root import written_arrays


class Log:
    """Writes the results of `Window.backward` or `analyze` to a store, one `iteration` each.

    `gradsweep summary`, `gradsweep report` and `open_results` can read it at any time, also after
    a crash. Plain `xarray.open_zarr` can once it is closed. An existing log is continued.

    Args:
        store: A folder, or a URL.
        drop: Variables to leave out. By default, those that have a number for each parameter.
    """

    def __init__(self, store: Location, *, drop: Iterable[str] = ("gradient", "direction")) -> None:
        self._store, dropped = Store(store), (drop,) if isinstance(drop, str) else tuple(drop)
        for name in dropped:
            if name not in VARIABLES or name in ("loss", "trajectory_count"):
                hint = "" if name in VARIABLES else did_you_mean(name, VARIABLES)
                raise ValueError(f"{name!r} is not a result that can be dropped{hint}")
        if (found := find_manifest(self._store)) and found.fixed != LOOP:
            raise InputError(f"{self._store.url} holds a sweep; give the log another path")
        name, packages = PurePath(self._store.root).stem, versions()
        packages |= upgraded_versions(found.versions, packages) if found else {}
        self._manifest = Manifest(
            name=name,
            workflow={"name": name, **LOOP},
            fixed=LOOP,
            axes=[],
            trains=True,
            compile=False,
            versions=packages,
            hashes={},
            method_version=METHOD_VERSION,
            defaults={},
            drop=list(dropped),
            arrays=written_arrays(self._store, found) if found else [],
            held_results=found is not None and found.held_results,
        )
        with ExitStack() as stack:
            stack.enter_context(exclusive(self._store, uuid.uuid4().hex[:8]))
            record = _whole_record(StoredCells(self._store, self._manifest))
            if record:
                restore_record(self._store, (), record)
            initialize_store(self._store, self._manifest)
            draft = Draft(self._store, (), appending=True)
            self._history: PageWriter | None = PageWriter(draft, WriteOptions(dropped))
            if record:
                self._history.resume(record["iterations"], record["page_rows"])
            self._lock = stack.pop_all()

    def append(self, result: xarray.Dataset) -> None:
        """Store one result as the next iteration."""
        if self._history is None:
            raise ValueError("this log is closed")
        self._history.append(_plain(result))
        self._history.commit("done")

    def close(self) -> None:
        """Build the arrays that plain xarray reads, and let others write to the store."""
        history, self._history = self._history, None
        with self._lock:
            if history and history.iterations:
                aggregate(self._store, self._manifest)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _whole_record(cells: StoredCells) -> CellRecord | None:
    """None for an empty log. A log's iterations cannot be computed again, so damage is refused."""
    if not cells.positions():
        return None
    record = cells.record(())
    pages = Pages(cells.store, (), record)
    try:
        pages.page(0)
        pages.verify()
    except DamagedChunk as error:
        raise InputError(
            f"{error.args[0]} is damaged or missing, so the log was left as it is. Restore that "
            "file from a backup, or go on in a new log with another path. gradsweep.open_results "
            "still reads what is intact"
        ) from None
    return record | {"status": "done"}


def _plain(result: xarray.Dataset) -> Result:
    if not isinstance(result, xarray.Dataset) or "loss" not in result:
        raise TypeError("a log takes the dataset that Window.backward() or analyze() returned")
    for name, array in result.data_vars.items():
        if name not in VARIABLES or array.dims != VARIABLES[str(name)].dims:
            raise ValueError(
                f"a log takes one whole result at a time, and cannot store {name!r} with the "
                f"dimensions {list(array.dims)}"
            )
    values = {str(name): array.values for name, array in result.data_vars.items()}
    return Result(values, {str(dim): list(index) for dim, index in result.indexes.items()})
