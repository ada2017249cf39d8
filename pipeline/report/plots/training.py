"""Training curves."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from ...analysis.axes import ITERATION, SEED, setting_axes
from ...analysis.regions import coordinates, positions
from ...analysis.training import ways_of_training
from ...analysis.wording import where
from .slices import band, coverage, ranked_axes, section
from .style import COLORS, SPARE, canvas, finish, fit_scale, literal, plain_numbers
from .sweeps import line

_MOST_LINES = 8
_DASHES = ("-", "--", ":", "-.")


def training(results: xr.Dataset, ax: Axes | None = None, *, variable: str = "loss") -> Axes:
    """A variable against the iteration, with one line for each way of training."""
    if ITERATION not in results.dims:
        raise ValueError("training curves need an `iteration` dimension, which the results lack")
    axes = line_axes(results)
    data, title = section(results, variable, ITERATION, *axes)
    if others := set(data[variable].dims) - {*axes, ITERATION, SEED}:
        raise ValueError(f"variable needs one number per iteration, but {variable!r} has {others}")
    ax, shown = canvas(ax), []
    for position in positions(xr.ones_like(coverage(data, variable, axes), bool)):
        rows = band(data[variable].isel(position))
        if not np.isnan(rows[0]).all():
            line(ax, data[ITERATION], data[ITERATION].values, rows, _style(data, position))
            shown.append(rows)
    fit_scale(ax, "y", shown)
    plain_numbers(ax.xaxis)
    ax.locator_params(axis="x", integer=True, nbins=6)
    return finish(ax, title, ITERATION, variable)


def line_axes(results: xr.Dataset) -> list[str]:
    """The axes that fit in one figure, those of the `train` section first."""
    axes = sorted(ranked_axes(results), key=lambda axis: not axis.startswith("train"))
    ways = ways_of_training(results, axes) or axes
    chosen = ways[:1]
    for axis in ways[1:]:
        if np.prod([results.sizes[name] for name in [*chosen, axis]]) <= _MOST_LINES:
            chosen.append(axis)
    return [axis for axis in setting_axes(results) if axis in chosen]


def _style(data: xr.Dataset, position: dict[str, int]) -> dict[str, str]:
    named = coordinates(data, position)
    estimator = next((axis for axis, value in named.items() if str(value) in COLORS), None)
    rest = {axis: k for axis, k in position.items() if axis != estimator}
    k = int(np.ravel_multi_index(list(rest.values()), [data.sizes[a] for a in rest])) if rest else 0
    return {
        "color": COLORS[str(named[estimator])] if estimator else SPARE[k % len(SPARE)],
        "linestyle": _DASHES[(k if estimator else k // len(SPARE)) % len(_DASHES)],
        "label": literal(where(named)),
    }
