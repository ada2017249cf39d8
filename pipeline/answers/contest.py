"""Which of two estimators has the lower error, and where along an axis that changes."""

from dataclasses import dataclass

import numpy as np
import xarray as xr

from .axes import is_geometric, measured
from .seeds import majority, median

# Equal errors with equal, independent standard errors look this far apart once in 20 times.
_STANDARD_ERRORS = 1.96 / np.sqrt(2)


@dataclass(frozen=True)
class Contest:
    """Two estimators compared on a variable of which less is better."""

    first: str = "pathwise"
    second: str = "score"
    variable: str = "mse"

    def ratio(self, dataset: xr.Dataset) -> xr.DataArray:
        """Per setting, the median over seeds of first / second."""
        first, second = (measured(dataset, self.variable, e) for e in (self.first, self.second))
        return median((first / second).where(first != second, 1.0))

    def lead(self, dataset: xr.Dataset) -> xr.DataArray:
        """Per setting: 1 if most seeds clearly favour the first, -1 the second, else 0 or NaN."""
        first_low, first_high = self._interval(dataset, self.first)
        second_low, second_high = self._interval(dataset, self.second)
        compared = measured(dataset, self.variable, self.first).notnull()
        compared = compared & measured(dataset, self.variable, self.second).notnull()
        wins = majority(first_high < second_low, compared)
        losses = majority(second_high < first_low, compared)
        return (1.0 * wins - losses).where(compared.any("seed"))

    def _interval(self, dataset: xr.Dataset, estimator: str) -> tuple[xr.DataArray, xr.DataArray]:
        value = measured(dataset, self.variable, estimator)
        if f"{self.variable}_se" not in dataset:
            return value, value
        reach = _STANDARD_ERRORS * measured(dataset, f"{self.variable}_se", estimator)
        return lower_end(value, reach), value + reach

    def crossover(self, dataset: xr.Dataset, axis: str) -> xr.Dataset:
        """Where the lead first changes hands along a rising numeric axis."""
        found = xr.apply_ufunc(
            _first_crossing,
            self.lead(dataset),
            self.ratio(dataset),
            kwargs={"x": dataset[axis].values, "log": is_geometric(dataset[axis].values)},
            input_core_dims=[[axis], [axis]],
            output_core_dims=[[]] * 5,
            vectorize=True,
        )
        value, low, high, crossings, starts_ahead = found
        ahead = xr.where(starts_ahead > 0, self.first, xr.where(starts_ahead < 0, self.second, ""))
        variables = {
            "value": (value, f"{axis} at which the two are level, interpolated"),
            "low": (low, f"last {axis} at which the leader clearly leads"),
            "high": (high, f"first {axis} at which the other clearly leads"),
            "crossings": (crossings, "times that the lead changes hands"),
            "leader": (ahead, "estimator that is first to lead clearly, if any is"),
        }
        return xr.Dataset(
            {
                name: array.drop_attrs().assign_attrs(long_name=meaning)
                for name, (array, meaning) in variables.items()
            }
        )


def lower_end(value: xr.DataArray, reach: xr.DataArray) -> xr.DataArray:
    """`value - reach` for a quantity that cannot be negative, taken on a log scale.

    When one trajectory carries a variance, the standard error is as large as the variance.
    That is no reason to think that it might be zero.
    """
    shrunk: xr.DataArray = value * np.e ** (-reach / value)
    return shrunk.where((value > 0) & (value < np.inf), value)


def _first_crossing(
    lead: np.ndarray, ratio: np.ndarray, x: np.ndarray, log: bool
) -> tuple[float, float, float, int, float]:
    clear = np.flatnonzero(np.abs(lead) == 1)
    changes = np.flatnonzero(np.diff(lead[clear]))
    if not len(changes):
        return np.nan, np.nan, np.nan, 0, lead[clear[0]] if len(clear) else 0.0
    low, high = clear[changes[0]], clear[changes[0] + 1]
    known = [k for k in range(low, high + 1) if not np.isnan(ratio[k])]
    with np.errstate(divide="ignore", invalid="ignore"):
        behind = lead[low] * np.log(ratio[known])
    after = max(int(np.argmax(behind >= 0)), 1)
    ends, sides = x[known][after - 1 : after + 1].astype(float), behind[after - 1 : after + 1]
    value = np.nan  # A ratio of zero or infinity leaves nothing to interpolate.
    if np.isfinite(sides).all() and sides[0] < 0 <= sides[1]:
        value = np.interp(0.0, sides, np.log(ends) if log else ends)
        value = np.exp(value) if log else value
    return value, float(x[low]), float(x[high]), len(changes), lead[low]
