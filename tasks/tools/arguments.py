"""Reaches the tensors in a user's arguments, and describes a wrong one."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

from torch import Tensor


def replace_tensors(value: Any, replace: Callable[[Tensor], Tensor]) -> Any:
    """`value` with each tensor in its mappings, lists, tuples and dataclasses replaced.

    Torch's pytrees would skip dataclasses and subclasses, and copy every list. Here a container
    in which nothing changes stays the same object, so a function can still append to its log.
    """
    if isinstance(value, Tensor):
        return replace(value)
    items = _items(value)
    replaced = {key: replace_tensors(item, replace) for key, item in items.items()}
    changed = {key: item for key, item in replaced.items() if item is not items[key]}
    if not changed:
        return value
    if isinstance(value, tuple):
        return getattr(value, "_make", type(value))(replaced.values())
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return replaced
    rebuilt = copy.copy(value)
    for key, item in changed.items():
        if isinstance(value, Mapping | list):
            rebuilt[key] = item
        else:
            object.__setattr__(rebuilt, key, item)  # The dataclass may be frozen.
    return rebuilt


def described(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{value.dtype} of shape {list(value.shape)}"
    return type(value).__name__


def _items(value: Any) -> dict[Any, Any]:
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return {}
