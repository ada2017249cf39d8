"""Catch a policy's linear layers while it runs under `vmap`, where each row is one trajectory."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode


class LinearLayers(TorchFunctionMode):
    """Sends `F.linear` calls on the given weights to `handler(input, weight's name, bias's name)`.

    A bias that is not among them is added afterwards, and its name is None.
    """

    def __init__(
        self, weights: Mapping[str, Tensor], handler: Callable[[Tensor, str, str | None], Tensor]
    ) -> None:
        super().__init__()
        self.names = {id(weight): name for name, weight in weights.items()}
        self.handler = handler

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is linear and torch.is_grad_enabled():
            given = dict(zip(("input", "weight", "bias"), args, strict=False), **(kwargs or {}))
            weight, bias = given["weight"], given.get("bias")
            if id(weight) in self.names and weight.ndim == 2:
                shared = bias is not None and bias.shape == weight.shape[:1]
                bias_name = self.names.get(id(bias)) if shared else None
                output = self.handler(given["input"], self.names[id(weight)], bias_name)
                return output if bias is None or bias_name else output + bias
        return func(*args, **(kwargs or {}))


@dataclass(frozen=True)
class Call:
    """One call of a linear layer. Its weight's gradient is the sum over rows of cotangent ⊗ input."""

    weight: str
    bias: str | None
    input: Tensor
    """[trajectory, row, feature]"""
    version: int
    output: GradientEdge


class Recorder:
    """Runs linear layers on the shared weights as one matrix product, and notes each call."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self.weights = {name: p.detach().requires_grad_() for name, p in weights.items()}
        self.calls: list[Call] = []

    def mode(self, copies: Mapping[str, Tensor]) -> LinearLayers:
        def handler(x: Tensor, weight: str, bias: str | None) -> Tensor:
            output: Tensor = _Unbatched.apply(
                x, copies[weight], lambda rows: self._record(rows, weight, bias)
            )
            return output

        return LinearLayers(copies, handler)

    def _record(self, x: Tensor, weight: str, bias: str | None) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        output = linear(rows, self.weights[weight], self.weights[bias] if bias else None)
        # An edge, unlike the tensor, is not moved by an in-place activation.
        edge = get_gradient_edge(output)
        saved = rows.detach().unflatten(0, (len(x), -1))
        self.calls.append(Call(weight, bias, saved, saved._version, edge))
        return output.view(*x.shape[:-1], -1)


class _Unbatched(torch.autograd.Function):
    """Calls a function on the tensor beneath `vmap`, with the trajectories first."""

    @staticmethod
    def forward(x: Tensor, copy: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        raise NotImplementedError("a linear layer ran inside another transform")

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(
        info: Any, in_dims: Any, x: Tensor, copy: Tensor, function: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, int]:
        if in_dims[1] is None:
            raise NotImplementedError("a linear layer ran inside another vmap")
        shared = in_dims[0] is None
        return function(
            x.expand(info.batch_size, *x.shape) if shared else x.movedim(in_dims[0], 0)
        ), 0
