"""One self-contained HTML page: the answers, then the evidence, then where it came from."""

import json
import os
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import Any

import xarray as xr
from jinja2 import Environment, StrictUndefined

from ..analysis.axes import ITERATION, SEED, along_epochs, at_end, has_status, in_memory, sweep_axes
from ..analysis.causes import grouped_findings
from ..analysis.findings import findings
from ..analysis.pooling import pooled
from ..analysis.sentences import answers, headline, progress
from ..analysis.summary import caption, columns
from ..analysis.wording import counted, label, listed
from ..errors import plain
from .drawing import data_url
from .gallery import Gallery
from .messages import grouped_messages
from .plots.style import color_of

_MOST_ROWS = 100


def write_report(results: xr.Dataset, path: str | os.PathLike[str]) -> None:
    """Write the page that `gradsweep report` makes, for a store, a part of it or one analysis."""
    Path(path).write_text(render(results), encoding="utf-8")


def render(results: xr.Dataset) -> str:
    results = along_epochs(results)
    dataset = pooled(in_memory(results))
    found = findings(at_end(dataset))
    done = has_status(dataset, "done")
    gallery = Gallery(dataset) if done.any() else None
    table = columns(dataset, found, _MOST_ROWS) if done.any() else []
    jinja = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = jinja.from_string((files(__package__) / "page.html").read_text(encoding="utf-8"))
    return template.render(
        title=plain(str(results.attrs.get("name") or "Gradient analysis")),
        progress=progress(dataset),
        complete=bool(done.all()),
        axes={plain(a): listed(map(label, results[a].values), 8) for a in sweep_axes(results)},
        headline=headline(dataset, found),
        opening=gallery.opening() if gallery else [],
        answers=answers(dataset),
        trained=ITERATION in dataset.dims,
        seeds=dataset.sizes[SEED],
        sections=gallery.sections() if gallery else {},
        faults=grouped_findings(at_end(dataset)),
        columns=table,
        table_caption=" ".join(caption(dataset, found, table, _MOST_ROWS)),
        messages={
            "Failed cells": grouped_messages(dataset, "error"),
            "Not diagnosed": grouped_messages(dataset, "unchecked"),
            "Warnings": grouped_messages(dataset, "warnings"),
        },
        provenance={
            name: _decoded(results.attrs[name])
            for name in ("workflow", "versions", "hashes", "format_version")
            if name in results.attrs
        },
        color_of=color_of,
        counted=counted,
        data_url=data_url,
    )


def _decoded(attribute: Any) -> str:
    """JSON text, one key a line."""
    with suppress(TypeError, ValueError):
        attribute = json.loads(attribute)
    if not isinstance(attribute, dict):
        return str(attribute)
    return "\n".join(
        f"{plain(key)}: {plain(v) if isinstance(v, str) else json.dumps(v, ensure_ascii=False)}"
        for key, v in attribute.items()
    )
