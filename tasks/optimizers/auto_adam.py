"""Adam that needs no learning rate: the policy's noise sets it, and the gradients correct it."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .landscape import Landscape
from .measures import clearly_higher, dot, norm

_MEAN_DECAY, _SQUARE_DECAY = 0.8, 0.99
# Of the largest root mean square, so that it has the gradient's units.
_EPSILON = 1e-6
_CORRECTION = 0.3


class AutoAdam(torch.optim.Optimizer):
    """Adam, with a rate that follows the scale of the parameters and ignores that of the loss.

        step = -rate * (running mean of g) / (running root mean square of g)

    The first step moves each trajectory's actions by one standard deviation in all. After that the
    rate is multiplied by exp(0.3 * cosine), where the cosine is between the last step and the new
    downhill direction: it grows after a step that fell short, and shrinks after one that overshot.
    A step after which the loss is clearly higher is taken back, and the rate is halved.
    """

    def __init__(self, params: ParamsT) -> None:
        """`params` is as for any optimizer. All groups share one rate."""
        super().__init__(params, {})

    @property
    def rate(self) -> float | None:
        """The learning rate, which is None until a gradient has been stepped on."""
        rate: float | None = self._shared.get("rate")
        return rate

    @property
    def _shared(self) -> dict[str, Any]:
        # Kept with the first parameter, so that `state_dict` saves it.
        shared: dict[str, Any] = self.state[self.param_groups[0]["params"][0]]
        return shared

    def step(
        self,
        closure: Callable[[], Any] | None = None,
        *,
        landscape: Landscape | None = None,
        loss: float | None = None,
        loss_se: float = 0.0,
    ) -> Any:
        """Step on the parameters' `.grad`, and return the closure's value.

        Args:
            closure: Called once, to fill `.grad`.
            landscape: `Window.landscape`, which sets the first rate. Without it the first step is
                a thirtieth of the parameters' length.
            loss, loss_se: The loss before this step and its standard error. Give them only if
                every loss is of the same task: they decide whether to take the last step back.
        """
        with torch.enable_grad():
            value = None if closure is None else closure()
        if loss is not None and self._took_back((float(loss), float(loss_se))):
            return value
        every = [p for group in self.param_groups for p in group["params"]]
        grads = {p: p.grad.detach().to_dense() for p in every if p.grad is not None}
        size = norm(grads.values())
        if not math.isfinite(size):
            raise FloatingPointError("the gradient is NaN or infinite, so no step was taken")
        steps = self._steps(grads, landscape) if size else {}
        with torch.no_grad():
            for p in every:
                self.state[p].pop("last_step", None)
            for p, step in steps.items():
                self.state[p]["last_step"] = step
                p.add_(step)
        self._shared["loss"] = None if loss is None or not steps else (float(loss), float(loss_se))
        return value

    @torch.no_grad()
    def _took_back(self, now: tuple[float, float]) -> bool:
        before = self._shared.get("loss")
        if before is None or not clearly_higher(now, before):
            return False
        for p, state in self.state.items():
            if "last_step" in state:
                p.sub_(state.pop("last_step"))
                state["mean"] = torch.zeros_like(p)
        self._shared.update(loss=None, rate=self._shared["rate"] / 2)
        return True

    def _steps(
        self, grads: dict[Tensor, Tensor], landscape: Landscape | None
    ) -> dict[Tensor, Tensor]:
        moments = {p: _moments(self.state[p], grad) for p, grad in grads.items()}
        roots = {
            p: m["root"] / (1 - _SQUARE_DECAY ** m["count"]) ** 0.5 for p, m in moments.items()
        }
        floor = _EPSILON * max(float(root.max()) for root in roots.values() if root.numel())
        scales = {p: root + floor for p, root in roots.items()}
        direction = {
            p: -m["mean"] / (1 - _MEAN_DECAY ** m["count"]) / scales[p] for p, m in moments.items()
        }
        if self.rate is None:  # It simulates, and may raise, so the state is written after it.
            rate = self._first_rate(direction, landscape)
        else:
            rate = self.rate * math.exp(_CORRECTION * self._cosine(grads, scales))
        self._shared["rate"] = rate
        for p, updated in moments.items():
            self.state[p].update(updated)
        return {p: rate * part for p, part in direction.items()}

    def _first_rate(self, direction: dict[Tensor, Tensor], landscape: Landscape | None) -> float:
        length = norm(direction.values())
        if landscape is None:
            return (norm(p.detach() for p in direction) or 1.0) / 30 / length
        flat = landscape.flatten(direction)
        if not flat.any():
            raise ValueError("the landscape is of a policy whose parameters this optimizer lacks")
        return landscape.natural_step(flat / flat.norm()) / float(flat.norm())

    def _cosine(self, grads: dict[Tensor, Tensor], scales: dict[Tensor, Tensor]) -> float:
        """Between the last step and -g, in the coordinates where Adam is plain descent."""
        moved = [p for p in grads if "last_step" in self.state[p]]
        steps = [self.state[p]["last_step"] * scales[p].sqrt() for p in moved]
        uphill = [grads[p] / scales[p].sqrt() for p in moved]
        lengths = norm(steps) * norm(uphill)
        return -dot(steps, uphill) / lengths if lengths else 0.0


def _moments(state: dict[str, Any], grad: Tensor) -> dict[str, Any]:
    """The running averages with `grad` taken in. A root is kept, as a square could overflow."""
    mean, root = (state.get(name, torch.zeros_like(grad)) for name in ("mean", "root"))
    return {
        "count": state.get("count", 0) + 1,
        "mean": mean.lerp(grad, 1 - _MEAN_DECAY),
        "root": torch.hypot(_SQUARE_DECAY**0.5 * root, (1 - _SQUARE_DECAY) ** 0.5 * grad),
    }
