"""Hessians of a tensor, of each sample in a batch, and of a module's parameters."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from ..core.contexts import autograd_on, isolated
from ..core.snapshots import Snapshots
from .arguments import described
from .second_order import SecondOrder


def hessian(fn: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """The second derivatives of the scalar `fn(x)`, with shape `x.shape + x.shape`."""
    leaf = _leaf(x)
    with isolated(leaf.device, called := Snapshots()), called.watching():
        second = SecondOrder(lambda: _scalar(fn(leaf.clone())), [leaf], "x")
        return second.unit_products(leaf.numel(), copies=1).reshape(x.shape + x.shape)


def batch_hessian(fn: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Each sample's Hessian, `[n, *shape, *shape]`, for `x` `[n, *shape]` and `fn(x)` `[n]`.

    It takes one backward pass of the batch for each entry of a sample, whatever n is. That needs
    samples that do not affect each other, and it raises if they do.
    """
    leaf = _leaf(x)
    with isolated(leaf.device, called := Snapshots()), called.watching():
        if leaf.ndim == 0:
            raise ValueError("x must have the samples first, found a scalar")
        n, shape = len(leaf), leaf.shape[1:]

        def per_sample() -> Tensor:
            value = fn(leaf.clone())
            if not isinstance(value, Tensor) or value.shape != (n,):
                raise ValueError(f"fn must return shape [{n}], found {described(value)}")
            return value

        second = SecondOrder(per_sample, [leaf], "x")
        _require_independent(second, n)
        size = shape.numel()
        blocks = second.unit_products(size, copies=n).reshape(size, n, size).transpose(0, 1)
        return blocks.reshape(n, *shape, *shape)


def hvp(fn: Callable[[Any], Tensor], module: nn.Module, vector: Tensor | ArrayLike) -> Tensor:
    """The Hessian of the scalar `fn(module)` in the module's parameters, times `vector`.

    `vector` is flat, over the trainable parameters in `named_parameters()` order, like a result's
    `direction`. Several vectors `[k, parameters]` share one forward pass. The module, its `.grad`
    and the global generators are left as they were.
    """
    leaves = [p for p in module.parameters() if p.requires_grad]
    size = sum(p.numel() for p in leaves)
    if not size:
        raise ValueError("the module has no trainable parameters")
    with isolated(leaves[0].device, called := Snapshots(), module), called.watching():
        vectors = vector if isinstance(vector, Tensor) else torch.tensor(np.asarray(vector))
        if vectors.ndim not in (1, 2) or vectors.shape[-1] != size:
            raise ValueError(
                f"vector must have shape [{size}] or [k, {size}], one entry for each trainable "
                f"parameter, found {list(vectors.shape)}"
            )
        second = SecondOrder(lambda: _scalar(fn(module)), leaves, "the module's parameters")
        return second.products(vectors.reshape(-1, size)).reshape(vectors.shape)


def _require_independent(second: SecondOrder, n: int) -> None:
    """Scaling one sample's output must scale only its rows. Powers of two add no rounding."""
    if n < 2:
        return
    order = torch.randperm(n, generator=torch.Generator().manual_seed(0), device="cpu")
    weights = (2.0 ** (order % 5 - 2)).to(second.value)
    weighted = second.weighted_gradient(weights)
    probe = second.probe()[None]
    found = second.products(probe, weighted).reshape(n, -1)
    expected = second.products(probe).reshape(n, -1) * weights[:, None].to(found)
    finite = found.isfinite() & expected.isfinite()
    tolerance = math.sqrt(torch.finfo(second.dtype).eps) * expected[finite].norm()
    if (found - expected)[finite].norm() > tolerance:
        raise ValueError(
            "fn's samples affect each other, as with BatchNorm in training mode or a mean over "
            "the batch, so they have no separate Hessians; use hessian on the summed output"
        )


def _leaf(x: Tensor) -> Tensor:
    if not isinstance(x, Tensor) or not x.is_floating_point():
        raise TypeError(f"x must be a real floating-point tensor, found {described(x)}")
    with autograd_on():
        return x.detach().clone().requires_grad_()


def _scalar(value: Any) -> Tensor:
    if not isinstance(value, Tensor) or value.numel() != 1:
        raise ValueError(f"fn must return a tensor with one number, found {described(value)}")
    return value
