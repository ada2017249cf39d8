"""Which dimensions of a dataset were swept, and which of its cells hold results."""

import numpy as np
import xarray as xr

from ...tasks.spec.results import VARIABLES

SEED = "seed"
ITERATION = "iteration"
STATISTIC = "statistic"

# A variable along one of these can outgrow memory, so it is read only when asked for by name.
LARGE = frozenset({"parameter", "trajectory", "action"})

_WITH_ANALYSIS = (
    *("gradient", "variance", "covariance", "alpha", "nonfinite", "estimator_note", "cosine"),
    *("norm_", "tail_", "bias_", "mse", "true_cosine", "best_remedy", "snr", "noise_scale"),
    *("recommended", "verdict", "jump", "checks", "error_note", "pooled_updates"),
    *("unseen_weight", "outlier_weight", "unevenness"),
)
_WITH_CURVATURE = ("curvature", "slope", "step_", "profile_", "hessian_")
_WITH_SEARCH = ("best_step", "best_gain", "step_note", "secant_", "search_")
_WITH_DIAGNOSIS = (
    *("root_cause", "finding_", "unchecked", "adjoint_"),
    *("variance_share", "gap_share", "lyapunov_exponent", "pareto_k"),
)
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
    if ITERATION in small.dims and "status" in small:
        # The last iteration of a failed training must not be ranked as its outcome.
        done = small["status"] == "done"
        rows = {name: array for name, array in small.data_vars.items() if ITERATION in array.dims}
        small = small.assign(
            {name: a.where(done, np.nan if is_numeric(a) else "") for name, a in rows.items()}
        )
    for axis in sweep_axes(small):
        if is_numeric(small[axis]) and (np.diff(small[axis].values) < 0).any():
            small = small.sortby(axis)
    return small if SEED in small.dims else small.expand_dims(SEED)


def along_epochs(dataset: xr.Dataset) -> xr.Dataset:
    """With epochs in place of the checkpoints' paths, where they are those of one training."""
    if "epoch" not in dataset.coords or dataset["epoch"].dims != ("checkpoint",):
        return dataset
    epochs = dataset["epoch"].values
    if epochs.dtype.kind != "i" or (np.diff(epochs) <= 0).any():
        return dataset
    return dataset.swap_dims(checkpoint="epoch").drop_vars("checkpoint")


def has_status(dataset: xr.Dataset, status: str) -> xr.DataArray:
    """Per cell. What `analyze` returns has no status, and is done."""
    if "status" in dataset:
        return dataset["status"] == status
    axes = sweep_axes(dataset)
    flags = np.full([dataset.sizes[axis] for axis in axes], status == "done")
    return xr.DataArray(flags, {axis: dataset[axis] for axis in axes if axis in dataset}, axes)


def at_end(dataset: xr.Dataset) -> xr.Dataset:
    """Each cell at its last iteration. What is measured now and then is the last that was."""
    if ITERATION not in dataset.dims or "loss" not in dataset:
        return dataset
    position = xr.DataArray(np.arange(dataset.sizes[ITERATION]), dims=ITERATION)

    def last(part: xr.Dataset, recorded: xr.DataArray) -> xr.Dataset:
        chosen = part.isel({ITERATION: (position * recorded).max(ITERATION)}, missing_dims="ignore")
        return chosen.drop_vars(ITERATION, errors="ignore")

    # A diverged loss is NaN too, and must not make an earlier iteration count as the last.
    final = last(
        dataset, dataset["loss"].notnull() | measured(dataset, "trajectory_count").notnull()
    )
    # A window or a training with a critic analyses only some of its updates.
    analysed = text(dataset, "verdict") != ""
    now_and_then: dict[tuple[str, ...], xr.DataArray] = {
        **({_WITH_ANALYSIS: analysed} if analysed.any() else {}),
        ("jump",): text(dataset, "jump") != "",
        _WITH_CURVATURE: curvature_tried(dataset),
        _WITH_SEARCH: measured(dataset, "best_step").notnull(),
        _WITH_DIAGNOSIS: text(dataset, "root_cause") != "",
    }
    for prefixes, tried in now_and_then.items():
        sparse = [name for name in dataset.data_vars if str(name).startswith(prefixes)]
        final = final.assign(last(dataset[sparse], tried).data_vars)
    return final


def curvature_tried(dataset: xr.Dataset) -> xr.DataArray:
    """Per cell. It tells a curvature that is unresolved from one that was never asked for."""
    tried = measured(dataset, "curvature").notnull()
    if "curvature_method" in dataset:
        return tried | (dataset["curvature_method"] != "")
    return tried


def measured(dataset: xr.Dataset, name: str, estimator: str | None = None) -> xr.DataArray:
    """A numeric variable, for one estimator if named. What was never measured is NaN."""
    if name in dataset and estimator is None:
        return dataset[name]
    if name in dataset and estimator in estimator_names(dataset):
        return dataset[name].sel(estimator=estimator, drop=True)
    return xr.full_like(has_status(dataset, "done"), np.nan, dtype=float)


def text(dataset: xr.Dataset, name: str) -> xr.DataArray:
    """A variable that holds text. What was never measured is empty."""
    return dataset[name] if name in dataset else xr.where(has_status(dataset, "done"), "", "")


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
