"""The loss along the direction."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from ...analysis.axes import SEED
from ...analysis.wording import where
from .slices import section
from .style import FAINT, INK, SPARE, canvas, finish, fit_scale, plain_numbers

_FIT = "#AA3377"
_MOST_SEEDS = 4


def step(results: xr.Dataset, ax: Axes | None = None) -> Axes:
    """The change in the loss at each step that was tried, with a ring at `best_step`.

    Each seed has its own direction, and so its own line. The first few are shown.
    """
    data, title = section(results, "search_gain")
    ax, shown = canvas(ax), []
    seeds = np.flatnonzero(data["search_gain"].notnull().any("search_point").values)[:_MOST_SEEDS]
    for k in seeds:
        cell, color = data.isel({SEED: k}), SPARE[k % len(SPARE)]
        x, gain, se = (cell[f"search_{name}"].values for name in ("step", "gain", "gain_se"))
        name = where({SEED: cell[SEED].values[()]}) if data.sizes[SEED] > 1 else None
        ax.errorbar(x, -gain, 1.96 * se, fmt="none", ecolor=color, alpha=0.5)
        ax.plot(x, -gain, "o-", color=color, markersize=3.5, linewidth=1.3, label=name)
        best = np.isclose(x, float(cell["best_step"]), atol=0)
        ax.plot(x[best], -gain[best], "o", color=color, markersize=11, fillstyle="none")
        shown.append(np.stack([x, gain + 1.96 * se, gain - 1.96 * se]))
    ax.plot([], [], "o", color=INK, markersize=9, fillstyle="none", label="best step")
    ax.axhline(0, color="#999999", linewidth=0.8, zorder=0)
    x, most, least = np.hstack([np.empty((3, 0)), *shown])
    fit_scale(ax, "x", [x])
    # A step that is far too long can raise the loss by so much that the fall would not show.
    if (least > 0).any():
        depth = np.nanmax(most[least > 0])
        ax.set_ylim(-1.15 * depth, np.clip(-1.1 * np.nanmin(least), 0.1 * depth, 0.7 * depth))
    plain_numbers(ax.yaxis)
    ax.grid(axis="y", color=FAINT, linewidth=0.6)
    return finish(ax, title, "length of the step", "change in the loss")


def profile(results: xr.Dataset, ax: Axes | None = None) -> Axes:
    """The measured loss beside the parabola that the slope and the trusted curvature predict.

    Each seed has its own direction, so only the first seed that has a profile is shown.
    """
    data, title = section(results, "profile_loss")
    ax = canvas(ax)
    cell = data.isel(
        {SEED: int(data["profile_loss"].notnull().any("profile_point").values.argmax())}
    )
    if SEED in cell.coords:
        title = ", ".join(filter(None, [title, where({SEED: cell[SEED].values[()]})]))
    known = np.isfinite(cell["profile_offset"].values + cell["profile_loss"].values)
    offset, loss, se = (cell[f"profile_{v}"].values[known] for v in ("offset", "loss", "se"))
    ax.errorbar(offset, loss, 1.96 * se, fmt="o", color=INK, markersize=4, label="measured")
    slope, curvature, step = (
        float(cell.get(v, np.nan)) for v in ("slope", "curvature", "step_size")
    )
    if known.any() and np.isfinite(slope + curvature):
        change = np.polynomial.Polynomial([0, slope, curvature / 2])
        nearest = np.abs(offset).argmin()
        level = loss[nearest] - change(offset[nearest])
        s = np.linspace(offset.min(), offset.max(), 101)
        ax.plot(s, level + change(s), color=_FIT, label="from slope and curvature")
        if -step >= offset.min():
            ax.axvline(-step, color=_FIT, linestyle=":", label="step")
    else:
        ax.text(0.5, 0.97, "curvature unresolved", transform=ax.transAxes, ha="center", va="top")
    plain_numbers(ax.xaxis)
    ax.locator_params(axis="x", nbins=5)
    return finish(ax, title, "distance along the gradient", "mean loss")
