"""Sums over an optimizer's tensors, and the test of a step that made things worse."""

import math
from collections.abc import Iterable

from torch import Tensor

# In standard errors: chance alone should almost never cost a step.
_CLEAR_RISE = 4


def clearly_higher(now: tuple[float, float], before: tuple[float, float]) -> bool:
    """Each is a loss and its standard error."""
    allowance = _CLEAR_RISE * math.hypot(now[1], before[1])
    return not math.isfinite(now[0]) or now[0] > before[0] + allowance


def norm(tensors: Iterable[Tensor]) -> float:
    return math.hypot(*(float(tensor.double().norm()) for tensor in tensors))


def dot(first: Iterable[Tensor], second: Iterable[Tensor]) -> float:
    return sum(float((a.double() * b).sum()) for a, b in zip(first, second, strict=True))
