"""The best estimator over two axes."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb

from ....tasks.stats.verdict import INCONCLUSIVE
from ...analysis.axes import SEED, estimator_names, has_status
from ...analysis.comparison import IF_UNBIASED, PairwiseComparison
from ...analysis.findings import recommendation
from ...analysis.wording import number, require_one_of
from .slices import chosen_axis, ranked_axes, section
from .style import COLORS, INK, canvas, color_of, finish, literal, name_ticks

_CONDITIONAL = "pathwise, if unbiased"
_OTHER = {
    _CONDITIONAL: "#F2C4A0",
    INCONCLUSIVE: "#D9D9D9",
    "failed": "#333333",
    "no result": "#FFFFFF",
}
_MOST_LABELS = 80


def best_estimator(
    results: xr.Dataset,
    ax: Axes | None = None,
    *,
    x: str | None = None,
    y: str | None = None,
    between: tuple[str, str] | None = None,
) -> Axes:
    """The estimator that most seeds recommend. Inconclusive settings are grey, with a "?".

    With `between`, it is whichever of those two clearly has the lower error, and by what factor.
    """
    spare = [axis for axis in ranked_axes(results) if axis not in (x, y)]
    x = chosen_axis(results, "x", x) if x or not spare else spare.pop(0)
    y = chosen_axis(results, "y", y) if y else next(iter(spare), None)
    if x is None or x == y:
        raise ValueError(f"a map needs one or two different axes, found x={x!r} and y={y!r}")
    data, title = section(results, "mse" if between else "recommended", x, y)
    best, notes = _compared(data, *between) if between else _recommended(data)
    failed = has_status(data, "failed").any(SEED)
    best = xr.where(best != "", best, xr.where(failed, "failed", "no result"))
    notes = xr.where(best == INCONCLUSIVE, "?", xr.where(best == "failed", "failed", notes))
    notes = xr.where(best == _CONDITIONAL, "if unbiased", notes)
    names, texts = (np.atleast_2d(a.transpose(*filter(None, [y, x])).values) for a in (best, notes))
    ax = canvas(ax)
    _paint(ax, names, texts)
    name_ticks(ax.xaxis, data[x].values)
    name_ticks(ax.yaxis, data[y].values) if y else ax.set_yticks([])
    finish(ax, title, x, y or "")
    ax.legend(frameon=False, fontsize="small", loc="upper left", bbox_to_anchor=(1, 1))
    return ax


def _recommended(data: xr.Dataset) -> tuple[xr.DataArray, xr.DataArray]:
    best = recommendation(data)
    return best, best.copy(data=np.char.replace(best.values, "total_propagation", "total_prop."))


def _compared(data: xr.Dataset, first: str, second: str) -> tuple[xr.DataArray, xr.DataArray]:
    for name in (first, second):
        require_one_of("each of between", name, estimator_names(data))
    lead, ratio = (
        PairwiseComparison(first, second).lead(data),
        PairwiseComparison(first, second).ratio(data),
    )
    best = xr.where(lead > 0, first, xr.where(lead < 0, second, INCONCLUSIVE))
    best = xr.where(abs(lead) == IF_UNBIASED, _CONDITIONAL, best)
    factor = ratio.where(lead < 0, 1 / ratio).where(abs(lead) == 1)
    texts = [f"{number(f, 2)}\xd7" if np.isfinite(f) else "" for f in factor.values.flat]
    return best.where(lead.notnull(), ""), factor.copy(data=np.reshape(texts, factor.shape))


def _paint(ax: Axes, names: np.ndarray, texts: np.ndarray) -> None:
    image = np.ones((*names.shape, 3))
    further = {name: color_of(name) or "#777777" for name in sorted(set(names.flat) - {*_OTHER})}
    for name, color in (COLORS | further | _OTHER).items():
        if (here := names == name).any():
            image[here] = to_rgb(color)
            ax.fill(
                [], [], facecolor=color, edgecolor="#999999", linewidth=0.5, label=literal(name)
            )
    ax.imshow(image, origin="lower", aspect="auto", interpolation="nearest")
    ax.spines[:].set_visible(False)
    ax.tick_params(length=0)
    rows, columns = names.shape
    if names.size > _MOST_LABELS or columns > 10:
        return
    ax.hlines(np.arange(1, rows) - 0.5, -0.5, columns - 0.5, color="white")
    ax.vlines(np.arange(1, columns) - 0.5, -0.5, rows - 0.5, color="white")
    for (row, column), text in np.ndenumerate(texts):
        color = INK if image[row, column].mean() > 0.6 else "white"
        size = "small" if columns <= 6 else "xx-small"
        ax.text(column, row, literal(text), ha="center", va="center", color=color, fontsize=size)
