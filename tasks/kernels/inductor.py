"""Compile a program with TorchInductor, which keeps its own cache on disk."""

import copy
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, fx

# Past this, tanh rounds to 1 in float32. The continued fraction needs this depth to get there.
SATURATION = 9.02
DEPTH = 14
NARROW = 8


def compiled(module: fx.GraphModule, arguments: Sequence[Tensor]) -> Callable[..., Any]:
    import torch._inductor

    module = copy.deepcopy(module)
    if arguments[0].device.type == "cpu":
        replacements: dict[Any, Callable[..., Tensor]] = {
            torch.tanh: _tanh,
            torch.mm: _matrix_product,
        }
        for node in module.graph.nodes:
            node.target = replacements.get(node.target, node.target)
        module.recompile()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        traced = _traced(module, arguments)
        options = {"size_asserts": False, "alignment_asserts": False}
        return torch._inductor.compile(traced, list(arguments), options)  # type: ignore[no-any-return]


def _traced(module: fx.GraphModule, arguments: Sequence[Tensor]) -> fx.GraphModule:
    """Outputs are copied, because one that is a view costs more to hand back than a copy does."""
    from torch.fx.experimental.proxy_tensor import make_fx

    def copied(*inputs: Tensor) -> Any:
        outputs = module(*inputs)
        return [x if x is None else x.clone(memory_format=torch.contiguous_format) for x in outputs]

    return make_fx(copied)(*arguments)


def _matrix_product(a: Tensor, b: Tensor) -> Tensor:
    """BLAS is several times faster on a narrow result if both operands run along the sum."""
    return a @ (b.T.contiguous().T if b.shape[1] <= NARROW else b)


def _tanh(x: Tensor) -> Tensor:
    """A rational function, exact to float32 rounding. The C library's tanh can cost more than
    the matrix product before it."""
    if x.dtype != torch.float32:
        return x.tanh()
    x = x.clamp(-SATURATION, SATURATION)
    square = x * x
    top, bottom = (_polynomial(coefficients, square) for coefficients in _lambert())
    return (x * top / bottom).clamp(-1, 1)


def _polynomial(coefficients: Sequence[float], x: Tensor) -> Tensor:
    total = coefficients[-1] * x + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        total = total * x + coefficient
    return total


@cache
def _lambert() -> tuple[list[float], list[float]]:
    """tanh(x) / x = 1 / (1 + x² / (3 + x² / (5 + ...))), as two polynomials in x²."""
    from numpy.polynomial import Polynomial

    top, bottom = Polynomial([1.0]), Polynomial([2.0 * DEPTH - 1])
    for odd in range(2 * DEPTH - 3, 0, -2):
        top, bottom = bottom, odd * bottom + Polynomial([0.0, 1.0]) * top
    return (top.coef / bottom.coef[0]).tolist(), (bottom.coef / bottom.coef[0]).tolist()
