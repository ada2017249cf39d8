"""Ways to run a user's function again without a trace of it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor, nn

from .flags import exact_arithmetic
from .randomness import preserved_globals, saved_globals
from .snapshots import Snapshots

Rewind = Callable[[], AbstractContextManager[None]]


def replayer(device: torch.device) -> Rewind:
    """Makes contexts in which the global generators draw the numbers that they would draw now."""
    restore = saved_globals([device] if device.type == "cuda" else [])

    @contextmanager
    def replay() -> Iterator[None]:
        with preserved_globals(device):
            restore()
            yield

    return replay


@contextmanager
def isolated(
    device: torch.device, snapshots: Snapshots, module: nn.Module | None = None
) -> Iterator[None]:
    """Record gradients in full precision whatever the caller's mode is, and undo side effects.

    These are the draws from the global generators, and changes to the modules that `snapshots`
    takes, of which `module` is the first.
    """
    with preserved_globals(device), autograd_on(), exact_arithmetic(module), snapshots:
        if module is not None:
            snapshots.take(module)
        yield


@contextmanager
def restored(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Writes through `.data`, which leaves the caller's own graphs valid."""
    kept = [tensor.detach().clone() for tensor in tensors]
    try:
        yield
    finally:
        for tensor, value in zip(tensors, kept, strict=True):
            tensor.data.copy_(value)


@contextmanager
def autograd_on() -> Iterator[None]:
    with torch.inference_mode(False), torch.enable_grad():
        yield
