"""The GPU libraries' shortcuts that an analysis cannot afford."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


@contextmanager
def exact_arithmetic(policy: nn.Module) -> Iterator[None]:
    """Finite differences count on float32's 24 bits, of which TF32 keeps 11.

    cuDNN's recurrent layers have no second derivative, no backward in eval mode and no `vmap`.
    """
    backends = torch.backends
    recurrent = any(isinstance(layer, nn.RNNBase) for layer in policy.modules())
    wanted = [
        (backends.cuda.matmul, "fp32_precision", "ieee"),
        (backends.cudnn.conv, "fp32_precision", "ieee"),  # type: ignore[attr-defined]
        (backends.cudnn, "enabled", backends.cudnn.enabled and not recurrent),
    ]
    saved = [(owner, name, getattr(owner, name)) for owner, name, _ in wanted]
    try:
        for setting in wanted:
            setattr(*setting)
        yield
    finally:
        for setting in saved:
            setattr(*setting)
