"""A store's cells as they stand under a manifest: which are done, and which are stale.

A record holds only facts. Whether its result satisfies today's limits, and whether it came from
today's code, is worked out here. So changing a limit or a file, and changing it back, rewrites
nothing.
"""

from collections.abc import Iterator

import numpy as np

from ...tasks.spec.results import METHOD_VERSION
from ...tasks.stats.stopping import CERTAIN, CLOSE
from .chunks import DamagedChunk, Position, Store
from .code_history import CodeHistory
from .history import Pages
from .manifest import Manifest
from .records import (
    HISTORY,
    RECORD,
    SECOND,
    STATE,
    CellRecord,
    kept_and_draft,
    on_side,
    read_each,
    read_record,
)


class StoredCells:
    def __init__(self, store: Store, manifest: Manifest) -> None:
        self.store, self.manifest, self.code = store, manifest, CodeHistory(manifest)

    def positions(self) -> list[Position]:
        """The cells of which anything is stored."""
        found = self.store.positions(RECORD)
        for side in ("", SECOND):
            found |= self.store.positions(side + STATE)
            found |= {page[:-1] for page in self.store.positions(side + HISTORY)}
        return sorted(filter(self.manifest.contains, found))

    def __iter__(self) -> Iterator[tuple[Position, CellRecord]]:
        positions = self.positions()
        return zip(positions, read_each(self.read, self.store, positions), strict=True)

    def record(self, position: Position) -> CellRecord:
        """As it is stored. If it is lost, what a training's pages tell of it."""
        if record := read_record(self.store, position):
            return record
        sides: list[CellRecord] = [{"status": "pending", "second": side} for side in (False, True)]
        if self.manifest.trains:
            sides = [Pages(self.store, position, side).recovered() for side in sides]
        return max(sides, key=lambda side: side.get("iterations", 0))

    def shown(self, position: Position, record: CellRecord) -> list[CellRecord]:
        """The parts of a record whose numbers are to be shown, the preferred one first."""
        kept, draft = kept_and_draft(record)
        if not (kept and draft) or self.is_done(position, kept):
            return [kept or record]
        # A draft that starts again is no substitute for a finished result until it is finished.
        may_show = draft.get("continues") or kept["status"] != "done"
        longer = draft.get("iterations", 0) > kept.get("iterations", 0)
        return [draft, kept] if may_show and longer else [kept]

    def read(self, position: Position, record: CellRecord | None = None) -> CellRecord:
        """What a reader sees of a cell: its status and error, and its numbers so far."""
        record = record or self.record(position)
        for part in self.shown(position, record):
            if not (cell := self.joined(position, part)).get("damaged"):
                break
        if cell.get("damaged") and self.record(position).get("second") != record.get("second"):
            return self.read(position)  # A run has just replaced it.
        kept, draft = kept_and_draft(record)
        status, error = (draft["status"], draft.get("error", "")) if draft else ("pending", "")
        if kept and self.is_done(position, kept) and not cell.get("damaged"):
            status, error = "done", error if error and self.is_stale(cell) else ""
        return cell | {"status": status, "error": error}

    def joined(self, position: Position, record: CellRecord) -> CellRecord:
        """With a training's pages. Code that differs only in files of other cells is current."""
        if record.get("page_rows"):
            record = Pages(self.store, position, record).joined()
        if self.manifest.earlier_code and (values := record.get("values")):
            same = np.isin(values["code_version"], self.code.same_versions(position))
            version = np.where(same, self.manifest.code_version, values["code_version"])
            return {**record, "values": {**values, "code_version": version}}
        return record

    def is_done(self, position: Position, record: CellRecord) -> bool:
        """Whether it is finished, and the limit that the cell has now would take it no further."""
        if record["status"] != "done" or record.get("damaged"):
            return False
        limit = self.manifest.limit(position)
        if self.manifest.trains:
            return record["iterations"] >= limit
        had = record.get("limit", self.manifest.unrecorded_limit)
        settled = record["values"].get("stop_reason") in (CERTAIN, CLOSE)
        return settled or had is None or had >= limit

    def exceeds_limit(self, position: Position, cell: CellRecord) -> bool:
        """Whether a finished cell went further than a limit that has been lowered since."""
        limit = self.manifest.limit(position)
        if self.manifest.trains:
            return 0 < limit < cell["iterations"]
        had = cell.get("limit", self.manifest.unrecorded_limit) or 0
        most = limit or self.manifest.setting("trajectories", position)
        return bool(had > limit and cell["values"].get("trajectory_count", 0) > most)

    def is_stale(self, cell: CellRecord) -> bool:
        """Whether a run would now give other numbers than these `joined` ones, or more of them."""
        if not (values := cell.get("values")) or {*cell.get("dropped", ())} - {*self.manifest.drop}:
            return True
        return self.has_earlier_code(cell) or np.nanmin(values["method_version"]) != METHOD_VERSION

    def has_earlier_code(self, cell: CellRecord) -> bool:
        return bool(np.nanmin(cell["values"]["code_version"]) != self.manifest.code_version)

    def is_intact(self, position: Position, record: CellRecord) -> bool:
        """Reads every chunk of the record's results."""
        try:
            if record.get("page_rows"):
                Pages(self.store, position, record).verify()
            names = record.get("arrays", ())
            return all(self.store.get(on_side(record, name), position) for name in names)
        except DamagedChunk:
            return False
