"""A block's random numbers, which depend only on the seed, its index and their purpose."""

import random
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np
import torch

from .torch_private import running_node


class _Turn:
    """The global generators and torch's flags belong to the whole process, so threads take turns.

    On a GPU a backward pass runs in a thread of autograd's own, while the thread that asked for it
    waits, perhaps with the turn in hand. So autograd's threads never wait for it.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        if not _in_autograds_thread():
            self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        if not _in_autograds_thread():
            self._lock.release()


def _in_autograds_thread() -> bool:
    # Python gives this class to every thread that it did not start itself.
    foreign = isinstance(threading.current_thread(), threading._DummyThread)
    return foreign and running_node() is not None


TURN = _Turn()


class Purpose(IntEnum):
    GRADIENT = 0
    CURVATURE = 1
    PROFILE = 2
    HESSIAN = 3
    CHECK = 4


class Stream(IntEnum):
    START = 0
    ACTIONS = 1
    WARMUP = 2
    GLOBAL_START = 3
    GLOBAL_STEPS = 4


@dataclass(frozen=True)
class BatchKey:
    """The random numbers of `blocks` blocks of `size` trajectories, from the block `block` on.

    Only the trajectories from `first` to `last` are simulated.
    """

    seed: int
    block: int
    purpose: Purpose
    size: int
    first: int = 0
    last: int | None = None
    blocks: int = 1

    @property
    def rows(self) -> slice:
        return slice(self.first, self.last)

    @property
    def whole(self) -> "BatchKey":
        return replace(self, first=0, last=None)

    @property
    def count(self) -> int:
        return len(range(self.blocks * self.size)[self.rows])

    def each_block(self) -> list["BatchKey"]:
        return [
            BatchKey(self.seed, self.block + k, self.purpose, self.size) for k in range(self.blocks)
        ]

    def integer(self, stream: Stream) -> int:
        return int(self._sequence(stream).generate_state(1)[0])

    def normal(self, stream: Stream, steps: int, width: int) -> torch.Tensor:
        """Noise [steps, count, width]. A longer horizon starts with the same numbers."""
        generators = (np.random.default_rng(x._sequence(stream)) for x in self.each_block())
        noise = np.hstack([x.standard_normal((steps, self.size, width)) for x in generators])
        return torch.from_numpy(noise)[:, self.rows]

    def _sequence(self, stream: Stream) -> np.random.SeedSequence:
        return np.random.SeedSequence(self.seed, spawn_key=(self.block, self.purpose, stream))


def iteration_seed(seed: int, iteration: int) -> int:
    """Fresh noise for each iteration, which with `seed + iteration` two seeds would share."""
    state = np.random.SeedSequence(seed, spawn_key=(iteration,)).generate_state(1, np.uint64)
    return int(state[0]) >> 1


def seed_globals(seed: int, device: torch.device) -> None:
    """For simulators and distributions that draw from the global generators."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def global_state(device: torch.device) -> object:
    """Equal between two calls only if no global generator was used in between."""
    return array_state(device), random.getstate()


def array_state(device: torch.device) -> object:
    """Likewise for torch and NumPy alone, whose generators background threads leave alone."""
    _, keys, *rest = np.random.get_state()
    return (
        [x.tobytes() for x in (torch.get_rng_state().numpy(), np.asarray(keys))],
        rest,
        gpu_state(device),
    )


def gpu_state(device: torch.device) -> bytes:
    return torch.cuda.get_rng_state(device).numpy().tobytes() if device.type == "cuda" else b""


@contextmanager
def preserved_globals(device: torch.device) -> Iterator[None]:
    """Take this thread's turn, and put the global generators back afterwards."""
    with TURN, restored_globals([device] if device.type == "cuda" else []):
        yield


@contextmanager
def restored_globals(gpus: Iterable[torch.device | int]) -> Iterator[None]:
    """Put the generators of Python, NumPy, the CPU and these GPUs back afterwards."""
    restore = saved_globals(gpus)
    try:
        yield
    finally:
        restore()


def saved_globals(gpus: Iterable[torch.device | int]) -> Callable[[], None]:
    """A function that puts those generators back as they are now."""
    on_cpu, in_numpy, in_python = torch.get_rng_state(), np.random.get_state(), random.getstate()
    on_gpus = {gpu: torch.cuda.get_rng_state(gpu) for gpu in gpus}

    def restore() -> None:
        torch.set_rng_state(on_cpu)
        np.random.set_state(in_numpy)
        random.setstate(in_python)
        for gpu, state in on_gpus.items():
            torch.cuda.set_rng_state(state, gpu)

    return restore
