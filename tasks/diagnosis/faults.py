"""What a diagnosis found, and how it prints."""

import textwrap
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Literal

import numpy as np

from ..spec.results import Result

if TYPE_CHECKING:
    import xarray

Cause = Literal["nonfinite", "wrong_derivative", "cut", "jump", "explosion", "precision"]
_WIDTH = 100


@dataclass(frozen=True)
class Fault:
    """One finding. What could not be located is None, or "" for `source`."""

    cause: Cause
    detail: str
    remedy: str
    step: int | None = None
    """From 0, after any warm-up."""
    trajectory: int | None = None
    """Its place in the batch of `analyze` with the same settings."""
    entry: int | None = None
    """Among the state's floating-point entries, or the observation's, as `detail` says."""
    source: str = ""
    """The "file.py:line" in the user's code."""

    @property
    def place(self) -> str:
        numbers = {"step": self.step, "trajectory": self.trajectory, "entry": self.entry}
        known = [f"{name} {number}" for name, number in numbers.items() if number is not None]
        return ", ".join(filter(None, [self.source, *known]))

    def __str__(self) -> str:
        head = f"{self.cause} at {self.place}" if self.place else self.cause
        return "\n".join([head, _indented(self.detail), _indented(f"Remedy: {self.remedy}")])


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """What `diagnose` returns. It prints as a few lines for each finding."""

    findings: tuple[Fault, ...]
    """The root cause first, and none for a sound problem."""
    unchecked: tuple[str, ...]
    """What could not be checked, and why."""
    measurements: Result

    @cached_property
    def data(self) -> "xarray.Dataset":
        """The measurements and the findings, as a sweep stores them."""
        return self.result().to_dataset()

    def result(self) -> Result:
        found = self.findings
        texts = {
            f"finding_{name}": np.array([getattr(fault, name) for fault in found], str)
            for name in ("cause", "source", "detail", "remedy")
        }
        numbers = {
            f"finding_{name}": np.array([getattr(fault, name) for fault in found], float)
            for name in ("step", "trajectory", "entry")
        }
        overall = {
            "root_cause": found[0].cause if found else "none",
            "unchecked": "\n".join(self.unchecked),
        }
        return self.measurements | Result(overall | texts | numbers)

    def __repr__(self) -> str:
        parts = [f"{number}. {fault}" for number, fault in enumerate(self.findings, 1)]
        parts = parts or ["No fault found" + (" in what was checked." if self.unchecked else ".")]
        if self.unchecked:
            parts.append("\n".join(["Not checked:", *map(_indented, self.unchecked)]))
        return "\n\n".join(parts)


def _indented(text: str) -> str:
    return textwrap.indent(textwrap.fill(text, _WIDTH - 3, break_on_hyphens=False), "   ")


def listed(names: list[str], most: int = 4) -> str:
    shown = names if len(names) <= most else [*names[: most - 1], f"{len(names) - most + 1} more"]
    return " and ".join(filter(None, [", ".join(shown[:-1]), shown[-1]]))
