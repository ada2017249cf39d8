"""The saved state from which a training or a growing batch goes on."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...tasks.spec.results import Result
from . import earlier
from .chunks import DamagedChunk, Position, Store
from .keeper import Draft
from .packing import packed, unpacked
from .records import STATE, CellRecord, on_side


@dataclass(frozen=True)
class TrainingState:
    content: bytes
    iterations: int
    """That it has made. At most that many, if it does not say."""
    page_rows: int = 0
    rows: Sequence[Result] = ()
    """The results so far, if it holds them in place of pages."""


def write_training(draft: Draft, state: TrainingState) -> None:
    content = np.frombuffer(state.content, np.uint8)
    _write(draft, _state=content, _iterations=state.iterations, _page_rows=state.page_rows)


def read_training(store: Store, position: Position, record: CellRecord) -> TrainingState | None:
    """None if there is none, or if it is damaged."""
    if "_state" not in (arrays := _read(store, position, record)):
        return None
    content = arrays["_state"].tobytes()
    if rows := earlier.rows_in_state(arrays):
        return TrainingState(content, len(rows), rows=rows)
    iterations = int(arrays.get("_iterations", record.get("iterations", 0)))
    return TrainingState(content, iterations, int(arrays["_page_rows"]))


def write_stats(draft: Draft, stamp: str, count: int, stats: object) -> None:
    """`stamp` names the code that made these merged stats of `count` trajectories."""
    _write(draft, _stamp=stamp, _count=count, **packed(stats))


def saved_count(store: Store, position: Position, record: CellRecord, stamp: str) -> int:
    """How many trajectories the saved stats hold, or 0 if there are none with this stamp."""
    return _count(_read(store, position, record), stamp)


def read_stats(draft: Draft, stamp: str, count: int) -> list[Any]:
    """The saved stats in a list, or none unless they hold `count` trajectories."""
    arrays = _read(draft.store, draft.position, draft.record)
    return [unpacked(arrays)] if _count(arrays, stamp) == count else []


def _count(arrays: Any, stamp: str) -> int:
    return int(arrays["_count"]) if "_stamp" in arrays and arrays["_stamp"] == stamp else 0


def _write(draft: Draft, **arrays: Any) -> None:
    buffer = io.BytesIO()
    np.savez(buffer, allow_pickle=False, **arrays)
    draft.put(STATE, buffer.getvalue())


def _read(store: Store, position: Position, record: CellRecord) -> Any:
    try:
        chunk = store.get(on_side(record, STATE), position)
    except DamagedChunk:
        return {}
    return {} if chunk is None else np.load(io.BytesIO(chunk))
