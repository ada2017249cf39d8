"""Catch a policy's linear layers under `vmap`, with a copy of its weights for each example."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

from ..core.actor import Actor
from ..core.autograd import quiet_vmap
from ..core.declining import refusals_as
from ..core.distributions import DistParams
from ..core.torch_private import version
from ..core.trees import tree_map
from ..spec.errors import UnsupportedError
from .recurrent import SPELLED_OUT

Layer = tuple[str, str | None]
"""The names of a weight and its bias."""

# From this many weights on, writing a product in place beats one batched call and a copy.
LARGE_LAYER = 2**14
# BLAS is several times slower on a result with this few columns than on its transpose.
NARROW = 8


@dataclass(frozen=True)
class LinearCall:
    """One call of a linear layer. Its weight's gradient sums cotangent ⊗ input over the rows."""

    layer: Layer
    input: Tensor
    """[example, row, feature], as is the output."""
    version: int
    output: Tensor


class LinearCalls(TorchFunctionMode):
    """Runs linear layers on the shared weights as one matrix product, and notes each call.

    Any other use of a weight gets the example's own copy. Weights are exchanged in the arguments
    of each call, and never in the user's modules.
    """

    def __init__(self, actor: Actor) -> None:
        super().__init__()
        self.ids = {name: id(p) for name, p in actor.weights.items()}
        self.copies: dict[int, Tensor] = {}
        self.weights = {name: p.detach().requires_grad_() for name, p in actor.weights.items()}
        self.calls: list[LinearCall] = []
        self.names: dict[int, str] = {}

    def run(
        self,
        function: Callable[[list[Tensor]], DistParams],
        copies: dict[str, Tensor],
        inputs: list[Tensor],
    ) -> DistParams:
        """Map `function` over the examples. It sees each as a batch of one, with its own copies."""

        def example(own: dict[str, Tensor], leaves: list[Tensor]) -> Any:
            self.copies = {self.ids[name]: copy for name, copy in own.items()}
            self.watch(own)
            with self:
                return function([x[None] for x in leaves])

        # A policy that squeezes its batch of one fails on a shape.
        with refusals_as(UnsupportedError, ValueError, IndexError):
            dist_params = quiet_vmap(example, copies, inputs, randomness="different")
        if any(version(call.input) != call.version for call in self.calls):
            raise UnsupportedError("a linear layer's input was overwritten")
        return tuple(part[:, 0] for part in dist_params)

    def watch(self, copies: dict[str, Tensor]) -> None:
        self.names = {id(copy): name for name, copy in copies.items()}

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        args, kwargs = tree_map(lambda x: self.copies.get(id(x), x), (args, kwargs))
        if func in SPELLED_OUT:
            with self:
                return SPELLED_OUT[func](*args, **(kwargs or {}))
        if func is linear and torch.is_grad_enabled():
            given = dict(zip(("input", "weight", "bias"), args, strict=False), **(kwargs or {}))
            weight, bias = given["weight"], given.get("bias")
            if id(weight) in self.names and weight.ndim == 2:
                shared = bias is not None and bias.shape == weight.shape[:1]
                bias_name = self.names.get(id(bias)) if shared else None
                record = partial(self._record, weight=self.names[id(weight)], bias=bias_name)
                output = _Unbatched.apply(given["input"], weight, record)  # type: ignore[no-untyped-call]
                return output if bias is None or bias_name else output + bias
        return func(*args, **(kwargs or {}))

    def _record(self, x: Tensor, weight: str, bias: str | None) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        output: Tensor = linear(rows, self.weights[weight], self.weights[bias] if bias else None)
        saved, output = (y.unflatten(0, (len(x), -1)) for y in (rows.detach(), output))
        self.calls.append(LinearCall((weight, bias), saved, version(saved), output))
        # A copy, which an in-place activation is free to overwrite.
        return output.view(*x.shape[:-1], -1).clone()


class _Unbatched(torch.autograd.Function):
    """Calls a function on the tensor beneath `vmap`, with the examples first."""

    @staticmethod
    def forward(x: Tensor, copy: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        raise UnsupportedError("a linear layer ran inside another transform")

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(
        info: Any, in_dims: Any, x: Tensor, copy: Tensor, function: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, int]:
        if in_dims[1] is None:
            raise UnsupportedError("a linear layer ran inside another vmap")
        shared = in_dims[0] is None
        return function(
            x.expand(info.batch_size, *x.shape) if shared else x.movedim(in_dims[0], 0)
        ), 0


class Sums:
    """Adds up each parameter's [trajectory, entry] gradient in memory that starts unwritten."""

    def __init__(self, columns: dict[str, Tensor]) -> None:
        self.columns, self.unwritten = columns, set(columns)

    def add(self, name: str, gradient: Tensor) -> None:
        column = self.columns[name]
        (column.copy_ if self._first(name) else column.add_)(gradient.reshape(column.shape))

    def add_product(self, name: str, left: Tensor, right: Tensor) -> None:
        column = self.columns[name].view(len(left), left.shape[1], right.shape[2])
        if right.shape[2] <= NARROW < left.shape[1]:
            self.add(name, (right.mT @ left.mT).mT)
        elif column[0].numel() < LARGE_LAYER or column.dtype != left.dtype:
            self.add(name, left @ right)
        else:
            column.baddbmm_(left, right, beta=0 if self._first(name) else 1)

    def close(self) -> None:
        for name in self.unwritten:
            self.columns[name].zero_()

    def _first(self, name: str) -> bool:
        first = name in self.unwritten
        self.unwritten.discard(name)
        return first


def contract(
    layers: Sequence[Layer], seen: Sequence[Tensor], cotangents: Sequence[Tensor | None], sums: Sums
) -> None:
    """Each linear layer's per-trajectory gradients, with all its calls joined along time."""
    calls = defaultdict(list)
    for layer, x, cotangent in zip(layers, seen, cotangents, strict=True):
        if cotangent is not None:
            calls[layer].append((cotangent.flatten(1, -2), x.flatten(1, -2)))
    for (weight, bias), pairs in calls.items():
        rows, inputs = (x[0] if len(x) == 1 else torch.cat(x, 1) for x in zip(*pairs, strict=True))
        sums.add_product(weight, rows.mT, inputs)
        if bias:
            sums.add(bias, rows.sum(1))
