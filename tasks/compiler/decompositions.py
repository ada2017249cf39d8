"""ATen operations in terms of simpler ones, for jets, native code and JAX alike.

Each has autograd's derivative at a kink, and no overflow on a side that is not taken. torch's own
decompositions have neither promise, and import SymPy. They run below autograd, where a composite
such as `square` or `matmul` would not come apart, so they use none.
"""

import math
from collections.abc import Callable, Iterator
from functools import reduce
from itertools import product
from operator import add
from typing import Any

import torch
from torch import Tensor

from ..core.torch_private import TO_COPY
from .program import aten

Dims = int | list[int] | None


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


def _logsumexp(x: Tensor, dim: list[int], keepdim: bool = False) -> Tensor:
    top = x.detach().amax(dim, True)
    top = torch.where(top.abs() == math.inf, 0.0, top)
    total = top + (x - top).exp().sum(dim, True).log()
    return total if keepdim else total.sum(dim)


def _layer_norm(x: Tensor, shape: list[int], weight: Any, bias: Any, eps: float) -> list[Tensor]:
    dims = list(range(-len(shape), 0))
    centred = x - (mean := x.mean(dims, True))
    scale = ((centred * centred).mean(dims, True) + eps).rsqrt()
    return [_affine(centred * scale, weight, bias), mean, scale]


def _gru_cell(inputs: Tensor, hidden: Tensor, before: Tensor, *biases: Any) -> Any:
    """On a GPU, torch fuses all that follows a recurrent cell's two matrix products."""
    size = before.shape[1]
    a, b = (x.split(size, 1) for x in _biased(inputs, hidden, *biases))
    new = (a[2] + (a[0] + b[0]).sigmoid() * b[2]).tanh()
    return new + (a[1] + b[1]).sigmoid() * (before - new)


def _lstm_cell(inputs: Tensor, hidden: Tensor, before: Tensor, *biases: Any) -> list[Tensor]:
    admit, keep, new, show = add(*_biased(inputs, hidden, *biases)).split(before.shape[1], 1)
    cell = keep.sigmoid() * before + admit.sigmoid() * new.tanh()
    return [show.sigmoid() * cell.tanh(), cell]


def _biased(a: Tensor, b: Tensor, on_a: Any = None, on_b: Any = None) -> tuple[Tensor, Tensor]:
    return _affine(a, None, on_a), _affine(b, None, on_b)


def _batch_norm(x: Tensor, *options: Any) -> Any:
    *tensors, training, _, eps = options
    if training:
        return NotImplemented
    shape = -1, *[1] * (x.ndim - 2)
    shaped: list[Any] = [y if y is None else y.view(shape) for y in tensors]
    weight, bias, mean, variance = shaped
    return _affine((x - mean) / (variance + eps).sqrt(), weight, bias)


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _added(product: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    def total(x: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
        term = _times(product(a, b), alpha)
        return _times(x, beta) + term if beta else term

    return total


def _distances(a: Tensor, b: Tensor, order: float = 2, _: Any = None) -> Any:
    return torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), order, -1)


def _bisected(
    table: Tensor, x: Any, out_int32: bool = False, right: bool = False, **rest: Any
) -> Any:
    """How many entries of the sorted table lie before each x."""
    if rest.get("sorter") is not None or not isinstance(x, Tensor):
        return NotImplemented
    size, count = table.shape[-1], torch.zeros_like(x, dtype=torch.int64)
    for bit in reversed(range(size.bit_length())):
        place = (count + (2**bit - 1)).clamp_max(size - 1)
        entry = aten.index(table, [place]) if table.ndim == 1 else table.gather(-1, place)
        beyond = entry > x if right or rest.get("side") == "right" else entry >= x
        count = torch.where(beyond, count, place + 1)
    return TO_COPY(count, dtype=torch.int32) if out_int32 else count


