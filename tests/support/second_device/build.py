"""Compiles device.cpp against the installed torch, without importing it."""

import hashlib
import os
import shutil
import subprocess
import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

SOURCE = Path(__file__).with_name("device.cpp")
FOLDER = Path(__file__).parents[3] / "build" / "second_device"


class CannotBuild(Exception):
    pass


def library():
    """The shared library's path. It is built once for each source and each torch."""
    torch = Path(find_spec("torch").origin).parent
    if sys.platform != "linux" or not shutil.which("g++"):
        raise CannotBuild("it needs Linux and g++")
    if any(torch.glob("lib/libtorch_cuda*")) or any(torch.glob("lib/libtorch_hip*")):
        raise CannotBuild("it needs a build of torch for CPUs only")
    digest = hashlib.sha256(SOURCE.read_bytes() + f"{torch} {version('torch')}".encode())
    path = FOLDER / f"{digest.hexdigest()[:16]}.so"
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")
        command = ["g++", "-std=c++20", "-w", "-shared", "-fPIC", f"-I{torch}/include", SOURCE]
        command += ["-o", partial, f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib"]
        done = subprocess.run(
            [*command, "-ltorch_cpu", "-lc10"], capture_output=True, text=True, timeout=300
        )
        if done.returncode:
            raise CannotBuild(f"g++ fails with torch {version('torch')}: {done.stderr[:500]}")
        partial.replace(path)
    return path
