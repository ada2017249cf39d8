"""Sets of settings, in words."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import xarray as xr

from ..errors import plain
from .wording import counted, label, listed, number, where


def positions(mask: xr.DataArray) -> Iterator[dict[str, int]]:
    """An `isel` argument for each place where the mask holds."""
    for index in np.argwhere(mask.values):
        yield dict(zip(map(str, mask.dims), index.tolist(), strict=True))


def coordinates(source: xr.DataArray | xr.Dataset, position: dict[str, int]) -> dict[str, Any]:
    """The axis values at a position. Axes with only one value are left out."""
    return {axis: source[axis].values[k] for axis, k in position.items() if source.sizes[axis] > 1}


def at(source: xr.DataArray | xr.Dataset, position: dict[str, int]) -> str:
    """Such as " at horizon=8", or nothing when there is only one place."""
    text = where(coordinates(source, position))
    return f" at {text}" if text else ""


def extreme(values: xr.DataArray, pick: Callable[[np.ndarray], Any]) -> dict[str, int]:
    """The position that `np.nanargmin` or `np.nanargmax` picks."""
    index = np.unravel_index(pick(values.values), values.shape)
    return dict(zip(map(str, values.dims), map(int, index), strict=True))


def among(mask: xr.DataArray, known: xr.DataArray) -> str:
    """Such as " in 2 of 6 settings (those with horizon=32)", or nothing for a lone setting."""
    count, total = int(mask.sum()), int(known.sum())
    if known.size == 1:
        return ""
    if count == total:
        every = {1: "the one setting", 2: "both settings"}.get(total, f"all {total:,} settings")
        return f" in {every}" + ("" if total == known.size else " measured")
    text = f" in {count:,} of {counted(total, 'setting')}"
    for axis in mask.dims:
        along = mask.any([other for other in mask.dims if other != axis])
        if int(along.sum()) <= 4 and int(along.broadcast_like(mask).sum()) == count:
            values = listed(map(label, mask[axis].values[along.values]))
            return f"{text} ({plain(str(axis))}={values})"
    if count <= 2:
        return f"{text} ({'; '.join(where(coordinates(mask, p)) for p in positions(mask))})"
    return text


def span(values: xr.DataArray, write: Callable[[float], str] = lambda x: number(x, 2)) -> str:
    """Such as "3 to 120", over the values that are not NaN."""
    low, high = write(float(values.min())), write(float(values.max()))
    return low if low == high else f"{low} to {high}"
