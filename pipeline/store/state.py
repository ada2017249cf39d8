"""The saved state from which a cell that is computed in segments goes on."""

import io
import json
from dataclasses import dataclass

import numpy as np

from ...tasks.spec.results import Result
from .chunks import DamagedChunk, Position, Store
from .records import first_versions

STATE = "training"


@dataclass(frozen=True)
class SavedState:
    content: bytes
    page_rows: int = 0
    # Release 0.1.0 kept a training's results beside its state, with `iteration` in front.
    history: Result | None = None


def write_state(store: Store, position: Position, content: bytes, page_rows: int = 0) -> None:
    buffer = io.BytesIO()
    np.savez(buffer, _state=np.frombuffer(content, np.uint8), _page_rows=page_rows)
    store.put(STATE, position, buffer.getvalue())


def read_state(store: Store, position: Position) -> SavedState | None:
    """None if there is none, or if it is damaged. The cell then starts from its beginning."""
    try:
        chunk = store.get(STATE, position)
    except DamagedChunk:
        return None
    if chunk is None:
        return None
    arrays = dict(np.load(io.BytesIO(chunk)))
    content = arrays.pop("_state").tobytes()
    if "_page_rows" in arrays:
        return SavedState(content, int(arrays["_page_rows"]))
    labels = json.loads(arrays.pop("_labels").item())
    values = arrays | first_versions(arrays["trajectory_count"])
    return SavedState(content, history=Result(values, labels))
