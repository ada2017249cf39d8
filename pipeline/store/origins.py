"""What computed a store's cells: which methods, which version of the user's code, which backend."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ...tasks.spec.results import METHOD_VERSION
from .manifest import Manifest


class Origins:
    """Counts cells by their origin. A training that was continued can count under two."""

    def __init__(self, manifest: Manifest) -> None:
        self._current = current_versions(manifest)
        self.variables = (*self._current, "backend")
        self._counts: dict[str, Counter[Any]] = {name: Counter() for name in self.variables}

    def add(self, values: Mapping[str, Any]) -> None:
        """Count a cell, given its variables."""
        for name, counts in self._counts.items():
            found = np.ravel(values.get(name, ())).tolist()
            counts.update({value for value in found if value and value == value})

    def _outdated(self, name: str) -> int:
        return sum(n for value, n in self._counts[name].items() if value != self._current[name])

    def notes(self) -> Iterator[str]:
        """A sentence for each way in which the cells are not all alike, or not up to date."""
        if count := self._outdated("method_version"):
            yield (
                f"An earlier gradsweep computed {_cells(count)}, with other methods, and results "
                "that it lacked are NaN there. `method_version` shows which cells, and "
                "--recompute renews them"
            )
        if count := self._outdated("code_version"):
            yield (
                f"An earlier version of your code or data computed {_cells(count)}. "
                "`code_version` shows which cells, and --recompute renews them"
            )
        if len(backends := self._counts["backend"]) > 1:
            counts = ", ".join(f"{name} ({_cells(n)})" for name, n in sorted(backends.items()))
            yield f"The cells came from different backends: {counts}. `backend` shows which"


def current_versions(manifest: Manifest) -> dict[str, int]:
    return {"method_version": METHOD_VERSION, "code_version": manifest.code_version}


def _cells(count: int) -> str:
    return f"{count:,} cell{'s' * (count != 1)}"
