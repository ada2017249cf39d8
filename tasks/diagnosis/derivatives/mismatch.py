"""A place where autograd and finite differences disagree, before it is explained."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from ..experiment import Context


@dataclass(frozen=True)
class WrongEntry:
    """One derivative, of an output in an input."""

    output: str
    output_entry: int | None
    input: str
    input_entry: int | None
    predicted: float
    measured: float
    weight: float
    """How much it matters, to order them by."""


@dataclass(frozen=True)
class Mismatch:
    row: int
    first: int
    last: int
    """The fault lies in one of the steps from `first` to `last`."""
    ratio: float
    """Autograd's slope over the measured one."""
    extent: str
    """How widespread it is, in words."""
    entries: list[WrongEntry]
    lacks_path: bool
    gap: Callable[[int, Context], float]
    """Measures the disagreement again, to the side 1 or -1 and under a watch."""
    in_policy: bool = False


@dataclass(frozen=True)
class DerivativeSearch:
    explain: Callable[[], Mismatch] | None
    """Narrows down the first disagreement, if there is one."""
    settled: Tensor
    """Where the comparison could tell, as [step, trajectory]."""
