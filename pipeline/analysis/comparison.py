"""Which of two estimators has the lower error, and where along an axis that changes."""

import math
from dataclasses import dataclass, replace

import numpy as np
import xarray as xr

from .axes import SEED, is_geometric, measured
from .bias import LEVEL, pooled_pvalue
from .seeds import majority, median

_STANDARD_ERRORS = 2

# Bias is measured against a noisier estimator, so a batch often cannot bound it tightly enough.
IF_UNBIASED = 0.5

_CROSSOVER = {
    "value": "where the two are level, interpolated",
    "low": "last value at which the leader leads",
    "high": "first value at which the other leads",
    "crossings": "times that the lead changes hands",
    "assumes_unbiased": "whether it holds only if pathwise has no undetected bias",
    "leader": "estimator that leads first, if either does",
}


@dataclass(frozen=True)
class PairwiseComparison:
    """Two estimators compared on a variable of which less is better."""

    first: str = "pathwise"
    second: str = "score"
    variable: str = "mse"

    def ratio(self, dataset: xr.Dataset) -> xr.DataArray:
        """Per setting, the median over seeds of first / second. A lower bound may stand for one."""
        first, second = (self._value(dataset, name) for name in (self.first, self.second))
        return median((first / second).where(first != second, 1.0))

    def lead(self, dataset: xr.Dataset) -> xr.DataArray:
        """Per setting: 1 if most seeds clearly favour the first, -1 the second, else 0 or NaN.

        It is ±IF_UNBIASED where pathwise leads clearly only in variance and passes the bias test.
        """
        lead = self._clear_lead(dataset)
        if self.variable != "mse" or "pathwise" not in (self.first, self.second):
            return lead
        side = 1 if self.first == "pathwise" else -1
        quieter = replace(self, variable="variance")._clear_lead(dataset) == side
        conditional = (lead == 0) & quieter & (pooled_pvalue(dataset) >= LEVEL)
        return lead.where(~conditional, side * IF_UNBIASED)

    def crossover(self, dataset: xr.Dataset, axis: str) -> xr.Dataset:
        """Where the lead first changes hands along a rising numeric axis."""
        *numbers, leader = xr.apply_ufunc(
            _first_crossing,
            self.lead(dataset),
            self.ratio(dataset),
            kwargs={"x": dataset[axis].values, "log": is_geometric(dataset[axis].values)},
            input_core_dims=[[axis], [axis]],
            output_core_dims=[[]] * len(_CROSSOVER),
            vectorize=True,
            keep_attrs=False,
        )
        leader = xr.where(leader > 0, self.first, xr.where(leader < 0, self.second, ""))
        described = zip(_CROSSOVER.items(), [*numbers, leader], strict=True)
        return xr.Dataset({name: a.assign_attrs(long_name=text) for (name, text), a in described})

    def _clear_lead(self, dataset: xr.Dataset) -> xr.DataArray:
        first_low, first_high = self._interval(dataset, self.first)
        second_low, second_high = self._interval(dataset, self.second)
        compared = (self._value(dataset, self.first) + self._value(dataset, self.second)).notnull()
        wins, losses = first_high < second_low, second_high < first_low
        return (1.0 * majority(wins, compared) - majority(losses, compared)).where(
            compared.any(SEED)
        )

    def _value(self, dataset: xr.Dataset, estimator: str) -> xr.DataArray:
        other = self.second if estimator == self.first else self.first
        bound = measured(dataset, f"{self.variable}_low", estimator)
        bound = bound.where(measured(dataset, self.variable, other).notnull())
        return measured(dataset, self.variable, estimator).fillna(bound)

    def _interval(self, dataset: xr.Dataset, estimator: str) -> tuple[xr.DataArray, xr.DataArray]:
        value = measured(dataset, self.variable, estimator)
        if f"{self.variable}_se" not in dataset:
            return value, value
        reach = _STANDARD_ERRORS * measured(dataset, f"{self.variable}_se", estimator)
        low = measured(dataset, f"{self.variable}_low", estimator)
        return low.fillna(lower_end(value, reach)), value + reach


def lower_end(value: xr.DataArray, reach: xr.DataArray) -> xr.DataArray:
    """`value - reach` for a quantity that cannot be negative, taken on a log scale.

    When one trajectory carries a variance, the standard error is as large as the variance.
    That is no reason to think that it might be zero.
    """
    shrunk: xr.DataArray = value * math.e ** (-reach / value)
    return shrunk.where((value > 0) & (value < np.inf), value)


def _first_crossing(
    lead: np.ndarray, ratio: np.ndarray, x: np.ndarray, log: bool
) -> tuple[float, float, float, int, bool, float]:
    led = np.flatnonzero(np.abs(lead) > 0)
    changes = np.flatnonzero(np.diff(np.sign(lead[led])))
    if not len(changes):
        conditional = bool(len(led) and np.abs(lead[led]).max() < 1)
        return np.nan, np.nan, np.nan, 0, conditional, lead[led[0]] if len(led) else 0.0
    low, high = led[changes[0]], led[changes[0] + 1]
    known = [k for k in range(low, high + 1) if not np.isnan(ratio[k])]
    with np.errstate(divide="ignore"):
        behind = np.sign(lead[low]) * np.log(ratio[known])
    after = max(int(np.argmax(behind >= 0)), 1)
    ends, sides = x[known][after - 1 : after + 1].astype(float), behind[after - 1 : after + 1]
    value = np.nan  # A ratio of zero or infinity leaves nothing to interpolate.
    if len(sides) == 2 and np.isfinite(sides).all() and sides[0] < 0 <= sides[1]:
        value = np.interp(0.0, sides, np.log(ends) if log else ends)
        value = np.exp(value) if log else value
    conditional = bool(abs(lead[low] * lead[high]) < 1)
    return value, float(x[low]), float(x[high]), len(changes), conditional, lead[low]
