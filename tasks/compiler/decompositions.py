"""ATen operations in terms of simpler ones, for jets, native code and JAX alike.

Each has autograd's derivative at a kink, and no overflow on a side that is not taken. torch's own
decompositions have neither promise, and import SymPy. They run below autograd, where a composite
such as `square` or `matmul` would not come apart, so they use none.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .program import aten

Dims = int | Sequence[int] | None


def _elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    curve = _times(_times(torch.where(above := x >= 0, 0.0, x), input_scale).expm1(), alpha)
    # At 0 autograd takes the slope from below, and the second derivative from above.
    slope = alpha * input_scale
    line = x if slope == 1 else torch.where(x > 0, x, x * slope)
    return _times(torch.where(above, line, curve), scale)


def _gelu(x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "none":
        return 0.5 * x * (1 + (x * math.sqrt(0.5)).erf())
    return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)).tanh())


def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    linear = (scaled := _times(x, beta)) > threshold
    # At 0 this takes the side of exp(x), which has the right derivatives there.
    above = scaled > 0
    tail = torch.where(above, -scaled, scaled).exp().log1p()
    return torch.where(linear, x, _times(torch.where(above, scaled + tail, tail), 1 / beta))


def _hardtanh(x: Tensor, low: float = -1, high: float = 1) -> Tensor:
    return torch.where(x > low, torch.where(x < high, x, high), x.detach().clamp_min(low))


def _lerp(a: Tensor, b: Tensor, weight: Any) -> Tensor:
    near, gap = abs(weight) < 0.5, b - a
    low, high = a + weight * gap, b - gap * (1 - weight)
    return torch.where(near, low, high) if isinstance(near, Tensor) else low if near else high


def _variance(x: Tensor, dim: Dims = None, correction: Any = None, keepdim: bool = False) -> Tensor:
    centred, freedom = _centred(x, dim, correction)
    return (centred * centred).sum(dim, keepdim) / freedom


def _deviation(x: Tensor, dim: Dims = None, correction: Any = None, keepdim: bool = False) -> Any:
    centred, freedom = _centred(x, dim, correction)
    return torch.linalg.vector_norm(centred, 2, dim, keepdim) / math.sqrt(freedom)


def _centred(x: Tensor, dim: Dims, correction: float | None) -> tuple[Tensor, float]:
    mean = x.mean(dim, True)
    count = x.numel() // max(mean.numel(), 1)
    return x - mean, max(count - (1 if correction is None else correction), 0)


def _softmax(x: Tensor, dim: int, *_: Any) -> Tensor:
    terms = (x - x.detach().amax(dim, True)).exp()
    return terms / terms.sum(dim, True)


def _log_softmax(x: Tensor, dim: int, *_: Any) -> Tensor:
    lowered = x - x.detach().amax(dim, True)
    return lowered - lowered.exp().sum(dim, True).log()


def _logsumexp(x: Tensor, dim: Sequence[int], keepdim: bool = False) -> Tensor:
    top = x.detach().amax(dim, True)
    top = torch.where(top.abs() == math.inf, 0.0, top)
    total = top + (x - top).exp().sum(dim, True).log()
    return total if keepdim else total.sum(dim)


def _layer_norm(x: Tensor, shape: list[int], weight: Any, bias: Any, eps: float) -> list[Tensor]:
    dims = list(range(-len(shape), 0))
    centred = x - (mean := x.mean(dims, True))
    scale = ((centred * centred).mean(dims, True) + eps).rsqrt()
    return [_affine(centred * scale, weight, bias), mean, scale]


def _batch_norm(x: Tensor, *options: Any) -> Any:
    *tensors, training, _, eps = options
    if training:
        return NotImplemented
    shape = -1, *[1] * (x.ndim - 2)
    weight, bias, mean, variance = (y if y is None else y.view(shape) for y in tensors)
    return _affine((x - mean) / (variance + eps).sqrt(), weight, bias)


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _added(product: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    def total(x: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
        term = _times(product(a, b), alpha)
        return _times(x, beta) + term if beta else term

    return total


def _times(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "_log_softmax": _log_softmax,
    "_safe_softmax": _softmax,
    "_softmax": _softmax,
    "addcdiv": lambda x, a, b, value=1: x + _times(a, value) / b,
    "addcmul": lambda x, a, b, value=1: x + _times(a, value) * b,
    "addmm": _added(torch.mm),
    "addmv": _added(torch.mv),
    "baddbmm": _added(torch.bmm),
    "celu": lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha),
    "dot": lambda a, b: (a * b).sum(0),
    "elu": _elu,
    "exp2": lambda x: (x * math.log(2)).exp(),
    "frac": lambda x: x - x.trunc(),
    "gelu": _gelu,
    "hardtanh": _hardtanh,
    "leaky_relu": lambda x, slope=0.01: torch.where(x > 0, x, x * slope),
    "lerp": _lerp,
    "log10": lambda x: x.log() / math.log(10),
    "log2": lambda x: x.log() / math.log(2),
    "logsumexp": _logsumexp,
    "mish": lambda x: x * aten.softplus(x, 1, 40).tanh(),
    "mv": lambda a, b: a.mm(b.unsqueeze(1)).squeeze(1),
    "native_batch_norm": _batch_norm,
    "native_layer_norm": _layer_norm,
    "silu": lambda x: x * x.sigmoid(),
    "softplus": _softplus,
    "std": _deviation,
    "threshold": lambda x, threshold, value: torch.where(x <= threshold, value, x),
    "var": _variance,
}
"""Each gives the operation's leading results, or `NotImplemented`."""
