"""Failures and warnings, grouped so that ten thousand cells with one cause make one entry."""

import re
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import xarray as xr

from ..analysis.axes import ITERATION
from ..analysis.regions import coordinates
from ..analysis.wording import label, listed, where
from ..errors import plain

_NUMBER = re.compile(r"-?\d[\d.,]*(e[-+]?\d+)?")


@dataclass(frozen=True)
class MessageGroup:
    """Messages that differ only in their numbers. The text is that of the cell `example`."""

    text: str
    details: str
    example: str
    count: int
    shared: str
    """What all of the cells have in common."""


def grouped_messages(dataset: xr.Dataset, variable: str) -> list[MessageGroup]:
    """The commonest first. `error` holds one message and its traceback, the others one a line."""
    if variable not in dataset:
        return []
    axes = [str(dim) for dim in dataset[variable].dims if dim != ITERATION]
    texts = dataset[variable].transpose(*axes, ...).values
    groups: dict[str, dict[tuple[int, ...], tuple[str, list[str]]]] = defaultdict(dict)
    for index in np.argwhere(texts != "").tolist():
        lines = str(texts[tuple(index)]).splitlines()
        messages, details = (lines[:1], lines[1:]) if variable == "error" else (lines, [])
        for message in filter(None, messages):
            groups[_NUMBER.sub("#", message)].setdefault(
                tuple(index[: len(axes)]), (message, details)
            )
    found = []
    for cells in sorted(groups.values(), key=len, reverse=True):
        first, (message, details) = next(iter(cells.items()))
        example = where(coordinates(dataset, dict(zip(axes, first, strict=True))))
        shared = [
            f"{plain(axis)}={listed(map(label, dataset[axis].values[sorted(set(places))]))}"
            for axis, places in zip(axes, zip(*cells, strict=True), strict=True)
            if len(set(places)) < dataset.sizes[axis]
        ]
        trace = "\n".join(map(plain, details))
        found.append(MessageGroup(plain(message), trace, example, len(cells), "; ".join(shared)))
    return found
