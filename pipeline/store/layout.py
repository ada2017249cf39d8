"""Brings `cells/` into line with a run's manifest, in steps of which each is safe to kill.

Writing the manifest is the one step that commits. Before it, the store is a valid one for the old
manifest, and after it for the new.
"""

import json
import warnings
from functools import partial
from typing import Any

import zarr
from zarr.codecs import ZstdCodec
from zarr.dtype import VariableLengthBytes

from .chunks import LEVEL, RUN_FOLDER, Position, Store
from .keeper import clear_unfinished, holds_results, rearrange
from .manifest import Manifest, find_manifest, write_manifest
from .nodes import write_node
from .records import BULKY, HISTORY, RECORD, SECOND, STATE
from .root import clear_arrays, consolidate


def initialize_store(store: Store, manifest: Manifest) -> None:
    old = find_manifest(store)
    with store.access():
        if old is None or may_start_afresh(store, old):
            clear_unfinished(store)
            write_manifest(store, manifest)
            consolidate(store, manifest, {}, manifest.arrays or ())
            clear_arrays(store, manifest.arrays or ())
        else:
            moved = partial(_new_position, old, manifest)
            rearrange(store, moved, commit=partial(write_manifest, store, manifest))
        _declare_arrays(store, manifest)


def may_start_afresh(store: Store, manifest: Manifest) -> bool:
    """A store that never held a result can take any workflow, such as one with a bug fixed."""
    return not manifest.held_results and not holds_results(store)


def _new_position(old: Manifest, new: Manifest, position: Position) -> Position | None:
    """If the sweep has gained axes, a cell goes to the first value of each."""
    if not old.contains(position):
        return None
    places = {axis.key: index for axis, index in zip(old.axes, position, strict=True)}
    return tuple(places.get(axis.key, 0) for axis in new.axes)


def _declare_arrays(store: Store, manifest: Manifest) -> None:
    """Give each array under `cells/` the sweep's shape."""
    dimensions = [axis.dimension for axis in manifest.axes]
    template: dict[str, Any] = {}
    with warnings.catch_warnings(action="ignore"):
        zarr.create_array(
            template,
            shape=manifest.shape,
            chunks=(1,) * len(dimensions),
            dtype=VariableLengthBytes(),
            compressors=ZstdCodec(level=LEVEL, checksum=True),
            chunk_key_encoding={"name": "default", "separator": "."},
            dimension_names=dimensions,
        )
    # The other folders are declared too, so that Zarr does not look inside.
    names = (*BULKY, STATE, RECORD, HISTORY, SECOND.rstrip("/"))
    for folder in (RUN_FOLDER, *(f"cells/{name}" for name in names)):
        write_node(store, folder, json.loads(template["zarr.json"].to_bytes()))
