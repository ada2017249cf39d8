"""The differences in settings, code and data for which a store refuses to go on."""

import os
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from ...tasks.spec.train_settings import TrainSettings
from ..workflow.axes import identity, label
from ..workflow.schema import CellSpec, Checkpoint
from .manifest import CHECKPOINT_OPTIONS, Manifest, flattened, shared_versions

_SECTIONS: dict[str, type[BaseModel]] = {
    "": CellSpec,
    "train.": TrainSettings,
    "checkpoint.": Checkpoint,
    f"{CHECKPOINT_OPTIONS}.": Checkpoint,
}


def differences(old: Manifest, new: Manifest) -> Iterator[str]:
    before, after = _settings(old), _settings(new)
    for key in before | after:
        was, now = before.get(key, "not set"), after.get(key, "not set")
        if identity(was) != identity(now):
            yield f"{key}: was {label(was)}, is now {label(now)}"
    yield from dict.fromkeys(_changed_files(old, new))


def _settings(manifest: Manifest) -> dict[str, Any]:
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
    torch = {"torch version": shared_versions(manifest.versions)["torch"]}
    return settings | dict.fromkeys(swept, "an axis") | torch


def _changed_files(old: Manifest, new: Manifest) -> Iterator[str]:
    gone, appeared = "was there in an earlier run, and is gone", "was not there in an earlier run"
    for name in sorted(old.hashes.keys() & new.hashes.keys()):
        was, now = old.hashes[name], new.hashes[name]
        if was and was != now:
            yield f"{name}: {'its contents changed' if now else gone}"
        # A factory may write to an absolute path, such as a log.
        elif now and not was and (name in old.unwritten or not os.path.isabs(name)):
            yield f"{name}: {appeared}"
    for entry, names in new.file_sets.items():
        if names and (known := old.file_sets.get(entry)):
            yield from (f"{name}: {gone}" for name in known if name not in names)
            yield from (f"{name}: {appeared}" for name in names if name not in known)
    if not old.file_sets and _lists_every_name(old, new):
        lost = [name for name, digest in old.hashes.items() if digest and name not in new.hashes]
        yield from (f"{name}: {gone}" for name in lost if name.endswith(".py"))


def _lists_every_name(old: Manifest, new: Manifest) -> bool:
    """Whether the workflow still has each axis value that could name a file."""
    listed = {identity([axis.key, value]) for axis in new.axes for value in axis.values}
    return all(
        isinstance(value, int | float) or identity([axis.key, value]) in listed
        for axis in old.axes
        for value in axis.values
    )
