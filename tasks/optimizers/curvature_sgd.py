"""Gradient descent that needs no learning rate: the curvature and the noise set the step."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .measures import clearly_higher, dot, norm
from .secant import Secant

_GROWTH = 1.5
_SMALLEST_SHARE = 1e-12


class CurvatureSGD(torch.optim.Optimizer):
    """Steps to the minimum of the quadratic along the gradient g, inside a trust radius.

        length = |g| / curvature * |g|² / (|g|² + noise)
        step = momentum * previous step - length * g / |g|,   cut to the trust radius

    Where the curvature is zero, negative or NaN, the length is the trust radius. That starts at
    `radius` and never exceeds it. When a gradient shows that the last step overshot, the radius
    shrinks and the momentum loses its uphill part. When a step fell short, the radius grows back.
    A step after which the loss is clearly higher is taken back: past a cliff, the gradient is 0.
    """

    def __init__(self, params: ParamsT, radius: float = 0.3, momentum: float = 0.8) -> None:
        if not 0 < radius < math.inf:
            raise ValueError(f"radius must be finite and above 0, found {radius}")
        if not 0 <= momentum < 1:
            raise ValueError(f"momentum must be at least 0 and below 1, found {momentum}")
        super().__init__(params, {"radius": radius, "momentum": momentum})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if any(param_group.get(key, value) != value for key, value in self.defaults.items()):
            raise ValueError("all parameters take one step together, so groups share the settings")
        super().add_param_group(param_group)

    def step(
        self,
        closure: Callable[[], Any] | None = None,
        *,
        curvature: float | None = None,
        noise: float = 0.0,
        loss: float | None = None,
        loss_se: float = 0.0,
    ) -> Any:
        """Step on the parameters' `.grad`.

        `curvature` is v'Hv for the unit gradient v, and `noise` is the variance of the gradient
        estimate, summed over its entries. Without `curvature`, a `closure` is called twice more
        to measure it; without either, the last one is used again. `loss` and its standard error
        let it take back a bad step. It returns the closure's value.
        """
        noise = float(noise)
        if noise < 0:
            raise ValueError(f"noise is a variance and must be at least 0, found {noise}")
        every = [p for group in self.param_groups for p in group["params"]]
        secant = Secant(closure, every) if closure is not None and curvature is None else None
        with torch.enable_grad():
            value = secant.first_call() if secant else None if closure is None else closure()
        shared = self.state[every[0]]
        if self._took_back(shared, None if loss is None else (float(loss), float(loss_se))):
            return value
        grads = {p: p.grad.detach().to_dense() for p in every if p.grad is not None}
        size = norm(grads.values())
        if not math.isfinite(size):
            raise FloatingPointError("the gradient is NaN or infinite, so no step was taken")
        if size == 0:
            shared.pop("loss", None)
            return value
        unit = {p: (grad.double() / size).to(grad) for p, grad in grads.items()}
        if secant:
            curvature = secant.curvature(unit)
        if curvature is not None:
            shared["curvature"] = float(curvature)
        slope = size / (1 + noise / size / size) if math.isfinite(noise) else size
        self._move(unit, slope, shared)
        return value

    @torch.no_grad()
    def _took_back(self, shared: dict[str, Any], now: tuple[float, float] | None) -> bool:
        before = shared.pop("loss", None)
        if now is None:
            return False
        if before is None or not clearly_higher(now, before):
            shared["loss"] = now
            return False
        steps = {p: state["last_step"] for p, state in self.state.items() if "last_step" in state}
        shared["trust_radius"] = norm(steps.values()) / 2
        for p, step in steps.items():
            p.sub_(step)
            step.zero_()
        return True

    @torch.no_grad()
    def _move(self, unit: dict[Tensor, Tensor], slope: float, shared: dict[str, Any]) -> None:
        settings = self.param_groups[0]
        for idle in self.state.keys() - unit.keys():
            self.state[idle].pop("last_step", None)
        steps = {p: self.state[p].setdefault("last_step", torch.zeros_like(p)) for p in unit}
        radius = shared.get("trust_radius", settings["radius"])
        if last := norm(steps.values()):
            uphill = dot(steps.values(), unit.values())
            if uphill > 0:
                # A full reversal halves it. Noise alone gives small cosines, which cost little.
                radius = min(radius, 2 * last) * (1 - uphill / last / 2)
                for p, step in steps.items():
                    step.sub_(unit[p], alpha=uphill)
            else:
                radius = max(radius, _GROWTH * last)
        radius = min(max(radius, _SMALLEST_SHARE * settings["radius"]), settings["radius"])
        shared["trust_radius"] = radius

        curvature = shared.get("curvature", math.nan)
        length = min(slope / curvature, radius) if 0 < curvature < math.inf else radius
        for p, step in steps.items():
            step.mul_(settings["momentum"]).sub_(unit[p], alpha=length)
        cut = radius / max(norm(steps.values()), radius)
        for p, step in steps.items():
            p.add_(step.mul_(cut))