def _sampled(image: Tensor, grid: Tensor, mode: int, padding: int, corners: bool) -> Any:
    """Bilinear interpolation, with zeros (`padding` 0) or the border's values (1) outside."""
    if mode or padding > 1:
        return NotImplemented

    def neighbours(dim: int) -> Iterator[tuple[Tensor, Tensor]]:
        last, x = image.shape[dim] - 1, grid.select(-1, -1 - dim).unsqueeze(1) + 1
        x = x / 2 * last if corners else (x * (last + 1) - 1) / 2
        x = _hardtanh(x, 0, last) if padding else x
        low = x.detach().floor()
        for place, weight in (low, low + 1 - x), (low + 1, x - low):
            outside = (place < 0) | (place > last)
            yield (
                TO_COPY(place, dtype=torch.int64).clamp(0, last),
                torch.where(outside, 0.0, weight),
            )

    images, channels = (torch.arange(n, device=grid.device) for n in image.shape[:2])
    leading = images.view(-1, 1, 1, 1), channels.view(-1, 1, 1)
    pairs = product(neighbours(-2), neighbours(-1))
    return reduce(add, (aten.index(image, [*leading, i, j]) * (a * b) for (i, a), (j, b) in pairs))


def _sinc(x: Tensor) -> Tensor:
    angle = math.pi * torch.where(x == 0, 1.0, x)
    return torch.where(x == 0, 1 - (math.pi * math.pi / 6) * x * x, angle.sin() / angle)


def _huber(x: Tensor, target: Tensor, reduction: int = 1, delta: float = 1) -> Tensor:
    size = (gap := x - target).abs()
    near = torch.where(size <= delta, gap, 0.0)
    return _reduced(
        torch.where(size <= delta, near * near / 2, delta * (size - delta / 2)), reduction
    )


def _smooth_l1(x: Tensor, target: Tensor, reduction: int = 1, beta: float = 1) -> Tensor:
    size = (gap := x - target).abs()
    near = torch.where(size < beta, gap, 0.0)
    curve = near * near / (2 * beta or 1)
    return _reduced(torch.where(size < beta, curve, size - beta / 2), reduction)


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses.mean() if reduction == 1 else losses.sum() if reduction else losses


def _times(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "_cdist_forward": _distances,
    "_euclidean_dist": _distances,
    "_log_softmax": _log_softmax,
    "_safe_softmax": _softmax,
    "_softmax": _softmax,
    "_thnn_fused_gru_cell": _gru_cell,
    "_thnn_fused_lstm_cell": _lstm_cell,
    "addcdiv": lambda x, a, b, value=1: x + _times(a, value) / b,
    "addcmul": lambda x, a, b, value=1: x + _times(a, value) * b,
    "addmm": _added(torch.mm),
    "addmv": _added(torch.mv),
    "baddbmm": _added(torch.bmm),
    "bucketize": lambda x, table, **options: _bisected(table, x, **options),
    "celu": lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha),
    "deg2rad": lambda x: x * (math.pi / 180),
    "dot": lambda a, b: (a * b).sum(0),
    "elu": _elu,
    "exp2": lambda x: (x * math.log(2)).exp(),
    "frac": lambda x: x - x.trunc(),
    "gelu": _gelu,
    "grid_sampler_2d": _sampled,
    "hardtanh": _hardtanh,
    "huber_loss": _huber,
    "leaky_relu": lambda x, slope=0.01: torch.where(x > 0, x, x * slope),
    "lerp": _lerp,
    "log10": lambda x: x.log() / math.log(10),
    "log2": lambda x: x.log() / math.log(2),
    "log_sigmoid_forward": lambda x: -_softplus(-x, threshold=math.inf),
    "logsumexp": _logsumexp,
    "mish": lambda x: x * aten.softplus(x, 1, 40).tanh(),
    "mse_loss": lambda x, target, reduction=1: _reduced((gap := x - target) * gap, reduction),
    "mv": lambda a, b: a.mm(b.unsqueeze(1)).squeeze(1),
    "native_batch_norm": _batch_norm,
    "native_layer_norm": _layer_norm,
    "norm": lambda x, order=2, dim=None, keepdim=False: aten.linalg_vector_norm(
        x, order, dim, keepdim
    ),
    "rad2deg": lambda x: x * (180 / math.pi),
    "searchsorted": _bisected,
    "silu": lambda x: x * x.sigmoid(),
    "sinc": _sinc,
    "smooth_l1_loss": _smooth_l1,
    "softplus": _softplus,
    "std": _deviation,
    "take": lambda x, index: aten.index(
        x.clone(memory_format=torch.contiguous_format).view(-1), [index]
    ),
    "threshold": lambda x, threshold, value: torch.where(x <= threshold, value, x),
    "var": _variance,
}
"""Each gives the operation's leading results, or `NotImplemented`."""
