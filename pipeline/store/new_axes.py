"""Turns a store's fixed setting into an axis, whose first value is the one that its cells have."""

from collections.abc import Mapping
from typing import Any

from ..workflow.axes import Axis, identity
from ..workflow.grid import Workflow, with_value
from .compatibility import stored_settings
from .manifest import CHECKPOINT_OPTIONS, Manifest, StoredAxis, flattened

_UNKNOWN = object()


def with_new_axes(old: Manifest, new: Manifest, workflow: Workflow, same_code: bool) -> Manifest:
    """`old` as if it had had the workflow's new axes, where their old value can be told."""
    swept = [axis.key for axis in new.axes]
    settings, axes, fixed = stored_settings(old), list(old.axes), dict(old.fixed)
    place = 0
    for axis in workflow.axes:
        keys = [stored.key for stored in axes]
        if axis.key in keys:
            place = keys.index(axis.key) + 1
            continue
        value = _old_value(axis, settings, swept, workflow)
        role = axis.key.rpartition(".")[0]
        # The factory's default is the old value only if this is the factory that the cells used.
        if value is _UNKNOWN and same_code and f"{role}.name" in old.fixed.keys() & new.fixed:
            value = workflow.folder.argument_defaults.get(axis.key, _UNKNOWN)
            value = next((listed for listed in axis.values if listed == value), value)
        if value is _UNKNOWN or any(_within(axis.key, stored.key) for stored in old.axes):
            continue
        if axis.key == "checkpoint":
            fixed |= _checkpoint_options(old if value else new)
        fixed = {key: item for key, item in fixed.items() if not _within(key, axis.key)}
        added = StoredAxis(key=axis.key, dimension=axis.dimension, values=[value], order=[0])
        axes.insert(place, added)
        place += 1
    return old.model_copy(update={"axes": axes, "fixed": fixed})


def _old_value(
    axis: Axis, settings: Mapping[str, Any], swept: list[str], workflow: Workflow
) -> Any:
    """As the workflow spells it, if it lists it: `mlp` and `{name: mlp}` are one value."""
    if axis.key == "checkpoint":
        return settings.get("checkpoint.path", None if "checkpoint" in settings else _UNKNOWN)
    finer = [key for key in swept if key.startswith(f"{axis.key}.")]

    def part(flat: Mapping[str, Any], without: list[str]) -> dict[str, Any]:
        inside = (key for key in flat if _within(key, axis.key))
        return {key: flat[key] for key in inside if not any(_within(key, f) for f in without)}

    if not (old := part(settings, finer)):
        return _UNKNOWN
    for value in axis.values:
        listed = dict(flattened(workflow.spec({axis.key: value}).model_dump()))
        if identity(part(listed, finer)) == identity(old):
            return value
    nested: dict[str, Any] = {}
    for key, value in old.items():
        nested = with_value(nested, "value" + key.removeprefix(axis.key), value)
    value = nested["value"]
    return value["name"] if isinstance(value, dict) and list(value) == ["name"] else value


def _checkpoint_options(manifest: Manifest) -> dict[str, Any]:
    """`unpickle` and `loader`, under the name that they have beside a `checkpoint` axis."""
    return {
        f"{CHECKPOINT_OPTIONS}.{option}": value
        for key, value in manifest.fixed.items()
        for section, _, option in [key.partition(".")]
        if section in ("checkpoint", CHECKPOINT_OPTIONS) and option not in ("", "path")
    }


def _within(key: str, section: str) -> bool:
    return f"{key}.".startswith(f"{section}.")
