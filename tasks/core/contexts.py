"""Ways to run a user's function again without a trace of it."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from .flags import exact_arithmetic
from .randomness import preserved_globals
from .snapshots import Snapshots

Rewind = Callable[[], AbstractContextManager[None]]


def replayer(device: torch.device) -> Rewind:
    """Makes contexts in which the global generators draw the numbers that they would draw now."""
    on_cpu, in_numpy, in_python = torch.get_rng_state(), np.random.get_state(), random.getstate()
    on_gpu = torch.cuda.get_rng_state(device) if device.type == "cuda" else None

    @contextmanager
    def replay() -> Iterator[None]:
        with preserved_globals(device):
            torch.set_rng_state(on_cpu)
            np.random.set_state(in_numpy)
            random.setstate(in_python)
            if on_gpu is not None:
                torch.cuda.set_rng_state(on_gpu, device)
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
