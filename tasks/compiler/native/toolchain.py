"""Compile C with the machine's own compiler, and keep the results in the user's cache.

An entry is a folder named for the source, the options, the compiler and the CPU. Its file is named
for its own content, so a damaged one is recognised, and is put in place by renaming, so several
processes can fill the cache at once.
"""

import ctypes
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from hashlib import sha256
from importlib.resources import files
from pathlib import Path

import torch

from ...core.machine import cache_folder
from ...spec.errors import FailedError, UnsupportedError
from .emitter import TYPES, CSource, SystemType

ROUTINES = ("floats.h", "elementary.c", "dense.c")
OPTIONS = (
    "-fPIC",
    "-fvisibility=hidden",
    "-fno-math-errno",
    "-fno-strict-aliasing",
    "-fwrapv",
    "-w",
)
# Generated code is long and straight, so more optimisation would only take longer. It rounds after
# every operation as torch does, which puts kinks and ties in the same places.
GENERATED = ("-O1", "-ffp-contract=off")
# These passes take gcc a third of its time on such code, and find nothing.
SKIPPED_BY_GCC = ("-fno-tree-ccp", "-fno-tree-dominator-opts")
# On scalars that are already simplified and in order, this takes a quarter less, and loses nothing.
STRAIGHT_IN_GCC = ("-Og",)
HAND_WRITTEN = ("-O2", "-ftree-vectorize", "-ffp-contract=fast")
# Where long loops are written with vectors, the compiler would only work on their remainders.
OWN_VECTORS = ("-fno-tree-vectorize", "-ftree-slp-vectorize")


def library(source: CSource, real: torch.dtype) -> ctypes.CDLL:
    """Load generated code, with the routines that it calls."""
    routines, text = "".join(map(text_of, ROUTINES)), source.text
    floats = sorted(source.floats, key=str)
    objects = [_built(naming(x) + routines, real, (*HAND_WRITTEN, "-c")) for x in floats]
    for x in sorted(source.systems, key=str):
        routines = naming(x.dtype) + text_of("floats.h") + for_system(x)
        objects.append(_built(routines, real, (*GENERATED, "-c")))
        text = f"DECLARE_SYSTEM({TYPES[x.dtype]}, {x.name})\n{text}"
    own = STRAIGHT_IN_GCC if source.straight else SKIPPED_BY_GCC
    skipped = () if "__clang__" in _identity(compiler()) else own
    return _loaded(_built(text, real, (*GENERATED, *skipped, "-shared"), objects))


@cache
def hand_written(package: str, name: str, real: torch.dtype) -> ctypes.CDLL:
    """Load a C file that a package ships."""
    source = text_of("doubles.h") + text_of(name, package)
    return _loaded(_built(source, real, (*HAND_WRITTEN, *OWN_VECTORS, "-shared")))


@cache
def text_of(name: str, package: str = __package__) -> str:
    return files(package).joinpath(name).read_text("utf-8")


def naming(dtype: torch.dtype) -> str:
    """The macros by which routines that are written once become those of one float."""
    size, chosen = dtype.itemsize, "single" if dtype == torch.float32 else "twice"
    return (
        "#undef FLOAT_BYTES\n#undef NAME\n#undef BY_WIDTH\n"
        f"#define FLOAT_BYTES {size}\n#define NAME(f) f##_f{8 * size}\n"
        f"#define BY_WIDTH(single, twice) {chosen}\n"
    )


def for_system(system: SystemType) -> str:
    """matrices.c, after the macros that fit it to one size and kind of factors."""
    return (
        "#undef SIZE\n#undef SIZED\n#undef LU\n#undef CHOLESKY\n"
        f"#define SIZE {system.size}\n#define SIZED(f) f##_{system.name}\n"
        f"#define {system.factors.upper()} 1\n{text_of('matrices.c')}"
    )


def compiler() -> tuple[str, ...]:
    """The command, with the option that selects this CPU unless `CC` selects another."""
    named = os.environ.get("CC", "").strip()
    try:
        commands = [shlex.split(named)] if named else [["cc"], ["gcc"], ["clang"]]
    except ValueError as error:
        raise UnsupportedError(f"CC is not a command ({error}): {named}; correct it") from error
    for command in commands:
        if os.name == "posix" and shutil.which(command[0]):
            option = "-march" if platform.machine() in ("x86_64", "amd64") else "-mcpu"
            chosen = any(word.startswith(("-march=", "-mcpu=")) for word in command)
            return tuple(command) if chosen else (*command, f"{option}=native")
    missing = f"CC names {named!r}, which was not found" if named else "no C compiler was found"
    raise UnsupportedError(f"{missing}; install gcc or clang")


@cache
def _identity(command: tuple[str, ...]) -> str:
    """The compiler's own macros give its version and every feature of the CPU that it will use."""
    return "".join(sorted(_run([*command, "-dM", "-E", "-x", "c", "-"], "").splitlines()))


def _built(
    source: str, real: torch.dtype, options: Sequence[str], objects: Sequence[Path] = ()
) -> Path:
    source = f"#define REAL_BYTES {real.itemsize}\n{text_of('lanes.h')}\n{source}"
    command = compiler()
    suffix = ".o" if "-c" in options else ".so"

    def build(output: Path) -> None:
        linked = [*map(str, objects), "-lm"] if suffix == ".so" else []
        inputs = ["-x", "c", "-", "-x", "none", *linked]
        _run([*command, *OPTIONS, *options, *inputs, "-o", str(output)], source)

    key = source, command, OPTIONS, options, [x.name for x in objects], _identity(command)
    return cached(key, suffix, build)


def cached(key: object, suffix: str, build: Callable[[Path], None]) -> Path:
    """The file that `build` writes. The key's `repr` must hold all that its content depends on."""
    try:
        entry = cache_folder() / digest(repr(key).encode())
        for path in sorted(entry.glob(f"*{suffix}")):
            # Another process may be removing the same damaged file.
            with suppress(FileNotFoundError):
                if digest(path.read_bytes()) == path.stem:
                    return path
                path.unlink()
        entry.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=entry) as scratch:
            build(output := Path(scratch, "output"))
            return output.replace(entry / f"{digest(output.read_bytes())}{suffix}")
    except OSError as error:
        raise FailedError(f"the cache of kernels cannot be used: {error}") from error


def _run(command: list[str], source: str) -> str:
    try:
        done = subprocess.run(
            command, input=source, capture_output=True, text=True, errors="replace"
        )
    except OSError as error:
        raise FailedError(f"the C compiler does not start: {error}") from error
    if done.returncode:
        reason = first_error(done.stderr) or f"exit status {done.returncode}"
        raise FailedError(f"the C compiler failed: {reason}")
    return done.stdout


def first_error(log: str) -> str:
    lines = log.strip().splitlines() or [""]
    return next((x for x in lines if "error" in x), lines[-1]).strip()


def _loaded(path: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise FailedError(f"a kernel does not load: {error}") from error


def digest(content: bytes) -> str:
    return sha256(content).hexdigest()[:32]
