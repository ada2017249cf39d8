"""Decides, before a run computes anything, which cells need work and where each goes on from."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from importlib.metadata import version

from ...tasks.spec.results import METHOD_VERSION
from .cells import StoredCells
from .chunks import Position
from .keeper import begin_draft, mark_damage, restore_record
from .records import CellRecord, Status, kept_and_draft, read_each, trajectories_used
from .state import read_training, saved_count


@dataclass
class CellSurvey:
    status: dict[Position, Status] = field(default_factory=dict)
    """Of the cells with anything stored. Here a result that is to be renewed is not done."""
    trajectories: int = 0
    """That the done cells used."""
    beyond_limit: int = 0
    """How many done cells went further than their limit now allows."""


def survey(cells: StoredCells, recompute: bool) -> CellSurvey:
    """Reads every stored cell in full, and notes in its record any damage that it finds."""

    def checked(position: Position) -> CellRecord:
        record = cells.record(position)
        if record["status"] == "done":
            trained = not cells.manifest.trains or read_training(cells.store, position, record)
            intact = trained and cells.is_intact(position, record)
            mark_damage(cells.store, position, record, not intact)
            record["damaged"] = not intact
        elif record.get("iterations"):
            restore_record(cells.store, position, record)
        return cells.read(position, record)

    found, positions = CellSurvey(), cells.positions()
    for position, cell in zip(positions, read_each(checked, cells.store, positions), strict=True):
        found.status[position] = cell["status"]
        if cell["status"] == "done" and recompute and cells.is_stale(cell):
            found.status[position] = "failed" if cell["error"] else "pending"
        elif cell["status"] == "done":
            found.trajectories += trajectories_used(cell)
            found.beyond_limit += cells.exceeds_limit(position, cell)
    return found


def stats_stamp(cells: StoredCells, position: Position) -> str:
    """Names the code of a growing batch. Saved stats with another stamp are not used."""
    return f"{version('gradsweep')} {METHOD_VERSION} {cells.code.same_versions(position)[0]}"


def prepare_drafts(
    cells: StoredCells, wanted: Iterable[Position], stored: set[Position], recompute: bool
) -> None:
    """Let each training or growing batch go on from the furthest saved state that suits it."""
    for position in filter(cells.manifest.limit, wanted):
        best, best_rank = None, (False, 0)
        for place, record in _starting_points(cells, position, stored):
            if (rank := _rank(cells, position, place, record, recompute)) > best_rank:
                best, best_rank = (place, record), rank
        if best is None and position not in stored:
            continue
        own = kept_and_draft(cells.record(position))[1]
        if best and best[0] == position and best[1] == own:
            restore_record(cells.store, position, best[1])
        else:
            begin_draft(cells.store, position, best)


def _starting_points(
    cells: StoredCells, position: Position, stored: set[Position]
) -> Iterator[tuple[Position, CellRecord]]:
    """The cell's draft and result, and along an axis of `train.iterations` its neighbours'."""
    places = [position]
    for index, axis in enumerate(cells.manifest.axes):
        if axis.key == "train.iterations":
            others = (i for i in range(len(axis.values)) if i != position[index])
            places += [(*position[:index], i, *position[index + 1 :]) for i in others]
    for place in filter(stored.__contains__, places):
        yield from ((place, part) for part in kept_and_draft(cells.record(place))[::-1] if part)


def _rank(
    cells: StoredCells, position: Position, place: Position, record: CellRecord, recompute: bool
) -> tuple[bool, int]:
    """Whether the state at `place` is up to date, and how far it is. (False, 0) if it is no use."""
    limit, useless = cells.manifest.limit(position), (False, 0)
    if not cells.manifest.trains:
        count = saved_count(cells.store, place, record, stats_stamp(cells, position))
        return (True, count) if 0 < count <= limit else useless
    state = read_training(cells.store, place, record)
    if not state or not 0 < state.iterations <= limit or not cells.is_intact(place, record):
        return useless
    if not state.rows and state.iterations > record.get("iterations", 0):
        return useless
    fresh = not cells.is_stale(cells.joined(place, record))
    return (fresh, state.iterations) if fresh or not recompute else useless
