"""The differences in settings between a store and a workflow."""

from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from ...tasks.spec.train_settings import TrainSettings
from ..workflow.axes import identity, label
from ..workflow.schema import CellSpec, Checkpoint
from .manifest import CHECKPOINT_OPTIONS, Manifest, flattened

_AXIS = "an axis"
_SECTIONS: dict[str, type[BaseModel]] = {
    "": CellSpec,
    "train.": TrainSettings,
    "checkpoint.": Checkpoint,
    f"{CHECKPOINT_OPTIONS}.": Checkpoint,
}


def changed_settings(old: Manifest, new: Manifest) -> Iterator[str]:
    before, after = stored_settings(old), stored_settings(new)
    # In a training, another `max_trajectories` would have changed every update.
    limit = "train.iterations" if old.trains else "max_trajectories"
    for key in before | after:
        was, now = before.get(key, "not set"), after.get(key, "not set")
        is_limit = key == limit and not {was, now} & {_AXIS, "not set"}
        if identity(was) != identity(now) and not is_limit:
            unknown = ", and its value in the stored cells is not known" * (now == _AXIS)
            yield f"{key}: was {label(was)}, is now {label(now)}{unknown}"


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
