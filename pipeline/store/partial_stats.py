"""The merged stats of a cell whose batch may grow, so that it goes on where it stopped."""

import dataclasses
import io
import pickle
from typing import Any

from .chunks import Position, Store
from .state import read_state, write_state

Stamp = tuple[object, ...]
"""The versions of gradsweep and of the user's code. Stats with another stamp are not used."""

_OUR_RECORDS = ("gradsweep.tasks.stats.", "gradsweep.tasks.spec.")
_ARRAYS = {
    ("numpy", "dtype"),
    ("numpy", "ndarray"),
    ("numpy._core.multiarray", "_reconstruct"),
    ("numpy._core.multiarray", "scalar"),
}


class _RecordsOnly(pickle.Unpickler):
    """A store may come from anyone, so it can hold arrays and our own records, and no code."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in _ARRAYS:
            return super().find_class(module, name)
        found = super().find_class(module, name) if module.startswith(_OUR_RECORDS) else None
        if dataclasses.is_dataclass(found) and found.__module__ == module:
            return found
        raise pickle.UnpicklingError(f"a cell's saved stats may not hold {module}.{name}")


def write_stats(store: Store, position: Position, stamp: Stamp, count: int, stats: object) -> None:
    write_state(store, position, b"".join(pickle.dumps(x, 4) for x in ((stamp, count), stats)))


def saved_count(store: Store, position: Position, stamp: Stamp) -> int:
    """How many trajectories the saved stats hold, or 0 if there are none to use."""
    return _opened(store, position, stamp)[0]


def read_stats(store: Store, position: Position, stamp: Stamp, count: int) -> list[Any]:
    """The saved stats in a list, or none unless they hold `count` trajectories."""
    found, rest = _opened(store, position, stamp)
    return [_RecordsOnly(rest).load()] if found == count else []


def _opened(store: Store, position: Position, stamp: Stamp) -> tuple[int, io.BytesIO]:
    state = read_state(store, position)
    content = io.BytesIO(state.content if state else b"")
    found, count = _RecordsOnly(content).load() if state else (stamp, 0)
    return count if found == stamp else 0, content
