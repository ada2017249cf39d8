"""The GPU libraries' shortcuts that an analysis cannot afford."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn


@contextmanager
def exact_arithmetic(policy: nn.Module) -> Iterator[None]:
    """Finite differences count on float32's 24 bits, of which TF32 keeps 11.

    cuDNN's recurrent layers have no second derivative, no backward in eval mode and no `vmap`.
    """
    backends: Any = torch.backends
    with ExitStack() as undo:

        def change(owner: Any, name: str, value: Any) -> None:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        # torch has two sets of switches. Reading the old one raises once the new one has been used.
        if backends.cuda.matmul.fp32_precision == "tf32":
            try:
                undo.callback(
                    torch.set_float32_matmul_precision, torch.get_float32_matmul_precision()
                )
                torch.set_float32_matmul_precision("highest")
            except RuntimeError:
                change(backends.cuda.matmul, "fp32_precision", "ieee")
        try:
            change(backends.cudnn, "allow_tf32", False)
        except RuntimeError:
            change(backends.cudnn.conv, "fp32_precision", "ieee")
        if any(isinstance(layer, nn.RNNBase) for layer in policy.modules()):
            change(backends.cudnn, "enabled", False)
        yield
