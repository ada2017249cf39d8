"""Whether memory stays flat over many updates: python -m benchmarks.training.memory CASE

window    a `Window` and a `Log`, on a simulator in plain torch
critic    the default training of the cheetah
"""

import ctypes
import sys
import tempfile
import warnings
from pathlib import Path

import psutil
import torch

import gradsweep
from benchmarks.training.update_length import new_training


class MallocInfo(ctypes.Structure):
    _fields_ = (("numbers", ctypes.c_size_t * 10),)


def in_use():
    """The MiB that glibc's malloc has handed out. The resident size also counts freed gaps."""
    read = ctypes.CDLL("libc.so.6").mallinfo2
    read.restype = MallocInfo
    numbers = read().numbers
    return (numbers[4] + numbers[7]) / 2**20  # hblkhd and uordblks


def window():
    sys.path.insert(0, str(Path(__file__).parents[2] / "tests/support"))
    from shac import Actor, Swings, fill, make_critic

    actor, critic, env = Actor(), make_critic(), Swings(64)
    window, optimizer = gradsweep.Window(actor), torch.optim.Adam(actor.parameters())
    with tempfile.TemporaryDirectory() as folder, gradsweep.Log(Path(folder, "log.zarr")) as log:
        while True:
            optimizer.zero_grad()
            log.append(fill(window, env, critic, 8).backward("hybrid"))
            yield optimizer.step()


def critic():
    training = new_training("cheetah", 0, 400, analyze_every=20)
    while True:
        yield training.step()


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    warnings.simplefilter("ignore")
    updates = {"window": window, "critic": critic}[sys.argv[1]]()
    for count, _ in zip(range(1, 401), updates, strict=False):
        if count in (40, 100, 200, 400):
            resident = psutil.Process().memory_info().rss / 2**20
            print(f"after {count} updates: {in_use():.1f} MiB in use, {resident:.1f} resident")
