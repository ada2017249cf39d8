"""Fits a workflow to a store: new axis values grow it, and any other difference is refused."""

import warnings
from collections.abc import Iterator
from itertools import product
from typing import Any

import zarr
from zarr.codecs import ZstdCodec
from zarr.dtype import VariableLengthBytes

from ..errors import InputError
from ..workflow.axes import Axis, identity, label
from ..workflow.grid import Workflow
from ..workflow.size import check_cell_count, repays_compiling
from .aggregate import clear_root
from .chunks import LEVEL, RUN_FOLDER, Position, Store
from .manifest import Manifest, StoredAxis, deciding, find_manifest, versions, write_manifest
from .records import BULKY, RECORD, TRAINING, read_records


def planned_manifest(store: Store, workflow: Workflow) -> Manifest:
    """The manifest that this run will write. Nothing is written yet."""
    new, old = _describe(workflow), find_manifest(store)
    if old is None or _holds_nothing(store):
        return new
    if differences := list(_differences(old, new)):
        raise InputError(
            f"{store.url} holds results of other settings or code, so it was left as it is:\n"
            + "".join(f"  {difference}\n" for difference in differences)
            + "Only new axis values can be added. Name another store, or undo the change"
        )
    given = {axis.key: axis for axis in new.axes}
    axes = [_grown(axis, given[axis.key]) for axis in old.axes]
    check_cell_count([Axis(axis.key, axis.values) for axis in axes])
    sweep = {axis.key: [axis.values[index] for index in axis.order] for axis in axes}
    return old.model_copy(
        update={
            "name": new.name,
            "workflow": new.workflow | {"sweep": sweep},
            "axes": axes,
            "hashes": new.hashes | old.hashes,
            "root_checksum": None,
        }
    )


def lay_out(store: Store, manifest: Manifest) -> None:
    """Commit the manifest, and give each array under `cells/` the sweep's shape."""
    if fresh := _holds_nothing(store):
        with store.access():
            store.delete_folder(f"cells/{RECORD}")
    write_manifest(store, manifest)
    if fresh:
        clear_root(store, manifest)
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
        for folder in (RUN_FOLDER, *(f"cells/{name}" for name in (RECORD, TRAINING, *BULKY))):
            if store.local:
                store.fs.makedirs(f"{store.root}/{folder}", exist_ok=True)
            store.write(f"{folder}/zarr.json", template["zarr.json"].to_bytes())


def placed_points(
    manifest: Manifest, workflow: Workflow
) -> Iterator[tuple[Position, dict[str, Any]]]:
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


def _describe(workflow: Workflow) -> Manifest:
    spec = workflow.spec({})
    swept = [axis.key for axis in workflow.axes]
    settings = spec.model_dump()
    if "checkpoint" in swept:
        # Whatever the first checkpoint is, the axis leaves these options as the workflow has them.
        given = workflow.base.get("checkpoint")
        settings["checkpoint options"] = given | {"path": None} if isinstance(given, dict) else None
    sweep = {axis.key: axis.values for axis in workflow.axes}
    return Manifest(
        name=workflow.name,
        workflow={"name": workflow.name, **workflow.base, "sweep": sweep},
        fixed={
            key: value
            for key, value in _flattened(settings)
            if not any(f"{key}.".startswith(f"{axis}.") for axis in swept)
        },
        axes=[
            StoredAxis(
                key=axis.key,
                dimension=axis.dimension,
                values=axis.values,
                order=list(range(len(axis.values))),
            )
            for axis in workflow.axes
        ],
        trains=spec.train is not None,
        compile=repays_compiling(workflow),
        versions=versions(),
        hashes=workflow.folder.hashes,
    )


def _flattened(data: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in data.items():
        if isinstance(value, dict) and value:
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _holds_nothing(store: Store) -> bool:
    """A store in which every cell failed can start again, for example with the mended code."""
    records = read_records(store, store.positions(RECORD))
    return not store.positions(TRAINING) and all(r and r["status"] == "failed" for r in records)


def _differences(old: Manifest, new: Manifest) -> Iterator[str]:
    before, after = _comparable(old), _comparable(new)
    for key in before | after:
        was, now = before.get(key, "not set"), after.get(key, "not set")
        if identity(was) != identity(now):
            yield f"{key}: was {label(was)}, is now {label(now)}"
    for name, digest in old.hashes.items():
        if digest and new.hashes.get(name) not in (digest, None):
            yield f"{name}: its contents changed"


def _comparable(manifest: Manifest) -> dict[str, Any]:
    packages = {f"{name} version": found for name, found in deciding(manifest.versions).items()}
    return manifest.fixed | {axis.key: "an axis" for axis in manifest.axes} | packages


def _grown(old: StoredAxis, new: StoredAxis) -> StoredAxis:
    known = _places(old.values)
    values = old.values + [value for value in new.values if identity(value) not in known]
    places = _places(values)
    order = dict.fromkeys([*(places[identity(value)] for value in new.values), *old.order])
    return old.model_copy(update={"values": values, "order": list(order)})


def _places(values: list[Any]) -> dict[str, int]:
    return {identity(value): index for index, value in enumerate(values)}
