"""The part of a sweep that one figure shows."""

from collections.abc import Sequence

import numpy as np
import xarray as xr

from ...analysis.axes import (
    ITERATION,
    SEED,
    at_end,
    estimator_names,
    has_status,
    in_memory,
    measured,
    setting_axes,
)
from ...analysis.comparison import PairwiseComparison
from ...analysis.regions import extreme
from ...analysis.seeds import median, over_seeds
from ...analysis.wording import require_one_of, where

_MAIN = ("score", "pathwise", "hybrid")


def ranked_axes(dataset: xr.Dataset) -> list[str]:
    """The axes with several values, first those that change the lead of pathwise the most."""
    final = at_end(in_memory(dataset))
    signal = PairwiseComparison().ratio(final)
    if not signal.count():
        signal = median(measured(final, "loss"))
    signal = xr.apply_ufunc(np.log, abs(signal).where((signal != 0) & (abs(signal) < np.inf)))

    def influence(axis: str) -> float:
        high, low = signal.fillna(-np.inf).max(axis), signal.fillna(np.inf).min(axis)
        return float((high - low).clip(min=0).sum() / high.size)

    axes = [axis for axis in setting_axes(final) if final.sizes[axis] > 1]
    return sorted(axes, key=influence, reverse=True)


def chosen_axis(dataset: xr.Dataset, parameter: str, axis: str | None) -> str | None:
    """The axis asked for, by default the one that matters most, or None where nothing was swept."""
    choices = setting_axes(dataset) + [ITERATION] * (ITERATION in dataset.dims)
    if axis is None:
        return next(iter(ranked_axes(dataset) + [ITERATION] * (ITERATION in choices)), None)
    require_one_of(parameter, axis, choices)
    return axis


def section(dataset: xr.Dataset, needs: str, *keep: str | None) -> tuple[xr.Dataset, str]:
    """Hold every axis but `keep` where most cells have the variable `needs`, and say where."""
    if needs not in dataset:
        raise ValueError(f"this figure needs the variable {needs!r}, which the results lack")
    data = in_memory(dataset)
    if needs not in data:
        raise ValueError(f"a figure needs one number per cell or estimator; {needs!r} has more")
    data = data if ITERATION in keep else at_end(data)
    if held := [axis for axis in setting_axes(data) if axis not in keep]:
        data = data.isel(extreme(coverage(data, needs, held), np.argmax))
    order = dict.fromkeys([*data.attrs.get("sweep_dimensions", ()), *map(str, data.coords)])
    fixed = [name for name in order if name in data.coords and not data[name].dims]
    return data, where({name: data[name].values[()] for name in fixed})


def coverage(dataset: xr.Dataset, name: str, axes: Sequence[str]) -> xr.DataArray:
    """How many values of a variable there are at each point of some axes."""
    array = dataset[name]
    present = (array.notnull() & (array != "")) if array.dtype.kind in "OTU" else array.notnull()
    present = present & has_status(dataset, "done")
    return present.sum([dim for dim in present.dims if dim not in axes]).transpose(*axes)


def chosen_estimators(dataset: xr.Dataset, names: str | Sequence[str] | None) -> list[str]:
    """Ten lines hide one another, so by default only the main estimators are drawn."""
    available = estimator_names(dataset)
    if names is None:
        return (
            available if len(available) <= 4 else [e for e in _MAIN if e in available] or available
        )
    names = [names] if isinstance(names, str) else list(names)
    for name in names:
        require_one_of("an estimator", name, available)
    return names


def band(array: xr.DataArray, se: xr.DataArray | None = None) -> np.ndarray:
    """Median, low and high over seeds, stacked. A lone seed gets its own 95% interval instead."""
    statistics = over_seeds(array).sel(statistic=["median", "low", "high"])
    middle, low, high = np.moveaxis(statistics.values, -1, 0)
    if se is not None and array.sizes[SEED] == 1:
        reach = 1.96 * se.squeeze(SEED).values
        with np.errstate(invalid="ignore"):
            low, high = middle - reach, middle + reach
    rows = np.stack([middle, low, high])
    return np.where(np.isfinite(rows), rows, np.nan)
