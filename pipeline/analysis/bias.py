"""The bias tests of many cells, combined so that a large sweep raises no more false alarms."""

import numpy as np
import xarray as xr
from scipy.special import chdtrc

from ...tasks.stats.verdict import ALARM
from .axes import SEED, measured

LEVEL = 0.05


def pooled_pvalue(dataset: xr.Dataset) -> xr.DataArray:
    """Per setting, by Fisher's method, which holds because seeds are independent."""
    pvalues = measured(dataset, "bias_pvalue")
    with np.errstate(divide="ignore"):
        evidence = -2 * pvalues.copy(data=np.log(pvalues.values)).sum(SEED)
    tests = pvalues.count(SEED)
    pooled: xr.DataArray = chdtrc(2 * tests, abs(evidence)).where(tests > 0)
    return pooled


def rejected(pvalues: xr.DataArray) -> xr.DataArray:
    """Which tests reject, with a chance of ALARM that any does so falsely.

    Settings share random numbers, and Holm's method holds under any dependence.
    """
    flat = pvalues.values.ravel()
    order = np.argsort(flat)[: np.count_nonzero(~np.isnan(flat))]
    rejects = np.zeros(flat.shape, bool)
    rejects[order] = np.logical_and.accumulate(flat[order] <= ALARM / np.arange(len(order), 0, -1))
    return pvalues.copy(data=rejects.reshape(pvalues.shape))
