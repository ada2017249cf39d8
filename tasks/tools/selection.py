"""A loss whose branch is chosen for each sample."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .arguments import described, replace_tensors


def select_loss(
    condition: Tensor,
    if_true: Callable[..., Tensor],
    if_false: Callable[..., Tensor],
    /,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """Each sample's loss: `if_true(*args, **kwargs)` where `condition` holds, else `if_false`'s.

    `torch.where` evaluates both branches on every sample, and its backward multiplies the one
    not chosen by zero, which turns an infinite derivative into NaN. Here each branch is called
    on its own samples only, so no gradient can be poisoned, not even that of a shared parameter.
    `condition` has shape `[n]`. Every tensor in the arguments, nested or not, has the samples
    first; let the branches close over anything that is shared.
    """
    if not (callable(if_true) and callable(if_false)):
        raise TypeError(
            "the branches must be functions, as in select_loss(x > 0, torch.log, torch.neg, x): "
            "a tensor that is already computed has its non-finite derivatives in its graph"
        )
    if not isinstance(condition, Tensor) or condition.dtype != torch.bool or condition.ndim != 1:
        raise ValueError(f"condition must be a boolean tensor [n], found {described(condition)}")

    def evaluate(name: str, branch: Callable[..., Tensor], rows: Tensor) -> Tensor:
        taken = replace_tensors((args, kwargs), lambda t: _take(t, rows, len(condition)))
        loss = branch(*taken[0], **taken[1])
        if not isinstance(loss, Tensor) or loss.shape != rows.shape:
            raise ValueError(
                f"{name} must return one loss for each of the {len(rows)} samples that it is "
                f"given, found {described(loss)}"
            )
        return loss

    true_rows, false_rows = condition.nonzero()[:, 0], (~condition).nonzero()[:, 0]
    if not len(false_rows):
        return evaluate("if_true", if_true, true_rows)
    if not len(true_rows):
        return evaluate("if_false", if_false, false_rows)
    losses = [evaluate("if_true", if_true, true_rows), evaluate("if_false", if_false, false_rows)]
    return torch.cat(losses)[torch.cat([true_rows, false_rows]).argsort()]


def _take(tensor: Tensor, rows: Tensor, samples: int) -> Tensor:
    if tensor.ndim == 0:
        return tensor
    if len(tensor) != samples:
        raise ValueError(
            f"every tensor argument must have the {samples} samples first, found shape "
            f"{list(tensor.shape)}; let the branches close over a tensor that is shared"
        )
    return tensor[rows.to(tensor.device)]
