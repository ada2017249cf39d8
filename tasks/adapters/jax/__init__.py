"""JAX functions and environments as torch sees them. Only this package and its backend need JAX."""

from typing import NamedTuple

import torch
from torch import Tensor


class JaxOperation(NamedTuple):
    """One primitive, on copies of its arrays for the whole batch."""

    name: str
    line: str
    """The user's "file.py:line", or ""."""
    inputs: list[Tensor]
    outputs: list[Tensor]
    dtype: torch.dtype | None
    """The floating-point type that the user's code gives its first result."""
    step: int
    backward: bool
