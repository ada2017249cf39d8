"""The differences in settings, code and data between a store and a workflow."""

import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from ...tasks.spec.train_settings import TrainSettings
from ...tasks.stats.stopping import CERTAIN, CLOSE
from ..workflow.axes import identity, label
from ..workflow.comments import only_gained_comments
from ..workflow.schema import CellSpec, Checkpoint
from .manifest import CHECKPOINT_OPTIONS, Manifest, flattened, shared_versions
from .records import Record

_AXIS = "an axis"
_SECTIONS: dict[str, type[BaseModel]] = {
    "": CellSpec,
    "train.": TrainSettings,
    "checkpoint.": Checkpoint,
    f"{CHECKPOINT_OPTIONS}.": Checkpoint,
}


# The limits that may be raised on a store, and for each whether a finished cell then goes on.
RAISABLE: dict[str, Callable[[Record], bool]] = {
    "train.iterations": lambda record: True,
    "max_trajectories": lambda record: record["values"].get("stop_reason") not in (CERTAIN, CLOSE),
}


def raised_limits(old: Manifest, new: Manifest) -> list[str]:
    # In a training, larger batches would have changed every update.
    keys = [key for key in RAISABLE if key.startswith("train.") == old.trains]
    before = stored_settings(old)
    # A store with no `max_trajectories` may be given one.
    limits = {key: (before.get(key, _AXIS) or 0, new.fixed.get(key) or 0) for key in keys}
    return [key for key, (was, now) in limits.items() if was != _AXIS and now > was]


def changed_settings(old: Manifest, new: Manifest) -> Iterator[str]:
    before, after, raised = stored_settings(old), stored_settings(new), raised_limits(old, new)
    for key in before | after:
        was, now = before.get(key, "not set"), after.get(key, "not set")
        if identity(was) != identity(now) and key not in raised:
            unknown = ", and its value in the stored cells is not known" * (now == _AXIS)
            yield f"{key}: was {label(was)}, is now {label(now)}{unknown}"


def changed_code(old: Manifest, new: Manifest, code: Mapping[str, bytes]) -> dict[str, str]:
    """How each file, or torch, has changed. `code` holds the Python files as they are now."""
    changed = dict(_changed_files(old, new, code))
    was, now = (shared_versions(manifest.versions)["torch"] for manifest in (old, new))
    return changed if was == now else changed | {"torch version": f"was {was}, is now {now}"}


def stored_settings(manifest: Manifest) -> dict[str, Any]:
    """With the defaults of settings that did not exist when the manifest was written."""
    swept = [axis.key for axis in manifest.axes]
    settings = dict(manifest.fixed)
    if "checkpoint" in swept:
        settings.pop(CHECKPOINT_OPTIONS, None)
        settings[f"{CHECKPOINT_OPTIONS}.path"] = None
    given = [f"{key}." for key in (*settings, *swept)]
    for prefix, model in _SECTIONS.items():
        if not any(key.startswith(prefix) for key in settings if f"{key}." != prefix):
            continue
        for name, field in model.model_fields.items():
            if not field.is_required() and not any(k.startswith(f"{prefix}{name}.") for k in given):
                default = to_jsonable_python(field.get_default(call_default_factory=True))
                settings |= flattened({name: default}, prefix)
    return settings | dict.fromkeys(swept, _AXIS)


def _changed_files(
    old: Manifest, new: Manifest, code: Mapping[str, bytes]
) -> Iterator[tuple[str, str]]:
    gone, appeared = "was there in an earlier run, and is gone", "was not there in an earlier run"
    for name in sorted(old.hashes.keys() & new.hashes.keys()):
        was, now = old.hashes[name], new.hashes[name]
        if was and was != now:
            if name in old.syntax_hashes:
                same = old.syntax_hashes[name] == new.syntax_hashes.get(name)
            else:
                same = name in code and only_gained_comments(code[name], was)
            if not same:
                yield name, "its contents changed" if now else gone
        # A factory may write to an absolute path, such as a log.
        elif now and not was and (name in old.unwritten or not os.path.isabs(name)):
            yield name, appeared
    for entry, names in new.file_sets.items():
        if names and (known := old.file_sets.get(entry)):
            yield from ((name, gone) for name in known if name not in names)
            yield from ((name, appeared) for name in names if name not in known)
    if not old.file_sets and _lists_every_name(old, new):
        lost = [name for name, digest in old.hashes.items() if digest and name not in new.hashes]
        yield from ((name, gone) for name in lost if name.endswith(".py"))


def _lists_every_name(old: Manifest, new: Manifest) -> bool:
    """Whether the workflow still has each axis value that could name a file."""
    listed = {identity([axis.key, value]) for axis in new.axes for value in axis.values}
    return all(
        isinstance(value, int | float) or identity([axis.key, value]) in listed
        for axis in old.axes
        for value in axis.values
    )
