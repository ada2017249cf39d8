"""Importing this lets the native backend run on the stand-in: `pytest -p second_device.host_build`.

g++ takes the place of NVRTC and nvJitLink, and builds the very same source. driver.c takes the
place of NVIDIA's driver behind NVIDIA's own bindings, and runs a kernel's threads one by one.
"""

import ctypes
import subprocess
from functools import cache
from pathlib import Path
from types import SimpleNamespace

from . import install  # noqa: F401

# isort: split
import torch

from gradsweep.tasks.compiler.native import cuda
from gradsweep.tasks.compiler.native.toolchain import cached, text_of

FOLDER, STREAM = Path(__file__).parent, 0x57EA
# NVRTC may assume that signed integers never overflow.
CHECKS = ("-fsanitize=signed-integer-overflow", "-fsanitize-undefined-trap-on-error")
# Threads go from the last to the first, so that none can rely on a CPU's order of tiles.
GRID = """
extern "C" void grid(unsigned blocks, unsigned threads, void **parameters, long only) {
    for (blockIdx.x = blocks; blockIdx.x--;)
        for (threadIdx.x = threads; threadIdx.x--;)
            if (only < 0 || only == blockIdx.x * threads + threadIdx.x)
                loop(*(Pass *)parameters[0]);
}
"""


def _gpp(suffix, *arguments, source=""):
    command = ["g++", "-w", "-fPIC", *map(str, arguments)]

    def build(output):
        subprocess.run([*command, "-o", output], input=source, text=True, check=True)

    return cached((command, source), suffix, build)


def built(source, arch):
    source += GRID if "__global__" in source else ""
    source = (FOLDER / "host.h").read_text() + text_of("threads.h") + source
    options = "-std=c++17", "-ffp-contract=off", *CHECKS
    return _gpp(".o", *options, "-c", "-x", "c++", "-", source=source)


def linked(paths, arch):
    """An image is the path of a library."""
    driver()
    return bytearray(f"{_gpp('.so', '-shared', '-nostdlib', *paths, '-lm', '-lc')}\0".encode())


@cache
def driver():
    """The bindings find it by its name, once it is loaded."""
    options = "-shared", "-Wl,-soname,libcuda.so.1", "-x", "c", "-"
    return ctypes.CDLL(str(_gpp(".so", *options, source=(FOLDER / "driver.c").read_text())))


def setting(name):
    """One of the variables of driver.c."""
    return ctypes.c_long.in_dll(driver(), name)


cuda.built, cuda.linked = built, linked
torch.cuda.current_stream = lambda device=None: SimpleNamespace(cuda_stream=STREAM)
