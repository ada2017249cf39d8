"""Hands a flat gradient estimate to an optimizer, whatever form that optimizer needs it in."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS, Muon, Optimizer, SparseAdam


def build_optimizer(
    factory: Callable[..., Any], parameters: Sequence[Tensor], arguments: Mapping[str, Any]
) -> Optimizer:
    if factory is Muon:  # It takes only matrices; these views share the parameters' memory.
        parameters = [p.detach().view(len(p) if p.ndim else 1, -1) for p in parameters]
    if factory is LBFGS:
        arguments = {"max_iter": 1, **arguments}
    optimizer = factory(parameters, **arguments)
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"an optimizer factory must return a torch.optim.Optimizer, found {type(optimizer)}"
        )
    return optimizer


def require_one_evaluation(optimizer: Optimizer) -> None:
    if isinstance(optimizer, LBFGS):
        group = optimizer.param_groups[0]
        if group["max_iter"] != 1 or group["line_search_fn"] is not None:
            raise ValueError(
                "an iteration measures one gradient, so LBFGS needs max_iter=1 and no line search"
            )


def apply_gradient(
    optimizer: Optimizer,
    parameters: Sequence[Tensor],
    gradient: Tensor,
    loss: float,
    extra: Mapping[str, Any],
) -> None:
    """One `optimizer.step(**extra)` on `gradient`, which is flat in the order of `parameters`."""
    parts = gradient.split([p.numel() for p in parameters])
    by_memory = {p.data_ptr(): piece for p, piece in zip(parameters, parts, strict=True)}
    stepped = [p for group in optimizer.param_groups for p in group["params"]]
    if not any(p.data_ptr() in by_memory for p in stepped):
        raise ValueError("the optimizer holds none of the policy's trainable parameters")
    kept = [p.grad for p in stepped]
    try:
        for p in stepped:
            piece = by_memory.get(p.data_ptr())
            p.grad = None if piece is None else piece.reshape(p.shape).to(p, copy=True)
            if p.grad is not None and isinstance(optimizer, SparseAdam):
                p.grad = p.grad.to_sparse()
        if isinstance(optimizer, LBFGS):
            optimizer.step(lambda: torch.tensor(loss))
        else:
            optimizer.step(**extra)
    finally:
        for p, grad in zip(stepped, kept, strict=True):
            p.grad = grad
