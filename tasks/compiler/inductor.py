"""Compile a program with TorchInductor, which keeps its own cache on disk."""

import warnings
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor, fx

from ..core.torch_private import inductor_compile
from .passes import NARROW

# tanh(x) / x as a ratio of polynomials in x², fitted to a relative error of 2e-8 up to the point
# where tanh rounds to 1 in float32.
TOP = (1.0, 0.133826871, 0.00349745751, 2.06358194e-05, 1.33842864e-08)
BOTTOM = (1.0, 0.467160084, 0.0258843603, 0.000328851706, 7.79024739e-07)
SATURATION = 9.02
OPTIONS: dict[str, Any] = {
    "size_asserts": False,
    "alignment_asserts": False,
    # The patterns would put sums back into BLAS calls, which first copy what they add to.
    "pattern_matcher": False,
    "cpp.enable_floating_point_contract_flag": "fast",
}


def compiled(module: fx.GraphModule, arguments: Sequence[Tensor]) -> Callable[..., Any]:
    def function(*inputs: Tensor) -> Any:
        # Outputs are copied, because one that is a view costs more to hand back than a copy does.
        outputs = _Rewriter(module).run(*inputs)
        return [x if x is None else x.clone(memory_format=torch.contiguous_format) for x in outputs]

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return inductor_compile(function, arguments, OPTIONS)  # type: ignore[no-any-return]


class _Rewriter(fx.Interpreter):
    def call_function(self, target: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        faster: dict[Any, Any] = {torch.tanh: _tanh, torch.mm: _product, torch.addmm: _affine}
        return faster.get(target, target)(*args, **kwargs)


def _product(a: Tensor, b: Tensor) -> Tensor:
    """Spelled out where a side is short, so that it fuses with its neighbours."""
    if 0 < len(b) <= NARROW:
        return reduce(torch.add, (a[:, k, None] * b[k] for k in range(len(b))))
    return a @ b if b.shape[1] > NARROW else (a[:, None] * b.T).sum(2)


def _affine(bias: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    if beta != 1:
        return torch.addmm(bias, a, b, beta=beta, alpha=alpha)
    return torch.add(bias, _product(a, b), alpha=alpha)


def _tanh(x: Tensor) -> Tensor:
    """Exact to float32 rounding. The C library's can cost more than the product before it."""
    if x.dtype != torch.float32 or not x.is_cpu:
        return x.tanh()
    square = (x * x).clamp(max=SATURATION**2)
    return (x * _polynomial(TOP, square) / _polynomial(BOTTOM, square)).clamp(-1, 1)


def _polynomial(coefficients: Sequence[float], x: Tensor) -> Tensor:
    total = coefficients[-1] * x + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        total = total * x + coefficient
    return total
