"""A figure as an image that a page can hold inline."""

import base64
import io
import warnings

import matplotlib.style
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .gallery import Exhibit

_PANEL_INCHES = {1: 4.9, 2: 5.0, 3: 3.4, 4: 2.55}
_STYLE = {
    "font.size": 9.5,
    "axes.edgecolor": "#666666",
    "legend.frameon": False,
    "legend.columnspacing": 1.2,
    "legend.handletextpad": 0.5,
    "svg.fonttype": "none",  # The browser draws the text, so any script shows.
    "svg.hashsalt": "gradsweep",
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
}


def data_url(exhibit: Exhibit) -> str:
    """An SVG in an `img` runs no script and loads nothing, whatever its labels say."""
    columns = len(exhibit.panels)
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        warnings.filterwarnings("ignore", "overflow")  # A margin around a variance of 1e300
        size = (columns * _PANEL_INCHES[columns], exhibit.inches_high)
        figure = Figure(figsize=size, layout="constrained")
        axes = list(figure.subplots(1, columns, squeeze=False).flat)
        for panel, ax in zip(exhibit.panels, axes, strict=True):
            panel(ax)
        _one_legend(figure, axes)
        for ax in axes[1:]:
            _drop_repeats(ax, axes[0])
        svg = io.BytesIO()
        figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"


def _drop_repeats(ax: Axes, leftmost: Axes) -> None:
    if ax.get_ylabel() == leftmost.get_ylabel():
        ax.set_ylabel("")
    if ax.yaxis_inverted():  # Rows with names, not a scale of its own
        names, first = ([t.get_text() for t in a.get_yticklabels()] for a in (ax, leftmost))
        ax.tick_params(labelleft=names != first)


def _one_legend(figure: Figure, axes: list[Axes]) -> None:
    entries: dict[str, Artist] = {}
    for ax in axes:
        if legend := ax.get_legend():
            handles, labels = ax.get_legend_handles_labels()
            entries |= dict(zip(labels, handles, strict=True))
            legend.remove()
    if entries:
        fit = int(figure.get_figwidth() / (0.45 + 0.072 * sum(map(len, entries)) / len(entries)))
        figure.legend(entries.values(), entries, loc="outside upper left", ncols=max(fit, 1))
