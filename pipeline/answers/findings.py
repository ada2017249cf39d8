"""One record per setting: who wins, whether pathwise is biased, the batch and the step to take."""

import numpy as np
import xarray as xr
from scipy.special import chdtrc

from .axes import SEED, estimator_names, has_status, measured
from .contest import Contest
from .seeds import majority, median

LEVEL = 0.05
INCONCLUSIVE = "inconclusive"


def findings(dataset: xr.Dataset) -> xr.Dataset:
    """Reduce the seeds of a dataset that `in_memory` and `at_end` have prepared."""
    done = has_status(dataset, "done")
    pvalue = _pooled_pvalue(measured(dataset, "bias_pvalue"))
    found = {
        "seeds": done.sum(SEED),
        "failed": has_status(dataset, "failed").sum(SEED),
        "loss": _typical(measured(dataset, "loss"), done),
        "score_variance": median(measured(dataset, "variance", "score")),
        "pathwise_variance": median(measured(dataset, "variance", "pathwise")),
        "error_ratio": Contest().ratio(dataset),
        "lead": Contest().lead(dataset),
        "bias_pvalue": pvalue,
        "biased": pvalue.copy(data=_holm(pvalue.values)),
        "recommended": recommendation(dataset),
        "curvature": _typical(measured(dataset, "curvature"), curvature_tried(dataset)),
        "step_size": _typical(measured(dataset, "step_size"), curvature_tried(dataset)),
        "step_gain": _typical(measured(dataset, "step_gain"), curvature_tried(dataset)),
        "curvature_tried": curvature_tried(dataset).any(SEED),
    }
    # A gradient too small to resolve needs more trajectories than any other, not none.
    needed = _of_trusted(dataset, "noise_scale")
    found["noise_scale"] = median(
        needed.fillna(np.inf).where(_of_trusted(dataset, "variance").notnull())
    )
    signal = _of_trusted(dataset, "snr") * _of_trusted(dataset, "mse")
    for name, variable in [("bias", "bias_squared"), ("bias_detectable", "bias_detectable")]:
        squared = measured(dataset, variable).clip(min=0)
        relative = (squared / signal.where(signal > 0)) ** 0.5
        found[name] = median(relative.fillna(np.inf).where(squared.notnull()))
    return xr.Dataset({name: array.drop_attrs() for name, array in found.items()})


def recommendation(dataset: xr.Dataset) -> xr.DataArray:
    """The estimator that most seeds recommend, else "inconclusive", or "" with no verdict."""
    if "recommended" not in dataset:
        return xr.full_like(has_status(dataset, "done").any(SEED), "", dtype=str)
    verdicts = dataset["recommended"]
    judged = verdicts != ""
    choice: xr.DataArray = xr.where(judged.any(SEED), INCONCLUSIVE, "")
    for name in estimator_names(dataset):
        choice = xr.where(majority(verdicts == name, judged), name, choice)
    return choice


def curvature_tried(dataset: xr.Dataset) -> xr.DataArray:
    """Per cell. It tells a curvature that is unresolved from one that was never asked for."""
    tried = measured(dataset, "curvature").notnull()
    if "curvature_method" in dataset:
        return tried | (dataset["curvature_method"] != "")
    return tried


def _typical(array: xr.DataArray, tried: xr.DataArray) -> xr.DataArray:
    """The median, unless it would speak for a lucky minority of the seeds."""
    return median(array).where(majority(array.notnull(), tried))


def _of_trusted(dataset: xr.Dataset, name: str) -> xr.DataArray:
    """A variable of each cell's recommended estimator, or else of an unbiased one."""
    unbiased = measured(dataset, name, "score_cv")
    has_cv = measured(dataset, "variance", "score_cv").notnull()
    value = unbiased.where(has_cv, measured(dataset, name, "score"))
    for estimator in estimator_names(dataset) if "recommended" in dataset else ():
        value = measured(dataset, name, estimator).where(dataset["recommended"] == estimator, value)
    return value


def _pooled_pvalue(pvalues: xr.DataArray) -> xr.DataArray:
    """Fisher's method, which holds because seeds are independent."""
    with np.errstate(divide="ignore"):
        evidence = -2 * pvalues.copy(data=np.log(pvalues.values)).sum(SEED)
    tests = pvalues.count(SEED)
    pooled: xr.DataArray = chdtrc(2 * tests.where(tests > 0), abs(evidence))
    return pooled


def _holm(pvalues: np.ndarray) -> np.ndarray:
    """Which tests reject, with a chance of LEVEL that any does so falsely.

    Settings share random numbers, and Holm's method holds under any dependence.
    """
    flat = pvalues.ravel()
    order = np.argsort(flat)[: np.count_nonzero(~np.isnan(flat))]
    rejects = np.zeros(flat.shape, bool)
    rejects[order] = np.logical_and.accumulate(flat[order] <= LEVEL / np.arange(len(order), 0, -1))
    return rejects.reshape(pvalues.shape)
