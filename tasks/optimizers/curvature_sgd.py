"""Gradient descent that takes its step length from the curvature along the gradient."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import ParamsT


class CurvatureSGD(torch.optim.Optimizer):
    """Steps `slope / curvature` against the gradient, and never farther than `radius`."""

    def __init__(self, params: ParamsT, radius: float = 0.3) -> None:
        if not radius > 0:
            raise ValueError(f"radius must be above 0, found {radius}")
        super().__init__(params, {"radius": radius})

    @property
    def wants_curvature(self) -> bool:
        return True

    def step(  # type: ignore[override]
        self,
        closure: Callable[[], Any] | None = None,
        *,
        curvature: float = math.nan,
        noise: float = 0.0,
    ) -> None:
        live = [p for group in self.param_groups for p in group["params"] if p.grad is not None]
        norm = math.hypot(*(float(p.grad.double().norm()) for p in live))
        if norm == 0:
            return
        slope = norm**3 / (norm**2 + noise)
        length = min(slope / curvature if curvature > 0 else math.inf, self.defaults["radius"])
        with torch.no_grad():
            for parameter in live:
                parameter.sub_(parameter.grad, alpha=length / norm)
