"""Figures of the gradients at one setting."""

from collections.abc import Sequence

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from ....tasks.spec.remedies import ARGUMENTS, is_label, read_remedy
from ...analysis.axes import estimator_names, measured
from ...analysis.findings import best_remedy
from ...analysis.seeds import median
from .slices import band, chosen_estimators, section
from .style import FAINT, INK, canvas, finish, fit_scale, look, name_ticks, shade
from .sweeps import dots

_QUANTILES = {"norm_median": "median", "norm_p90": "90%", "norm_p99": "99%", "norm_max": "largest"}


def remedies(results: xr.Dataset, ax: Axes | None = None) -> Axes:
    """Each remedy's cosine with the true gradient, from mild to strong. A ring marks the best."""
    data, title = section(results, "true_cosine")
    ax, names = canvas(ax), estimator_names(data)
    plain = [name for name in ("pathwise", "score", "hybrid") if name in names]
    lines = {
        name: band(*(measured(data, v, name) for v in ("true_cosine", "true_cosine_se")))
        for name in plain + sorted(filter(is_label, names), key=_mildest_first)
    }
    lines = {name: rows.clip(-1, 1) for name, rows in lines.items() if not np.isnan(rows[0])}
    dots(ax, lines)
    if (best := best_remedy(data).item()) in lines:
        point = lines[best][0], list(lines).index(best)
        ax.plot(*point, "o", markersize=12, fillstyle="none", color=INK, label="best remedy")
    ax.set_xscale("linear")
    ax.set_xlim(min([0.0, *(np.nanmin(rows) for rows in lines.values())]) - 0.06, 1.06)
    ax.grid(axis="y", color=FAINT, linewidth=0.4)
    return finish(ax, title, "cosine with the true gradient", "")


def _mildest_first(name: str) -> tuple[int, float]:
    remedy = read_remedy(name)
    return (list(ARGUMENTS).index(remedy.kind), -(remedy.argument or 0)) if remedy else (0, 0)


def mixing(results: xr.Dataset, ax: Axes | None = None) -> Axes:
    """The error of `alpha * pathwise + (1 - alpha) * score`, beside estimators that pick alpha."""
    data, title = section(results, "covariance")
    ax = canvas(ax)
    alpha = xr.DataArray(np.linspace(0, 1, 201), dims="alpha")
    score, pathwise = (measured(data, "mse", name) for name in ("score", "pathwise"))
    size = measured(data, "error_batch_size").fillna(data["trajectory_count"])
    shared = data["covariance"] / size
    mixed = alpha**2 * pathwise + (1 - alpha) ** 2 * score + 2 * alpha * (1 - alpha) * shared
    rows = band(mixed.clip(min=0))
    ax.fill_between(alpha, rows[1], rows[2], color=INK, alpha=0.12, linewidth=0)
    ax.plot(alpha, rows[0], color=INK, linewidth=1.2, label="fixed weight")
    shown = [rows]
    for name in ("score", "pathwise", "ivw", "hybrid"):
        weight, error = (median(measured(data, v, name)).values for v in ("alpha", "mse"))
        if name in estimator_names(data) and np.isfinite(weight + error):
            ax.plot(
                weight,
                error,
                **look(
                    name, markersize=9 if name in ("score", "pathwise") else 5, linestyle="none"
                ),
            )
            shown.append(error)
    fit_scale(ax, "y", shown)
    return finish(ax, title, "weight on pathwise", "mean squared error")


def tail(
    results: xr.Dataset, ax: Axes | None = None, *, estimators: str | Sequence[str] | None = None
) -> Axes:
    """Quantiles of one trajectory's gradient norm. At a steep end, few carry the variance."""
    data, title = section(results, "norm_median")
    ax = canvas(ax)
    norms = data[list(_QUANTILES)].to_dataarray("quantile")
    x, shown = np.arange(len(_QUANTILES)), []
    for name in chosen_estimators(data, estimators):
        rows = band(norms.sel(estimator=name))
        if not np.isnan(rows[0]).all():
            shade(ax, x, rows, look(name))
            ax.plot(x, rows[0], linewidth=1.5, **look(name))
            shown.append(rows)
    ax.set_xticks(x, list(_QUANTILES.values()))
    fit_scale(ax, "y", shown)
    return finish(ax, title, "quantile over trajectories", "gradient norm")


def variance_by_layer(
    results: xr.Dataset, ax: Axes | None = None, *, estimators: str | Sequence[str] | None = None
) -> Axes:
    """The variance in each parameter tensor, from the first at the top to the last."""
    data, title = section(results, "variance_by_tensor")
    ax = canvas(ax)
    # A store pads each cell to the tensors of all its policies.
    variances = data["variance_by_tensor"].dropna("tensor", how="all")
    names, shown = chosen_estimators(data, estimators), []
    for k, name in enumerate(names):
        rows = band(variances.sel(estimator=name))
        if not np.isnan(rows[0]).all():
            y = np.arange(rows.shape[1]) + 0.5 * ((k + 0.5) / len(names) - 0.5)
            ax.hlines(y, rows[1], rows[2], color=look(name)["color"], alpha=0.4, linewidth=3)
            ax.plot(rows[0], y, **look(name, markersize=5, linestyle="none"))
            shown.append(rows)
    if shown:
        name_ticks(ax.yaxis, variances["tensor"].values, most=16)
        ax.set_ylim(variances.sizes["tensor"] - 0.5, -0.5)
    fit_scale(ax, "x", shown)
    return finish(ax, title, "variance per trajectory", "")
