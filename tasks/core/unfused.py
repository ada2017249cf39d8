"""Fused operations whose double backward is wrong or missing, spelled out in plain ones."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from .torch_private import FUSED_WEIGHT_NORM, without_dynamo


def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    return v * (g / torch.norm_except_dim(v, 2, dim))


def _hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    value = functional.relu6(input + 3) / 6
    return input.copy_(value) if inplace else value


def _cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = "") -> Tensor:
    distances: Tensor = torch.linalg.vector_norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), p, -1)
    return distances


def _pdist(input: Tensor, p: float = 2.0) -> Tensor:
    first, second = torch.triu_indices(len(input), len(input), 1, device=input.device)
    distances: Tensor = torch.linalg.vector_norm(input[first] - input[second], p, -1)
    return distances


_PLAIN: dict[Any, Callable[..., Tensor]] = {
    FUSED_WEIGHT_NORM: _weight_norm,  # Both of torch's weight_norm functions call it.
    functional.hardsigmoid: _hardsigmoid,
    torch.cdist: _cdist,
    torch.pdist: _pdist,
}


class _Unfused(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return _PLAIN.get(func, func)(*args, **(kwargs or {}))


@contextmanager
def unfused() -> Iterator[None]:
    """For a forward pass that will be differentiated twice."""
    with without_dynamo(), _Unfused():
        yield


def asymmetric(u: Tensor, hu: Tensor, v: Tensor, hv: Tensor, dtype: torch.dtype) -> bool:
    """Whether u'Hv and v'Hu differ by more than rounding in `dtype`, as no Hessian's do.

    It catches the wrong double backwards that `unfused` does not know of or cannot reach.
    """
    u, hu, v, hv = (x.detach().double() for x in (u, hu, v, hv))
    size = (u * hv).norm() + (v * hu).norm()
    rounding = 100 * torch.finfo(dtype).eps * (u.norm() * hv.norm() + v.norm() * hu.norm())
    return bool((u @ hv - v @ hu).abs() > torch.finfo(dtype).eps ** (1 / 3) * size + rounding)


ASYMMETRIC = (
    "the second derivatives are not symmetric, so some operation has a wrong double backward, "
    "as with weight_norm inside TorchScript or a hook that changes a gradient"
)
