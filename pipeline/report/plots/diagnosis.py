"""Figures of where a diagnosis found the gradient to grow or go wrong, at one setting."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from ...analysis.seeds import median
from .slices import section
from .style import COLORS, INK, canvas, finish, fit_scale, name_ticks

_QUANTILES = {
    "max": ("largest", COLORS["pathwise"]),
    "p90": ("90%", COLORS["ivw"]),
    "median": ("median", INK),
}
_SHARES = {
    "variance_share": ("of the pathwise variance", COLORS["pathwise"]),
    "gap_share": ("of the gap to score", COLORS["score"]),
}
_MOST_ENTRIES = 12


def adjoint_by_step(results: xr.Dataset, ax: Axes | None = None) -> Axes:
    """Quantiles over trajectories of the adjoint's norm. The backward pass runs leftwards."""
    data, title = section(results, "adjoint_norm")
    ax, norms = canvas(ax), median(data["adjoint_norm"].where(data["adjoint_norm"] > 0))
    for quantile, (name, color) in _QUANTILES.items():
        ax.plot(norms.sel(adjoint_quantile=quantile), ".-", color=color, markersize=3, label=name)
    fit_scale(ax, "y", [norms.values])
    ax.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    return finish(ax, title, "step", "norm of the adjoint")


def adjoint_by_entry(results: xr.Dataset, ax: Axes | None = None) -> Axes:
    """The entries of the state, or of a hidden state's observation, with the largest adjoints."""
    data, title = section(results, "adjoint_by_entry")
    ax, peaks = canvas(ax), median(data["adjoint_by_entry"]).dropna("entry", how="all")
    order = np.argsort(-peaks.sel(adjoint_quantile="max").values, kind="stable")
    peaks = peaks.isel(entry=order[:_MOST_ENTRIES]).where(lambda x: x > 0)
    rows = np.arange(peaks.sizes["entry"])
    for quantile, (name, color) in _QUANTILES.items():
        ax.plot(peaks.sel(adjoint_quantile=quantile), rows, "o", color=color, label=name)
    if len(rows):
        name_ticks(ax.yaxis, peaks["entry"].values, most=_MOST_ENTRIES)
        ax.set_ylim(len(rows) - 0.5, -0.5)
    fit_scale(ax, "x", [peaks.values])
    return finish(ax, title, "peak of the adjoint over the steps", "")


def shares_by_step(results: xr.Dataset, ax: Axes | None = None) -> Axes:
    """How much of the pathwise variance, and of its gap to score, each step's action carries."""
    data, title = section(results, "variance_share")
    ax = canvas(ax)
    for variable, (name, color) in _SHARES.items():
        if (shares := median(data[variable])).count():
            ax.plot(shares, ".-", color=color, markersize=3, label=name)
    ax.set_ylim(bottom=0)
    ax.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    return finish(ax, title, "step of the action", "share")
