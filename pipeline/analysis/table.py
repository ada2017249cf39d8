"""Results as a tidy pandas table, and as a CSV file that is safe to open in a spreadsheet."""

import csv
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from .axes import ITERATION, STATISTIC, is_numeric, small_variables, sweep_axes


def tidy(dataset: xr.Dataset) -> pd.DataFrame:
    """One row per cell, iteration and estimator, and one column per axis and quantity."""
    dims = [*sweep_axes(dataset), ITERATION, "estimator", STATISTIC]
    sizes = {dim: dataset.sizes[dim] for dim in dims if dim in dataset.dims}
    columns = {dim: dataset[dim] for dim in sizes}
    coordinates = dataset.coords.items()
    columns |= {str(name): array for name, array in coordinates if set(array.dims) <= set(sizes)}
    for name in small_variables(dataset):
        array = dataset[name]
        others = [dim for dim in array.dims if dim not in sizes]
        if not others:
            columns[name] = array
        elif others == ["method"]:
            for position, method in enumerate(array["method"].values):
                columns[f"{name.removesuffix('_by_method')}_{method}"] = array.isel(method=position)
    return pd.DataFrame({name: _column(a, sizes) for name, a in columns.items()}, copy=False)


def _column(array: xr.DataArray, sizes: dict[str, int]) -> np.ndarray | pd.Categorical:
    def repeated(values: np.ndarray) -> np.ndarray:
        return np.asarray(xr.Variable(array.dims, values).set_dims(sizes)).flatten()

    if is_numeric(array) or array.dtype.kind == "b":
        return repeated(array.values)
    # Text is coded once per cell and only the codes are repeated, which is many times faster.
    codes, texts = pd.factorize(array.values.astype(object).ravel())
    return pd.Categorical.from_codes(repeated(codes.reshape(array.shape)), texts)


def write_csv(table: pd.DataFrame, path: Path) -> None:
    safe = table.rename(columns=_not_a_formula)
    for name, column in safe.select_dtypes("category").items():
        texts = np.array([*map(_not_a_formula, column.cat.categories), ""], dtype=object)
        safe[name] = texts[column.cat.codes]
    # With text quoted, a spreadsheet that splits at semicolons cannot start a cell inside it.
    safe.to_csv(path, index=False, encoding="utf-8", quoting=csv.QUOTE_NONNUMERIC)


def _not_a_formula(text: object) -> str:
    """A leading apostrophe makes a spreadsheet read the cell as text."""
    text = str(text)
    risky = text.startswith(("\t", "\r", "\n")) or text.lstrip().startswith(tuple("=+-@"))
    return f"'{text}" if risky else text
