"""The curvature along the gradient, from how fast a closure's slope changes."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..compiler.precision_watch import PrecisionWatch
from ..core.contexts import replayer, restored
from ..core.flags import full_float32
from ..core.precision import too_coarse
from ..spec.errors import GradsweepWarning

_TOLERANCE = 0.02
# A slope's rounding error, in units of its type's epsilon.
_ROUNDING = 16


class Secant:
    """Every call of the closure draws the same numbers from the global generators."""

    def __init__(self, closure: Callable[[], Any], parameters: Sequence[Tensor]) -> None:
        self.closure = closure
        self.replay, self.watch = replayer(parameters[0].device), PrecisionWatch(parameters)

    def first_call(self) -> Any:
        """The one that gives the gradient to step on."""
        with full_float32(), self.watch:
            return self.closure()

    def curvature(self, unit: dict[Tensor, Tensor]) -> float:
        """How fast the slope falls on the way downhill, or NaN with a warning."""
        if name := too_coarse(self.watch.dtype):
            return _unresolved(
                f"the closure computes in {name}, which is too coarse for differences; "
                "run it in float32"
            )
        eps = torch.finfo(self.watch.dtype).eps
        # Short, yet long enough that the change in the slope stands clear of rounding.
        length = eps ** (1 / 3) * max(1.0, *(float(p.detach().double().norm()) for p in unit))
        slope = _slope(unit)
        fall = slope - self._slope_at(unit, -length)
        rise = self._slope_at(unit, length) - slope
        allowed = _TOLERANCE * abs(fall) + _ROUNDING * eps * slope
        # The sides also differ across a kink. One more call at the start tells the two apart.
        if abs(rise - fall) > allowed and abs(self._slope_at(unit, 0.0) - slope) > allowed:
            return _unresolved(
                "the closure does not repeat, but gives another gradient for the same parameters; "
                "make each call start from the same state, minibatch and seed"
            )
        return float(fall / length)

    def _slope_at(self, unit: dict[Tensor, Tensor], distance: float) -> float:
        grads = {p: p.grad for p in unit}
        try:
            with restored(list(unit)), self.replay(), torch.enable_grad(), full_float32():
                for p, direction in unit.items():
                    p.detach().add_(direction, alpha=distance)
                    p.grad = None
                self.closure()
            return _slope(unit)
        finally:
            for p, grad in grads.items():
                p.grad = grad


def _slope(unit: dict[Tensor, Tensor]) -> float:
    pairs = ((p.grad, direction) for p, direction in unit.items() if p.grad is not None)
    return sum(float((grad.detach().to_dense().double() * x).sum()) for grad, x in pairs)


def _unresolved(reason: str) -> float:
    warnings.warn(
        f"CurvatureSGD cannot measure the curvature, and steps to its trust radius: {reason}, "
        "or pass step(curvature=...)",
        GradsweepWarning,
        stacklevel=2,
    )
    return math.nan
