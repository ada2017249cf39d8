"""Clips the gradient that flows back through a function, and leaves its value alone."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Generic, Literal, ParamSpec, TypeVar

import torch
from torch import Tensor

from ..core.torch_private import is_under_vmap
from .arguments import replace_tensors

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")


class Clipped(Generic[Arguments, Value]):
    """What `clip_gradients` returns. `nonfinite_count` adds up over all backward passes."""

    def __init__(self, fn: Callable[Arguments, Value], max_norm: float, nonfinite: str) -> None:
        functools.update_wrapper(self, fn, updated=())
        self.fn, self.max_norm, self.nonfinite = fn, max_norm, nonfinite
        self.nonfinite_count = 0

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Value:
        # A tensor that is passed twice is one input, whose two gradients add before clipping.
        inputs: dict[int, Tensor] = {}
        replace_tensors((args, kwargs), lambda t: inputs.setdefault(id(t), t) if _live(t) else t)
        if inputs:
            gated = dict(zip(inputs, _clip(self, *inputs.values()), strict=True))
            args, kwargs = replace_tensors((args, kwargs), lambda t: gated.get(id(t), t))
        return self.fn(*args, **kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else functools.partial(self, instance)


def clip_gradients(
    fn: Callable[Arguments, Value], max_norm: float, nonfinite: Literal["zero", "raise"] = "zero"
) -> Clipped[Arguments, Value]:
    """`fn` with the same value, whose gradient g becomes `g * min(1, max_norm / |g|)`.

    The norm is over all tensors in the arguments together, however deeply they are nested.
    Tensors that `fn` reaches otherwise, such as a module's parameters, keep their gradients.
    NaN and infinite entries are first set to zero and counted in the wrapper's
    `nonfinite_count`; with `nonfinite="raise"` they raise `FloatingPointError`.
    """
    if not callable(fn):
        raise TypeError(f"fn must be callable, found {type(fn).__name__}")
    if not max_norm >= 0:
        raise ValueError(f"max_norm must be at least 0, found {max_norm}")
    if nonfinite not in ("zero", "raise"):
        raise ValueError(f"nonfinite must be 'zero' or 'raise', found {nonfinite!r}")
    return Clipped(fn, float(max_norm), nonfinite)


def _live(tensor: Tensor) -> bool:
    # Inside vmap a tensor hides whether it requires a gradient.
    batched = is_under_vmap(tensor) and tensor.is_floating_point()
    return torch.is_grad_enabled() and (tensor.requires_grad or batched)


def _clipped(grads: Sequence[Tensor], max_norm: float) -> list[Tensor]:
    """Finite gradients, clipped together. The norm is never formed, since it may overflow."""
    wide = [g.to(torch.promote_types(g.dtype, torch.float32)) for g in grads]
    device = grads[0].device
    peak = torch.stack([g.detach().abs().max().to(device) for g in wide]).max()
    peak = torch.where(peak > 0, peak, 1.0)
    units = [g.to(torch.promote_types(g.dtype, peak.dtype)) / peak.to(g.device) for g in wide]
    # The largest entry is now 1, so the clamp acts only on a gradient of zero.
    norm = torch.stack([u.abs().square().sum().to(device) for u in units]).sum().clamp(min=0.5)
    limit = max_norm / norm.sqrt()
    return [
        torch.where((peak > limit).to(g.device), u * limit.to(g.device), g).to(g.dtype)
        for g, u in zip(grads, units, strict=True)
    ]


class _Clip(torch.autograd.Function):
    """The identity on all inputs at once, so that its backward sees all their gradients."""

    generate_vmap_rule = True

    @staticmethod
    def forward(owner: Clipped[..., Any], *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(tensor.clone() for tensor in inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.owner = inputs[0]
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        live = {
            i: grad.to_dense() if grad.is_sparse else grad
            for i, grad in enumerate(grads)
            if grad is not None and grad.numel() and ctx.needs_input_grad[i + 1]
        }
        if live:
            finite = [grad.isfinite() for grad in live.values()]
            _count(ctx.owner, sum((~ok).sum().cpu() for ok in finite))
            kept = [torch.where(ok, g, 0) for ok, g in zip(finite, live.values(), strict=True)]
            if ctx.owner.max_norm < math.inf:
                kept = _clipped(kept, ctx.owner.max_norm)
            live = dict(zip(live, kept, strict=True))
        return None, *(live.get(i, grad) for i, grad in enumerate(grads))


class _Count(torch.autograd.Function):
    """Reads a count into Python, which inside vmap only a function with its own rule may do."""

    @staticmethod
    def forward(owner: Clipped[..., Any], count: Tensor) -> Tensor:
        owner.nonfinite_count += int(count)
        if count and owner.nonfinite == "raise":
            raise FloatingPointError(f"{int(count)} gradient entries are NaN or infinite")
        return count.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, in_dims: Any, owner: Any, count: Tensor) -> tuple[Tensor, None]:
        return _count(owner, count.sum()), None


_clip: Callable[..., tuple[Tensor, ...]] = _Clip.apply
_count: Callable[..., Tensor] = _Count.apply
