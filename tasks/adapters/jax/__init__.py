"""JAX functions and environments as torch sees them. Only this package and its backend need JAX."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class WatchedOperation(NamedTuple):
    """One operation of torch or of JAX, for the whole batch."""

    name: str
    line: str
    """The innermost "file.py:line" of a simulator or a policy, or ""."""
    source: str
    """The same, but never in a built-in environment."""
    step: int
    inputs: list[Tensor]
    outputs: list[Any]
    """Empty where a hand-written derivative begins, which `name` then describes."""
    backward: bool = False
    pointwise: bool = False
    severs: bool = False
    """Whether its result leaves the graph."""
    dtype: torch.dtype | None = None
    """The floating-point type that the user's code in JAX gives its first result."""
