"""The loss along the direction."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from ...analysis.axes import SEED
from ...analysis.wording import where
from .slices import section
from .style import INK, canvas, finish, plain_numbers

_FIT = "#AA3377"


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
