"""Ways to run a user's function again without a trace of it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor

Replay = Callable[[], AbstractContextManager[None]]


def replayer(device: torch.device) -> Replay:
    """Makes contexts in which torch draws the random numbers that it would draw now."""
    devices = [device] if device.type == "cuda" else []
    on_cpu, on_devices = torch.get_rng_state(), [torch.cuda.get_rng_state(d) for d in devices]

    @contextmanager
    def replay() -> Iterator[None]:
        with torch.random.fork_rng(devices):
            torch.set_rng_state(on_cpu)
            for state in on_devices:
                torch.cuda.set_rng_state(state, device)
            yield

    return replay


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
