"""Which dimensions of a dataset were swept, and which of its cells hold results."""

import numpy as np
import xarray as xr

from ...tasks.results import VARIABLES

SEED = "seed"
ITERATION = "iteration"
STATISTIC = "statistic"

# A variable along one of these can outgrow memory, so it is read only when asked for by name.
LARGE = frozenset({"parameter", "trajectory", "action"})

_NOT_SWEPT = {dim for variable in VARIABLES.values() for dim in variable.dims} | {
    ITERATION,
    STATISTIC,
}


def sweep_axes(dataset: xr.Dataset) -> list[str]:
    """The swept dimensions in the workflow's order. They survive `sel` and `concat`."""
    dims = dict.fromkeys(str(dim) for array in dataset.data_vars.values() for dim in array.dims)
    return [dim for dim in dims if dim not in _NOT_SWEPT]


def setting_axes(dataset: xr.Dataset) -> list[str]:
    return [axis for axis in sweep_axes(dataset) if axis != SEED]


def is_numeric(array: xr.DataArray) -> bool:
    return array.dtype.kind in "fiu"


def small_variables(dataset: xr.Dataset) -> list[str]:
    return [str(name) for name, array in dataset.data_vars.items() if LARGE.isdisjoint(array.dims)]


def in_memory(dataset: xr.Dataset) -> xr.Dataset:
    """The small variables, read, with every numeric axis rising and a `seed` dimension.

    A store appends new axis values at the end, so its own order says nothing.
    """
    small = dataset[small_variables(dataset)].compute()
    for axis in sweep_axes(small):
        if is_numeric(small[axis]) and (np.diff(small[axis].values) < 0).any():
            small = small.sortby(axis)
    return small if SEED in small.dims else small.expand_dims(SEED)


def has_status(dataset: xr.Dataset, status: str) -> xr.DataArray:
    """Per cell. What `analyze` returns has no status, and is done."""
    if "status" in dataset:
        return dataset["status"] == status
    axes = sweep_axes(dataset)
    return xr.DataArray(np.full([dataset.sizes[a] for a in axes], status == "done"), dims=axes)


def at_end(dataset: xr.Dataset) -> xr.Dataset:
    """Each cell at its own last iteration of training, if there was any training."""
    if ITERATION not in dataset.dims or "loss" not in dataset:
        return dataset
    # A diverged loss is NaN too, and must not hand the ending to an earlier iteration.
    marks = [dataset[name].notnull() for name in ("loss", "trajectory_count") if name in dataset]
    recorded = marks[0] | marks[-1]
    position = xr.DataArray(np.arange(dataset.sizes[ITERATION]), dims=ITERATION)
    last = (position * recorded).max(ITERATION)
    return dataset.isel({ITERATION: last}).drop_vars(ITERATION, errors="ignore")


def measured(dataset: xr.Dataset, name: str, estimator: str | None = None) -> xr.DataArray:
    """A numeric variable, for one estimator if named. What was never measured is NaN."""
    if name in dataset and estimator is None:
        return dataset[name]
    if name in dataset and estimator in estimator_names(dataset):
        return dataset[name].sel(estimator=estimator, drop=True)
    return xr.full_like(has_status(dataset, "done"), np.nan, dtype=float)


def estimator_names(dataset: xr.Dataset) -> list[str]:
    return dataset["estimator"].values.tolist() if "estimator" in dataset.dims else []


def is_geometric(values: np.ndarray) -> bool:
    """Whether rising axis values are spaced more evenly on a log scale than on a linear one."""
    if len(values) < 2 or values[0] <= 0:
        return False
    if len(values) == 2:
        return bool(values[1] >= 10 * values[0])
    linear, logarithmic = np.diff(values), np.diff(np.log(values))
    return bool(logarithmic.max() / logarithmic.sum() < linear.max() / linear.sum())
