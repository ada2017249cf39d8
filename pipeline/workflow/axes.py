"""The axes of a sweep: their values, their dimensions' names and their coordinates."""

import glob
import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from natsort import natsorted

from ...tasks.spec.results import VARIABLES
from ..errors import InputError, suggestion

MAX_AXIS_VALUES = 100_000

_RANGE_KEYS = ("linear", "log", "points")
_RANGE_FORM = "a range is {linear: [first, last], points: N} or {log: [first, last], points: N}"


@dataclass(frozen=True)
class Axis:
    key: str
    values: list[Any]

    @property
    def dimension(self) -> str:
        name = re.sub(r"\W", "_", self.key)
        taken = {dim for variable in VARIABLES.values() for dim in variable.dims}
        return f"{name}_setting" if name in VARIABLES or name in taken else name


def expand(key: str, given: Any, folder: Path) -> list[Any]:
    """The values that a list, a range or a checkpoint pattern stands for."""
    if key == "checkpoint" and isinstance(given, str | list):
        items = [given] if isinstance(given, str) else given
        values = [path for item in items for path in _matches(item, folder)]
    elif isinstance(given, dict):
        values = _range(given)
    elif isinstance(given, list) or given is None:
        values = given or []
    else:
        raise InputError(f"needs a list or a range, found {given!r}; write [{given}]")
    if not values:
        raise InputError("has no values; add one, or remove the axis")
    if len(values) > MAX_AXIS_VALUES:
        raise InputError(f"has {len(values):,} values; the limit is {MAX_AXIS_VALUES:,}")
    if any(isinstance(value, float) and math.isnan(value) for value in values):
        raise InputError("NaN cannot be a coordinate; remove it")
    return values


def is_pattern(path: str, folder: Path) -> bool:
    return glob.has_magic(path) and not (folder / path).is_file()


def _matches(pattern: Any, folder: Path) -> list[Any]:
    if not isinstance(pattern, str) or not is_pattern(pattern, folder):
        return [pattern]
    found = glob.glob(str(Path(pattern).expanduser()), root_dir=folder, recursive=True)
    if paths := [Path(path).as_posix() for path in found if (folder / path).is_file()]:
        return natsorted(sorted(paths))
    raise InputError(f"no file in {folder} matches {pattern!r}")


def _range(given: dict[str, Any]) -> list[Any]:
    for key in given.keys() - _RANGE_KEYS:
        raise InputError(f"unknown key {key!r}; {suggestion(key, _RANGE_KEYS)} ({_RANGE_FORM})")
    ends, points = given.get("linear", given.get("log")), given.get("points")
    two_ends = isinstance(ends, list) and len(ends) == 2
    if len(given) != 2 or not two_ends or not all(map(_is_finite, [*(ends or []), points])):
        raise InputError(f"{_RANGE_FORM}; found {label(given)}")
    assert isinstance(ends, list)
    assert isinstance(points, int | float)
    if points != int(points) or not 2 <= points <= MAX_AXIS_VALUES:
        raise InputError(f"points must be a whole number from 2 to {MAX_AXIS_VALUES:,}: {points}")
    if "log" in given and min(ends) <= 0:
        raise InputError(f"a logarithmic range needs positive ends, found {ends}")
    first, last = map(float, ends)
    exact = (np.geomspace if "log" in given else np.linspace)(first, last, int(points))
    if "linear" in given:
        exact[np.abs(exact) < 1e-14 * abs(last - first)] = 0
    # Rounded, so that 100 is 100: it can be selected, and a finer range finds it finished.
    values = [float(f"{value:.12g}") for value in exact]
    whole = all(isinstance(end, int) for end in ends) and all(map(float.is_integer, values))
    return [int(value) for value in values] if whole else values


def _is_finite(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def identity(value: Any) -> str:
    """Text that is equal for equal values: 10 is 10.0, and the order of keys does not matter."""
    return json.dumps(_whole_floats(value), sort_keys=True)


def _whole_floats(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _whole_floats(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_whole_floats(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def label(value: Any) -> str:
    """A value as a person would type it in YAML. A factory without arguments is its name."""
    if isinstance(value, dict):
        if list(value) == ["name"]:
            return label(value["name"])
        return "{" + ", ".join(f"{key}: {label(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(label, value)) + "]"
    return value if isinstance(value, str) else json.dumps(value)


def coordinate(values: list[Any]) -> np.ndarray:
    """Numbers stay numbers and flags stay flags. Anything else becomes text."""
    kinds = set(map(type, values))
    if kinds <= {int, float} or kinds == {bool}:
        array = np.array(values)
        if array.dtype != object:
            return array
    return np.array([label(value) for value in values], dtype=object)
