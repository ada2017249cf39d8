"""Figures of a quantity along one axis. Where nothing was swept, they show one dot per line."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from ...analysis.axes import ITERATION, SEED, curvature_tried, is_numeric
from ...analysis.comparison import lower_end
from ...analysis.seeds import majority
from .slices import band, chosen_axis, chosen_estimators, section
from .style import INK, canvas, finish, fit_scale, literal, look, shade, swept_axis

Names = str | Sequence[str] | None
_MOST_MARKERS = 20


def variance(
    results: xr.Dataset,
    ax: Axes | None = None,
    *,
    along: str | None = None,
    estimators: Names = None,
) -> Axes:
    """The variance of one trajectory's gradient."""
    ax = curve(results, ax, variable="variance", along=along, estimators=estimators)
    return _named(ax, "variance per trajectory")


def error(
    results: xr.Dataset,
    ax: Axes | None = None,
    *,
    along: str | None = None,
    estimators: Names = None,
) -> Axes:
    """The estimated mean squared error of the batch's gradient, bias included."""
    ax = curve(results, ax, variable="mse", along=along, estimators=estimators)
    return _named(ax, "mean squared error")


def curve(
    results: xr.Dataset,
    ax: Axes | None = None,
    *,
    variable: str,
    along: str | None = None,
    estimators: Names = None,
) -> Axes:
    """Any variable that has one number per cell, or per cell and estimator."""
    along = chosen_axis(results, "along", along)
    data, title = section(results, variable, along)
    if variable in ("best_step", "best_gain"):
        data = _where_measured(data)
    if variable in ("curvature", "step_size", "step_gain"):
        data = _where_measured(data)
        data[variable] = _mostly_resolved(data, variable)
    array, se = data[variable], data.get(f"{variable}_se")
    bounds = xr.zeros_like(array, bool)
    if variable == "mse" and "mse_low" in data:
        bounds = array.isnull() & data["mse_low"].notnull()
        array = array.fillna(data["mse_low"])
    others = [str(dim) for dim in array.dims if dim not in (along, SEED)]
    if not is_numeric(array) or len(others) > 1:
        raise ValueError(f"variable needs one number per cell or estimator; {variable!r} is not so")
    if not others:
        lines = {"": _band(array, se)}
    else:
        dim, names = others[0], data[others[0]].values.tolist()
        if dim == "estimator" and (along or estimators):
            names = chosen_estimators(data, estimators)
        lines = {
            str(name): _band(array.sel({dim: name}), None if se is None else se.sel({dim: name}))
            for name in names
        }
    ax = canvas(ax)
    if bounds.any():
        _mark_lower_bounds(ax, data, along, lines, bounds.any(SEED))
    return draw(ax, data, along, lines, title, variable)


def _mark_lower_bounds(
    ax: Axes,
    data: xr.Dataset,
    along: str | None,
    lines: Mapping[str, np.ndarray],
    bounds: xr.DataArray,
) -> None:
    drawn = {name: rows[0] for name, rows in lines.items() if not np.isnan(rows[0]).all()}
    points = []
    for row, (name, middle) in enumerate(drawn.items()):
        marked = np.where(bounds.sel(estimator=name), middle, np.nan)
        points.append((swept_axis(ax, data[along]), marked) if along else ([marked], [row]))
    x, y = map(np.concatenate, zip(*points, strict=True))
    marker = "^" if along else ">"
    ax.plot(x, y, marker, markersize=11, fillstyle="none", color=INK, label="lower bound only")


def curvature(results: xr.Dataset, ax: Axes | None = None, *, along: str | None = None) -> Axes:
    """Curvature by each method. Rings mark the trusted value, where most seeds have one."""
    along = chosen_axis(results, "along", along)
    data, title = section(results, "curvature_by_method", along)
    data = _where_measured(data)
    by_method, se = data["curvature_by_method"], data["curvature_se_by_method"]
    lines = {
        method: band(by_method.sel({"method": method}), se.sel({"method": method}))
        for method in data["method"].values.tolist()
    }
    trusted = band(_mostly_resolved(data, "curvature"), data["curvature_se"])
    return draw(canvas(ax), data, along, lines | {"trusted": trusted}, title, "curvature")


def draw(
    ax: Axes,
    data: xr.Dataset,
    along: str | None,
    lines: Mapping[str, np.ndarray],
    title: str,
    quantity: str,
) -> Axes:
    lines = {name: rows for name, rows in lines.items() if not np.isnan(rows[0]).all()}
    if along is None:
        dots(ax, lines)
        return finish(ax, title, quantity, "")
    x = swept_axis(ax, data[along])
    for k, (name, rows) in enumerate(lines.items()):
        if name == "trusted":
            ring = look(name, markersize=11 if len(x) <= _MOST_MARKERS else 4, fillstyle="none")
            ax.plot(x, rows[0], **{**ring, "linestyle": "none"})
        else:
            dodge = 0 if is_numeric(data[along]) else 0.08 * (k - (len(lines) - 1) / 2)
            line(ax, data[along], x + dodge, rows, look(name))
    fit_scale(ax, "y", list(lines.values()))
    return finish(ax, title, along, quantity)


def line(
    ax: Axes, coordinate: xr.DataArray, x: np.ndarray, rows: np.ndarray, style: dict[str, Any]
) -> None:
    """A median with its band. Text values and points with no neighbour get bars instead."""
    middle, low, high = rows
    gap = np.pad(np.isnan(middle), 1, constant_values=True)
    alone = gap[:-2] & gap[2:]
    if is_numeric(coordinate):
        shade(ax, x, rows, style)
    else:
        alone, style = np.ones(len(x), bool), style | {"linestyle": ":"}
    ax.vlines(x[alone], low[alone], high[alone], color=style["color"], alpha=0.4, linewidth=4)
    if len(x) > _MOST_MARKERS:
        style = style | {"markevery": alone}
    ax.plot(x, middle, linewidth=1.5, **style)


def dots(ax: Axes, lines: Mapping[str, np.ndarray]) -> None:
    """A row for each name, with its median and its band."""
    for row, (name, (middle, low, high)) in enumerate(lines.items()):
        style = look(name, label=None, markersize=6)
        ax.hlines(row, low, high, color=style["color"], alpha=0.4, linewidth=4)
        ax.plot(middle, row, **style)
    ax.set_yticks(range(len(lines)), list(map(literal, lines)))
    ax.set_ylim(max(len(lines), 1) - 0.5, -0.5)
    fit_scale(ax, "x", list(lines.values()))


def _where_measured(data: xr.Dataset) -> xr.Dataset:
    """Training measures curvature only now and then. The iterations between are no gap."""
    tried = curvature_tried(data)
    if ITERATION in tried.dims and tried.any():
        return data.isel({ITERATION: tried.any(SEED).values})
    return data.copy()


def _mostly_resolved(data: xr.Dataset, name: str) -> xr.DataArray:
    return data[name].where(majority(data[name].notnull(), curvature_tried(data)))


def _band(array: xr.DataArray, se: xr.DataArray | None) -> np.ndarray:
    rows = band(array, se)
    if se is not None and array.sizes[SEED] == 1 and array.name in ("variance", "mse"):
        rows[1] = np.where(np.isnan(rows[1]), np.nan, lower_end(array, 1.96 * se).squeeze(SEED))
    return rows


def _named(ax: Axes, quantity: str) -> Axes:
    (ax.set_ylabel if ax.get_ylabel() else ax.set_xlabel)(quantity)
    return ax
