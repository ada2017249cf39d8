"""gradsweep's frozen records as named arrays, with a JSON outline of how they nest.

A store may come from anyone, so reading one builds only arrays, containers and these records.
"""

import dataclasses
import json
from collections.abc import Mapping
from importlib import import_module
from typing import Any

import numpy as np

_PACKAGES = ("gradsweep.tasks.stats.", "gradsweep.tasks.spec.")
_CONTAINERS = {kind.__name__: kind for kind in (tuple, list, set, frozenset)}


def packed(value: object) -> dict[str, Any]:
    arrays: dict[str, Any] = {}

    def outline(item: Any) -> Any:
        if isinstance(item, np.ndarray) and item.dtype == object:
            return ["objects", item.shape, outline(item.ravel().tolist())]
        if isinstance(item, np.ndarray | np.generic):
            arrays[name := f"array_{len(arrays)}"] = item
            return ["array" if isinstance(item, np.ndarray) else "scalar", name]
        if item is None or isinstance(item, bool | int | float | str):
            return item
        if isinstance(item, Mapping):
            return ["dict", *([outline(key), outline(part)] for key, part in item.items())]
        kind = type(item)
        if kind in _CONTAINERS.values():
            return [kind.__name__, *map(outline, item)]
        names = _field_names(_record_class(kind.__module__, kind.__name__))
        fields = {name: outline(getattr(item, name)) for name in names}
        return ["record", kind.__module__, kind.__name__, fields]

    return {"_outline": json.dumps(outline(value)).encode()} | arrays


def unpacked(arrays: Mapping[str, Any]) -> Any:
    def built(item: Any) -> Any:
        match item:
            case ["array", name]:
                return arrays[name]
            case ["scalar", name]:
                return arrays[name][()]
            case ["objects", shape, parts]:
                return np.fromiter(built(parts), object).reshape(shape)
            case ["dict", *pairs]:
                return {built(key): built(part) for key, part in pairs}
            case ["record", module, name, fields]:
                return _record_class(module, name)(**{k: built(v) for k, v in fields.items()})
            case [kind, *parts]:
                return _CONTAINERS[kind](map(built, parts))
        return item

    return built(json.loads(arrays["_outline"].item()))


def _record_class(module: str, name: str) -> Any:
    found = getattr(import_module(module), name, None) if module.startswith(_PACKAGES) else None
    is_record = dataclasses.is_dataclass(found) or hasattr(found, "_fields")
    if not (isinstance(found, type) and is_record and found.__module__ == module):
        raise TypeError(f"a cell's saved stats cannot hold {module}.{name}")
    return found


def _field_names(kind: Any) -> list[str]:
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind) if field.init]
    return list(kind._fields)
