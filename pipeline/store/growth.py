"""Fits a workflow to a store: new axis values grow it, and any other difference is refused."""

import json
import warnings
from collections.abc import Iterator
from itertools import product
from typing import Any

import zarr
from zarr.codecs import ZstdCodec
from zarr.dtype import VariableLengthBytes

from ..errors import InputError
from ..workflow.axes import Axis, identity
from ..workflow.grid import Point, Workflow
from ..workflow.size import check_cell_count
from .chunks import LEVEL, RUN_FOLDER, Position, Store
from .compatibility import differences
from .manifest import Manifest, StoredAxis, describe, find_manifest, versions, write_manifest
from .nodes import write_node
from .records import BULKY, RECORD, TRAINING, read_records
from .root import added_nodes, clear_arrays, consolidate, written_arrays

_ARRAYS = (RECORD, TRAINING, *BULKY)


def planned_manifest(store: Store, workflow: Workflow) -> Manifest:
    """The manifest that this run will write. Nothing is written yet."""
    new, old = describe(workflow, versions()), find_manifest(store)
    if old is None:
        return new
    with store.access("read"):
        new.arrays = written_arrays(store, old)
        added = added_nodes(store, new.arrays).values()
    if _holds_nothing(store):
        return new
    if found := list(differences(old, new)):
        raise InputError(
            f"{store.url} holds results of other settings or code, so it was left as it is:\n"
            + "".join(f"  {difference}\n" for difference in found)
            + "Only new axis values can be added. Name another store, or undo the change"
        )
    given = {axis.key: axis for axis in new.axes}
    in_use = {dim for node in added for dim in node.get("dimension_names") or ()}
    axes = [_grown(axis, given[axis.key], axis.dimension in in_use) for axis in old.axes]
    check_cell_count([Axis(axis.key, axis.values) for axis in axes])
    sweep = {axis.key: [axis.values[index] for index in axis.order] for axis in axes}
    if old.versions["gradsweep"] != new.versions["gradsweep"]:
        old.versions.setdefault("gradsweep_first", old.versions["gradsweep"])
    return new.model_copy(
        update={
            "workflow": new.workflow | {"sweep": sweep},
            "axes": axes,
            "compile": old.compile,
            "versions": old.versions | {"gradsweep": new.versions["gradsweep"]},
            "hashes": new.hashes | old.hashes,
            "file_sets": old.file_sets | {k: names for k, names in new.file_sets.items() if names},
        }
    )


def initialize_store(store: Store, manifest: Manifest) -> None:
    """Commit the manifest, and give each array under `cells/` the sweep's shape."""
    old, fresh = find_manifest(store), _holds_nothing(store)
    with store.access():
        for name in _ARRAYS if old else ():
            # A cell that the manifest does not know would be taken for the next new value.
            for position in store.positions(name):
                if fresh or (old and not old.contains(position)):
                    store.remove(name, position)
        write_manifest(store, manifest)
        if fresh:
            consolidate(store, manifest, {}, manifest.arrays or ())
            clear_arrays(store, manifest.arrays or ())
    dimensions = [axis.dimension for axis in manifest.axes]
    with store.access(), warnings.catch_warnings(action="ignore"):
        template: dict[str, Any] = {}
        zarr.create_array(
            template,
            shape=manifest.shape,
            chunks=(1,) * len(dimensions),
            dtype=VariableLengthBytes(),
            compressors=ZstdCodec(level=LEVEL, checksum=True),
            chunk_key_encoding={"name": "default", "separator": "."},
            dimension_names=dimensions,
        )
        # The run's folder is declared as an array too, so that Zarr readers do not look inside.
        for folder in (RUN_FOLDER, *(f"cells/{name}" for name in _ARRAYS)):
            write_node(store, folder, json.loads(template["zarr.json"].to_bytes()))


def placed_points(manifest: Manifest, workflow: Workflow) -> Iterator[tuple[Position, Point]]:
    """Each of the workflow's cells: its position in the store, and its value on each axis."""
    given = {axis.key: axis.values for axis in workflow.axes}
    # Seeds vary fastest and simulators slowest, so that workers can reuse a simulator.
    keys = sorted(given, key=lambda key: not key.startswith("env"))
    places = {axis.key: _places(axis.values) for axis in manifest.axes}
    pairs = [[(places[key][identity(value)], value) for value in given[key]] for key in keys]
    stored_order = [keys.index(axis.key) for axis in manifest.axes]
    for choice in product(*pairs):
        point = {key: value for key, (_, value) in zip(keys, choice, strict=True)}
        yield tuple(choice[index][0] for index in stored_order), point


def _holds_nothing(store: Store) -> bool:
    """A store in which every cell failed can start again, for example with corrected code."""
    records = read_records(store, store.positions(RECORD))
    return not store.positions(TRAINING) and all(r and r["status"] == "failed" for r in records)


def _grown(old: StoredAxis, new: StoredAxis, keep_order: bool) -> StoredAxis:
    """`keep_order` is for an axis along which a user's variable lies, which cannot be reordered."""
    known = _places(old.values)
    values = old.values + [value for value in new.values if identity(value) not in known]
    places = _places(values)
    listed = [places[identity(value)] for value in new.values]
    order = dict.fromkeys(old.order + listed if keep_order else listed + old.order)
    return old.model_copy(update={"values": values, "order": list(order)})


def _places(values: list[Any]) -> dict[str, int]:
    return {identity(value): index for index, value in enumerate(values)}
