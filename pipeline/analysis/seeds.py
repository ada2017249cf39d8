"""Medians over seeds, with intervals that assume nothing about the distribution.

One wild seed can carry a mean of gradient variances anywhere. It moves a median by one rank.
"""

from functools import cache
from math import comb

import numpy as np
import xarray as xr

from .axes import SEED, STATISTIC

STATISTICS = ("median", "low", "high", "confidence", "count")


@cache
def _rank(count: int, level: float) -> tuple[int, float]:
    """How many values to leave out at each end, and how often what is left covers the median.

    With k left out, the interval misses if at most k values fall on one side of the median.
    """
    left_out, misses = 0, 2
    while (wider := misses + 2 * comb(count, left_out + 1)) / 2**count <= 1 - level:
        left_out, misses = left_out + 1, wider
    return left_out, 1 - misses / 2**count


def _statistics(values: np.ndarray, level: float) -> np.ndarray:
    ordered = np.sort(np.asarray(values, dtype=float), axis=-1)  # NaN goes last
    count = (~np.isnan(ordered)).sum(axis=-1)
    left_out, confidence = np.zeros(count.shape, int), np.full(count.shape, np.nan)
    for size in np.unique(count[count > 1]):
        left_out[count == size], confidence[count == size] = _rank(int(size), level)

    def ranked(rank: np.ndarray) -> np.ndarray:
        return np.take_along_axis(ordered, np.maximum(rank, 0)[..., None], axis=-1)[..., 0]

    with np.errstate(invalid="ignore"):
        median = ranked((count - 1) // 2) / 2 + ranked(count // 2) / 2
    low, high = (np.where(count > 1, ranked(k), np.nan) for k in (left_out, count - 1 - left_out))
    return np.stack([median, low, high, confidence, count], axis=-1)


def over_seeds(array: xr.DataArray, level: float = 0.95, over: str = SEED) -> xr.DataArray:
    """Replace the dimension `over` by `statistic`. NaN is left out, and a Dask array stays lazy."""
    if over not in array.dims:
        array = array.expand_dims(over)
    summary: xr.DataArray = xr.apply_ufunc(
        _statistics,
        array.chunk({over: -1}) if array.chunks else array,
        kwargs={"level": level},
        input_core_dims=[[over]],
        output_core_dims=[[STATISTIC]],
        dask="parallelized",
        output_dtypes=[float],
        dask_gufunc_kwargs={"output_sizes": {STATISTIC: len(STATISTICS)}},
        keep_attrs=True,
    )
    return summary.assign_coords({STATISTIC: list(STATISTICS)})


def median(array: xr.DataArray) -> xr.DataArray:
    return over_seeds(array).sel({STATISTIC: "median"}, drop=True)


def majority(holds: xr.DataArray, voters: xr.DataArray) -> xr.DataArray:
    """Whether something holds for more than half of the seeds that have a value."""
    return 2 * (holds & voters).sum(SEED) > voters.sum(SEED)
