"""RMSProp as Theano and Lasagne define it."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import ParamsT


class RMSProp(torch.optim.Optimizer):
    """RMSProp with epsilon inside the root; `torch.optim.RMSprop` puts it outside.

        square = rho * square + (1 - rho) * gradient**2
        parameter -= lr * gradient / sqrt(square + eps)

    Gradients far below `sqrt(eps)` take proportionally small steps.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        rho: float = 0.9,
        eps: float = 1e-9,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, {"lr": lr, "rho": rho, "eps": eps, "maximize": maximize})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        group = self.defaults | param_group
        if not group["lr"] >= 0:
            raise ValueError(f"lr must be at least 0, found {group['lr']}")
        if not 0 <= group["rho"] < 1:
            raise ValueError(f"rho must be at least 0 and below 1, found {group['rho']}")
        if not group["eps"] > 0:
            raise ValueError(f"eps must be above 0, found {group['eps']}")
        super().add_param_group(param_group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._update(parameter, parameter.grad, group)
        return loss

    @torch.no_grad()
    def _update(self, parameter: torch.Tensor, grad: torch.Tensor, group: dict[str, Any]) -> None:
        state = self.state[parameter]
        if not state:
            state["rms"] = torch.zeros_like(parameter)
        # The state is the root of the average, so that no square overflows or underflows.
        rms, grad = state["rms"], grad.to_dense()
        if parameter.is_complex():
            parameter, grad, rms = map(torch.view_as_real, (parameter, grad, rms))
        rho = group["rho"]
        torch.hypot(rms * rho**0.5, grad * (1 - rho) ** 0.5, out=rms)
        root = torch.hypot(rms, rms.new_full((), group["eps"] ** 0.5))
        parameter.addcdiv_(grad, root, value=group["lr"] if group["maximize"] else -group["lr"])
