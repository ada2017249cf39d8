"""Results in rows. Their labels and lengths may differ, so columns hold the union, padded."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...tasks.spec.results import VARIABLES, Result

Labels = Mapping[str, Sequence[str]]


class ResultTable:
    """`inner` names dimensions that every value has in front of its own, such as `iteration`."""

    def __init__(self, rows: int, inner: tuple[str, ...] = ()) -> None:
        self.rows, self.inner = rows, inner
        self.labels: dict[str, list[str]] = {}
        self.sizes: dict[str, int] = {}
        self._columns: dict[str, np.ndarray] = {}

    def dims(self, name: str) -> tuple[str, ...]:
        return self.inner + VARIABLES[name].dims

    def put(self, row: int | slice, result: Result) -> None:
        """Fill one row, or a slice of rows from values that have the rows in front."""
        for dim, names in result.labels.items():
            known = self.labels.setdefault(dim, [])
            known += [name for name in names if name not in known]
            self.sizes[dim] = len(known)
        for name, value in result.values.items():
            array = np.asarray(value, dtype=object if VARIABLES[name].dtype is str else float)
            if array.size:
                dims = self.dims(name)
                shape = array.shape[isinstance(row, slice) :]
                self.make_room(dims, shape)
                index = place(dims, shape, result.labels, self.labels)
                self.column(name)[(row, *index)] = array[()]

    def make_room(self, dims: Sequence[str], shape: Sequence[int]) -> None:
        for dim, size in zip(dims, shape, strict=True):
            self.sizes[dim] = max(size, self.sizes.get(dim, 0))

    def column(self, name: str) -> np.ndarray:
        shape = (self.rows, *(self.sizes[dim] for dim in self.dims(name)))
        old = self._columns.get(name)
        if old is None or old.shape != shape:
            text = VARIABLES[name].dtype is str
            self._columns[name] = np.full(shape, "" if text else np.nan, object if text else float)
            if old is not None:
                self._columns[name][tuple(map(slice, old.shape))] = old
        return self._columns[name]

    def result(self) -> Result:
        """All rows as one result, with the rows in front."""
        names = [name for name in VARIABLES if name in self._columns]
        return Result({name: self.column(name) for name in names}, self.labels)


def place(dims: Sequence[str], shape: Sequence[int], own: Labels, union: Labels) -> tuple[Any, ...]:
    """The index of a value with its `own` labels inside an array with the `union` of labels."""
    if all(list(own[dim]) == union[dim][: len(own[dim])] for dim in dims if dim in own):
        return tuple(map(slice, shape))
    places = [
        [union[dim].index(name) for name in own[dim]] if dim in own else range(size)
        for dim, size in zip(dims, shape, strict=True)
    ]
    return np.ix_(*places)
