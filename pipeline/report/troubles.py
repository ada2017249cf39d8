"""Failures and warnings, grouped so that ten thousand cells with one cause make one entry."""

import re
from dataclasses import dataclass, field

import numpy as np
import xarray as xr

from ..answers.axes import ITERATION
from ..answers.regions import coordinates
from ..answers.wording import plain, where

_NUMBER = re.compile(r"-?\d[\d.,]*(e[-+]?\d+)?")
_MOST_PLACES = 4


@dataclass
class Trouble:
    """Messages that differ only in their numbers. The text is that of the first cell listed."""

    text: str
    details: str
    cells: dict[tuple[int, ...], None] = field(default_factory=dict)
    places: list[str] = field(default_factory=list)


def troubles(dataset: xr.Dataset, variable: str) -> list[Trouble]:
    """The commonest first. `error` holds one message and its traceback, the others one a line."""
    if variable not in dataset:
        return []
    texts = dataset[variable]
    dims = [str(dim) for dim in texts.dims if dim != ITERATION]
    values = texts.transpose(*dims, ...).values
    groups: dict[str, Trouble] = {}
    for index in np.argwhere(values != "").tolist():
        cell, lines = tuple(index[: len(dims)]), str(values[tuple(index)]).splitlines()
        details = "\n".join(map(plain, lines[1:])) if variable == "error" else ""
        for line in lines[:1] if variable == "error" else filter(None, lines):
            group = groups.setdefault(_NUMBER.sub("#", line), Trouble(plain(line), details))
            if cell not in group.cells and len(group.places) < _MOST_PLACES:
                group.places.append(where(coordinates(texts, dict(zip(dims, cell, strict=True)))))
            group.cells[cell] = None
    return sorted(groups.values(), key=lambda group: -len(group.cells))
