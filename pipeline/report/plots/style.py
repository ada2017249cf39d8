"""Colours, scales and labels that every figure shares."""

from collections.abc import Sequence
from textwrap import fill
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from ....tasks.spec.remedies import is_label
from ...analysis.axes import is_geometric, is_numeric
from ...analysis.wording import label, number
from ...errors import plain

# From the colour-blind-safe palettes of Okabe and Ito and of Paul Tol. Markers differ as well.
_LOOKS = {
    "score": ("#0072B2", "o"),
    "pathwise": ("#D55E00", "s"),
    "hybrid": ("#009E73", "D"),
    "score_cv": ("#56B4E9", "v"),
    "ivw": ("#E69F00", "^"),
    "min_variance": ("#CC79A7", "<"),
    "aobg": ("#332288", ">"),
    "ddcg": ("#882255", "P"),
    "total_propagation": ("#999933", "X"),
    "ivw_h": ("#663300", "p"),
    "adaptive": ("#117733", "*"),
    "finite_difference": ("#777777", "^"),
}
# All the settings of one remedy look alike.
_REMEDIES = {
    "decay": ("#AA3377", "h"),
    "truncate": ("#CCBB44", "8"),
    "state_clip": ("#44AA99", "*"),
    "trajectory_clip": ("#EE6677", "d"),
    "detach_observation": ("#8888CC", "H"),
    "gae": ("#004488", "v"),
}
COLORS = {name: color for name, (color, _) in _LOOKS.items()}
INK, FAINT = "#222222", "#E4E4E4"
# For lines that are not estimators.
SPARE = (INK, "#AA3377", "#66CCEE", "#CCBB44", "#EE6677", "#8888CC", "#225522", "#AAAAAA")
_MOST_TICKS = 8


def color_of(name: str) -> str | None:
    """Of a built-in estimator or a remedy."""
    return _known(name)[0] if name in _LOOKS or is_label(name) else None


def _known(name: str) -> tuple[str, str]:
    return _REMEDIES[name.partition("(")[0]] if is_label(name) else _LOOKS.get(name, (INK, "o"))


def look(name: str, **changes: Any) -> dict[str, Any]:
    color, marker = _known(name)
    # What often coincides with score or pathwise is smaller and dashed, so that both show.
    size, dashes = (6, "-") if name in ("score", "pathwise", "") else (3.5, "--")
    style = {"color": color, "marker": marker, "markersize": size, "linestyle": dashes}
    return style | {"label": literal(name)} | changes


def shade(ax: Axes, x: np.ndarray, rows: np.ndarray, style: dict[str, Any]) -> None:
    """The band of a line. That of a dashed line is fainter, as it often covers another's."""
    alpha = 0.18 if style["linestyle"] == "-" else 0.08
    ax.fill_between(x, rows[1], rows[2], color=style["color"], alpha=alpha, linewidth=0)


def literal(text: str) -> str:
    """Matplotlib reads text between dollar signs as mathematics."""
    return plain(text).replace("$", r"\$")


def canvas(ax: Axes | None) -> Axes:
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def finish(ax: Axes, title: str, x: str, y: str) -> Axes:
    lines = fill(literal(title), 36, max_lines=4, placeholder=" …")
    ax.set_title(lines, fontsize="medium", loc="left")
    ax.set(xlabel=literal(x), ylabel=literal(y), axisbelow=True)
    if ax.get_legend_handles_labels()[0]:
        ax.legend(frameon=False, fontsize="small")
    return ax


def fit_scale(ax: Axes, which: str, shown: Sequence[np.ndarray]) -> None:
    """A log scale for values that span a decade. Zeros and negative values stay in sight."""
    values = np.concatenate([np.empty(0), *map(np.ravel, shown)])
    values = values[np.isfinite(values)]
    sizes = np.abs(values[values != 0])
    axis = ax.xaxis if which == "x" else ax.yaxis
    set_scale = ax.set_xscale if which == "x" else ax.set_yscale
    decades = np.log10(sizes.max()) - np.log10(sizes.min()) if len(sizes) else 0.0
    ticks = 5 if which == "x" else 7
    if decades >= 1 and (values > 0).all():
        set_scale("log")
        subs = (1, 3) if 2 * decades < ticks - 2 else (1,)
        axis.set_major_locator(LogLocator(subs=subs, numticks=ticks))
    elif decades >= 2:
        threshold = 10 ** np.floor(np.log10(max(np.quantile(sizes, 0.1), sizes.max() * 1e-12)))
        set_scale("symlog", linthresh=threshold, linscale=max(1.0, decades / 6))
        axis.get_major_locator().set_params(numticks=ticks)  # type: ignore[call-arg]
    else:
        axis.set_major_locator(MaxNLocator(ticks - 1, steps=[1, 2, 5, 10]))
    plain_numbers(axis)
    ax.autoscale(axis=which)  # type: ignore[arg-type]
    ax.grid(axis=which, color=FAINT, linewidth=0.6)  # type: ignore[arg-type]


def swept_axis(ax: Axes, coordinate: xr.DataArray) -> np.ndarray:
    """Make a swept axis the horizontal one, and return where its values lie."""
    values = coordinate.values
    if not is_numeric(coordinate):
        name_ticks(ax.xaxis, values)
        ax.set_xlim(-0.5, len(values) - 0.5)
        return np.arange(len(values))
    if is_geometric(values):
        ax.set_xscale("log")
    plain_numbers(ax.xaxis)
    # The whole axis shows, so that values with no result leave a visible gap.
    ax.update_datalim([(values[0], 1), (values[-1], 1)], updatey=False)
    if len(values) <= _MOST_TICKS and _well_spaced(ax.xaxis.get_transform().transform(values)):
        ax.set_xticks(values, [label(value) for value in values])
    return values


def name_ticks(axis: Axis, values: np.ndarray, most: int = _MOST_TICKS) -> None:
    """Label positions 0, 1, ... with as many of the values as there is room for."""
    names = [label(value) for value in values]
    if len({name.rpartition("/")[0] for name in names}) == 1:  # Checkpoints in one folder
        names = [name.rpartition("/")[2] for name in names]
    names = [name if len(name) <= 24 else f"{name[:8]}…{name[-15:]}" for name in names]
    ticks = range(0, len(names), -(-len(names) // most))
    axis.set_ticks(ticks, [literal(names[k]) for k in ticks])
    if axis.axis_name == "x" and max(map(len, names)) * len(ticks) > 32:  # type: ignore[attr-defined]
        for text in axis.get_ticklabels():
            text.set(rotation=30, horizontalalignment="right", rotation_mode="anchor")


def _well_spaced(places: np.ndarray) -> bool:
    return len(places) < 2 or bool(np.diff(places).min() > np.ptp(places) / 10)


def _tick(value: float, _position: int) -> str:
    return number(value, 8).replace(",", "") if abs(value) != 1e4 else f"{value / 1e4:.0f}e4"


def plain_numbers(axis: Axis) -> None:
    axis.set_major_formatter(FuncFormatter(_tick))
    axis.set_minor_locator(NullLocator())
