"""Fits a workflow to a store: plans how the store grows, or refuses with the differences."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product
from typing import Any, Literal

from ..errors import InputError
from ..workflow.axes import Axis, identity
from ..workflow.grid import Point, Workflow
from ..workflow.saved_agents import in_training_order
from ..workflow.size import check_cell_count
from . import earlier
from .cells import StoredCells
from .chunks import Position, Store
from .code_history import GONE, changed_code, checkpoint_files
from .compatibility import changed_settings
from .layout import may_start_afresh
from .manifest import (
    CodeVersion,
    Manifest,
    StoredAxis,
    describe,
    find_manifest,
    upgraded_versions,
    versions,
)
from .new_axes import with_new_axes
from .root import added_nodes, written_arrays

OnChange = Literal["refuse", "recompute", "accept"]

_OTHER_SETTINGS = (
    "A store can gain axes and axis values, and change train.iterations or max_trajectories. Name "
    "another store, or undo the change. To compare two values of a setting, list both under `sweep`"
)
_OTHER_CODE = (
    "Add --recompute to compute again the cells that this affects, or --accept-changes to keep "
    "them and record which cells came from which version. In Python, pass "
    'on_change="recompute" or "accept"'
)


def planned_manifest(store: Store, workflow: Workflow, on_change: OnChange = "refuse") -> Manifest:
    """The manifest that this run will write. Nothing is written yet."""
    old = find_manifest(store)
    if old is None:
        return _described(workflow)
    with store.access("read"):
        arrays = written_arrays(store, old)
        added = added_nodes(store, arrays).values()
    if may_start_afresh(store, old):
        return _described(workflow).model_copy(update={"arrays": arrays})
    workflow = with_stored_defaults(workflow, old)
    new = _described(workflow)
    lost = earlier.lost_modules(dict(old), dict(new))
    changed = changed_code(old, new) | dict.fromkeys(lost, GONE)
    provenance = _provenance(old, new, changed)
    cells = StoredCells(store, old.model_copy(update=provenance))
    gains_axis = len(new.axes) > len(old.axes)
    outdated = _outdated(cells) if changed or (gains_axis and old.earlier_code) else []
    affected = any(cells.code.uses(position, changed) for position in outdated)
    code = [f"{name}: {how}" for name, how in changed.items() if affected]
    code += _no_longer_dropped(cells, new)
    old = with_new_axes(old, new, workflow, same_code=not outdated)
    settings = list(changed_settings(old, new))
    if settings or (code and on_change == "refuse"):
        raise InputError(
            f"{store.url} holds results of other settings or code, so it was left as it is:\n"
            + "".join(f"  {difference}\n" for difference in settings + code)
            + (_OTHER_SETTINGS if settings else _OTHER_CODE)
        )
    given = {axis.key: axis for axis in new.axes}
    in_use = {dim for node in added for dim in node.get("dimension_names") or ()}
    # A cell that is kept was computed from the file as it was then.
    epochs = old.epochs | new.epochs if on_change == "recompute" else new.epochs | old.epochs
    axes = [_grown(axis, given[axis.key], axis.dimension in in_use, epochs) for axis in old.axes]
    check_cell_count([Axis(axis.key, axis.values) for axis in axes])
    sweep = {axis.key: [axis.values[index] for index in axis.order] for axis in axes}
    return new.model_copy(
        update={
            "workflow": new.workflow | {"sweep": sweep},
            "axes": axes,
            "epochs": epochs,
            "arrays": arrays,
            "compile": old.compile,
            "defaults": new.defaults | old.defaults,
            "unrecorded_limit": old.unrecorded_limit,
            "held_results": old.held_results,
            **provenance,
        }
    )


def _described(workflow: Workflow) -> Manifest:
    files = checkpoint_files(workflow)
    return describe(workflow, versions()).model_copy(update={"checkpoint_files": files})


def with_stored_defaults(workflow: Workflow, manifest: Manifest) -> Workflow:
    """A setting that the workflow leaves out keeps the default with which the store began."""
    return replace(workflow, defaults=manifest.outdated_defaults())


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


def _provenance(old: Manifest, new: Manifest, changed: Mapping[str, str]) -> dict[str, Any]:
    """The manifest's fields on code. It remembers the files of axis values no longer listed."""
    packages = old.versions | (new.versions if changed else {})
    replaced = {*changed, *(name for name in new.syntax_hashes if old.hashes.get(name))}
    syntax = {name: digest for name, digest in old.syntax_hashes.items() if name not in changed}
    before = CodeVersion(**{name: getattr(old, name) for name in CodeVersion.model_fields})
    return {
        "versions": packages | upgraded_versions(old.versions, new.versions),
        "hashes": new.hashes | {k: digest for k, digest in old.hashes.items() if k not in replaced},
        "syntax_hashes": syntax | new.syntax_hashes,
        "file_sets": old.file_sets | {k: names for k, names in new.file_sets.items() if names},
        "checkpoint_files": old.checkpoint_files | new.checkpoint_files,
        "earlier_code": [*old.earlier_code, before] if changed else old.earlier_code,
    }


def _outdated(cells: StoredCells) -> list[Position]:
    """The cells that hold work of other code than the manifest's, or may."""
    return [
        position
        for position, cell in cells
        if (cells.has_earlier_code(cell) if cell.get("values") else cell["status"] == "pending")
    ]


def _no_longer_dropped(cells: StoredCells, new: Manifest) -> list[str]:
    wanted = set(cells.manifest.drop) - set(new.drop)
    missing = wanted and wanted & {name for _, cell in cells for name in cell.get("dropped", ())}
    return [f"drop: no longer lists {name}, which stored cells lack" for name in sorted(missing)]


def _grown(
    old: StoredAxis, new: StoredAxis, keep_order: bool, epochs: Mapping[str, int]
) -> StoredAxis:
    """`keep_order` is for an axis along which a user's variable lies, which cannot be reordered."""
    known = _places(old.values)
    values = old.values + [value for value in new.values if identity(value) not in known]
    places = _places(values)
    listed = [places[identity(value)] for value in new.values]
    order = dict.fromkeys(old.order + listed if keep_order else listed + old.order)
    if old.key == "checkpoint" and epochs and not keep_order:  # A trainer deletes its former best.
        paths = in_training_order([values[index] for index in order], epochs)
        order = dict.fromkeys(places[identity(path)] for path in paths)
    return old.model_copy(update={"values": values, "order": list(order)})


def _places(values: list[Any]) -> dict[str, int]:
    return {identity(value): index for index, value in enumerate(values)}
