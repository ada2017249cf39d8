"""`dataset.gradsweep`, on what `analyze`, `run` and `open_results` return."""

import math
from collections.abc import Sequence

import pandas as pd
import xarray as xr

from .axes import (
    ITERATION,
    SEED,
    estimator_names,
    in_memory,
    is_numeric,
    setting_axes,
    small_variables,
    sweep_axes,
)
from .comparison import PairwiseComparison
from .seeds import over_seeds
from .table import tidy
from .wording import require_one_of


@xr.register_dataset_accessor("gradsweep")
class ResultsAccessor:
    def __init__(self, dataset: xr.Dataset) -> None:
        self._dataset = dataset

    def summary(
        self, variables: str | Sequence[str] | None = None, *, level: float = 0.95, over: str = SEED
    ) -> xr.Dataset:
        """Replace the seeds by `statistic`: median, low, high, confidence and count.

        `low` and `high` are the order statistics that bound the median with a confidence of at
        least `level`, whatever the distribution. Too few seeds (under six, at 0.95) give their
        whole range, and `confidence` says what that is worth. One seed gives no interval.

        By default every numeric variable is summarised but the large ones, such as `gradient`.
        Those are summarised when named, and stay lazy.
        """
        dataset = self._dataset
        if not 0 < level < 1:
            raise ValueError(f"level must lie between 0 and 1, found {level}")
        if over != SEED:
            require_one_of("over", over, sweep_axes(dataset))
        numeric = [str(name) for name, array in dataset.data_vars.items() if is_numeric(array)]
        if variables is None:
            variables = [name for name in small_variables(dataset) if name in numeric]
        names = [variables] if isinstance(variables, str) else variables
        for name in names:
            require_one_of("a variable to summarise", name, numeric)
        summaries = {name: over_seeds(dataset[name], level, over) for name in names}
        return xr.Dataset(summaries, attrs=dataset.attrs)

    def crossover(
        self, axis: str, *, between: tuple[str, str] = ("pathwise", "score"), variable: str = "mse"
    ) -> xr.Dataset:
        """Where along a numeric axis the lower `variable` first passes to the other estimator.

        An estimator leads where most seeds put it ahead by more than the standard errors. The
        crossover lies between `low` and `high`; `value` interpolates the log of the median
        ratio. All three are NaN where `crossings` is 0. `leader` is the one that leads first.

        Pathwise also leads where its variance is clearly lower and it passes the bias test, though
        its error is uncertain. `assumes_unbiased` marks the answers that rest on this.
        """
        dataset = in_memory(self._dataset)
        axes = [name for name in [*setting_axes(dataset), ITERATION] if name in dataset.dims]
        require_one_of("axis", axis, [name for name in axes if is_numeric(dataset[name])])
        comparable = [
            str(name)
            for name, array in dataset.data_vars.items()
            if is_numeric(array) and set(array.dims) - {*axes, SEED} == {"estimator"}
        ]
        require_one_of("variable", variable, comparable)
        first, second = between
        for estimator in between:
            require_one_of("each of between", estimator, estimator_names(dataset))
        return PairwiseComparison(first, second, variable).crossover(dataset, axis)

    def scalars(self, prefix: str = "") -> dict[str, float]:
        """One result's finite numbers, for TensorBoard or W&B: `loss`, `variance/score` and so on.

        `recommended/NAME` is 1 for the recommended estimator, and 0 for the others.
        """
        dataset, found = self._dataset, {}
        if dataset["loss"].ndim:
            raise ValueError(f"select one result first, along {list(dataset['loss'].dims)}")
        for name, array in dataset.data_vars.items():
            if is_numeric(array) and not array.dims:
                found[str(name)] = float(array)
            elif is_numeric(array) and array.dims in (("estimator",), ("method",)):
                pairs = zip(dataset[array.dims[0]].values, array.values, strict=True)
                found |= {f"{name}/{label}": float(value) for label, value in pairs}
        if "recommended" in dataset and (chosen := dataset["recommended"].item()):
            found |= {f"recommended/{x}": float(x == chosen) for x in estimator_names(dataset)}
        return {prefix + key: value for key, value in found.items() if math.isfinite(value)}

    def table(self) -> pd.DataFrame:
        """One row per cell, iteration and estimator. Vectors such as `gradient` are left out."""
        return tidy(self._dataset)
