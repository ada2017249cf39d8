"""Compile generated code for an NVIDIA GPU, and launch it with one thread for each row.

As on a CPU, each step is compiled once, whichever others it runs beside. A pass links its steps to
a short kernel that holds the loop over time.
"""

from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ...core.declining import refusals_as
from ...core.notices import announced
from ...spec.errors import FailedError, UnsupportedError
from .emitter import CSource
from .toolchain import cached, digest, first_error, for_system, naming, text_of

LANES = 32
OPTIONS = (
    "--std=c++17",
    "--device-as-default-execution-space",
    "--relocatable-device-code=true",
    "--disable-warnings",
    # It rounds after every operation as torch does, which puts kinks and ties in the same places.
    "--fmad=false",
    # The code is already simplified. This takes a third less time, and gives fewer instructions.
    "--Ofast-compile=mid",
)

STEP = """
{routines}
namespace own {{ {step} }}
namespace fallback {{ {fallback} }}

__device__ void NAMED(const Port *port, long t, long tile, char *work) {{
    if (own::step(port, t, tile, work))
        fallback::step(port + {ports}, t, tile, work + {workspace} * LANES);
}}
"""
# The ports travel in the launch itself, so nothing is copied to the GPU first.
LOOP = """
struct Pass {{ char *work; long long first, count, stride; Port port[{ports}]; }};
{declarations}
extern "C" __global__ void loop(const __grid_constant__ Pass pass) {{
    char *work = pass.work + blockIdx.x * {workspace}LL * LANES;
    for (long k = 0, t = pass.first; k < pass.count; k++, t += pass.stride) {{ {calls} }}
}}
"""


class DeviceStep(NamedTuple):
    name: str
    ports: int
    workspace: int
    """Its own bytes for each thread. Threads may drift apart, so steps cannot share them."""
    path: Path


def compiled(source: CSource, fallback: CSource, device: torch.device) -> DeviceStep:
    """A row that `source` hands on runs the `fallback`, whose ports follow its own."""
    routines = [
        f"namespace bytes{x.itemsize} {{ namespace {{\n{naming(x)}{text_of('threads.c')}"
        f"}} }} using namespace bytes{x.itemsize};\n"
        for x in sorted(source.floats | fallback.floats, key=str)
    ]
    routines += [
        f"namespace bytes{x.dtype.itemsize} {{ namespace {{ namespace {x.name} {{\n"
        f"{naming(x.dtype)}{for_system(x)}}} using namespace {x.name}; }} }}\n"
        for x in sorted(source.systems | fallback.systems, key=str)
    ]
    text = STEP.format(
        routines="".join(routines),
        step=source.text,
        fallback=fallback.text,
        ports=len(source.ports),
        workspace=source.workspace,
    )
    name, workspace = f"step_{digest(text.encode())}", source.workspace + fallback.workspace
    path = built(f"#define NAMED {name}\n{text}", architecture(device))
    return DeviceStep(name, len(source.ports + fallback.ports), workspace, path)


def launch(
    steps: tuple[DeviceStep, ...], arguments: Sequence[int], tiles: int, device: torch.device
) -> None:
    """After what torch has queued, and without waiting. `arguments` end a `Pass`."""
    # Not on the stack, which the driver sets aside for every thread that the GPU can hold.
    # Once this is freed, torch gives it only to later work on the same stream.
    size = tiles * LANES * sum(x.workspace for x in steps)
    work = torch.empty(size, dtype=torch.uint8, device=device)
    whole = array("q", [work.data_ptr(), *arguments])
    kernel, pointers = _kernel(steps, device), array("Q", [whole.buffer_info()[0]])
    stream = torch.cuda.current_stream(device).cuda_stream
    with _driver_on(device) as driver:
        _result(driver.cuLaunchKernel(kernel, tiles, 1, 1, LANES, 1, 1, 0, stream, pointers, 0))


def architecture(device: torch.device) -> str:
    return "sm_{}{}".format(*torch.cuda.get_device_capability(device))


def loop_over(steps: Sequence[DeviceStep]) -> str:
    heads, calls, ports, size = "", "", 0, 0
    for x in steps:
        heads += f"extern __device__ void {x.name}(const Port *, long, long, char *);\n"
        calls += f"{x.name}(pass.port + {ports}, t, blockIdx.x, work + {size} * LANES);\n"
        ports, size = ports + x.ports, size + x.workspace
    return LOOP.format(ports=ports, declarations=heads, workspace=size, calls=calls)


def built(source: str, arch: str) -> Path:
    """Machine code, which a driver that is older than NVRTC can load too."""
    nvrtc, source = bindings().nvrtc, text_of("threads.h") + source
    options = [x.encode() for x in (*OPTIONS, f"--gpu-architecture={arch}")]

    def build(output: Path) -> None:
        # NVRTC names a source's own functions after it, and sources are linked together.
        name = f"{digest(source.encode())}.cu".encode()
        program = _result(nvrtc.nvrtcCreateProgram(source.encode(), name, 0, [], []))
        try:
            if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
                log = bytearray(_result(nvrtc.nvrtcGetProgramLogSize(program)))
                _result(nvrtc.nvrtcGetProgramLog(program, log))
                raise FailedError(f"NVRTC failed: {first_error(log[:-1].decode(errors='replace'))}")
            cubin = bytearray(_result(nvrtc.nvrtcGetCUBINSize(program)))
            _result(nvrtc.nvrtcGetCUBIN(program, cubin))
            output.write_bytes(cubin)
        finally:
            nvrtc.nvrtcDestroyProgram(program)

    with announced("compiling a kernel with NVRTC"):
        return cached((source, options, nvrtc.nvrtcVersion()[1:]), ".cubin", build)


def linked(paths: Sequence[Path], arch: str) -> bytearray:
    linker = bindings().nvjitlink
    with refusals_as(FailedError, linker.nvJitLinkError, OSError):
        handle = linker.create(1, [f"-arch={arch}"])
        try:
            for path in paths:
                cubin = path.read_bytes()
                linker.add_data(handle, linker.InputType.CUBIN, cubin, len(cubin), path.name)
            linker.complete(handle)
            image = bytearray(linker.get_linked_cubin_size(handle))
            linker.get_linked_cubin(handle, image)
        finally:
            linker.destroy(handle)
    return image


@cache
def bindings() -> Any:
    try:
        import cuda.bindings.driver
        import cuda.bindings.nvjitlink
        import cuda.bindings.nvrtc

        # Each library is looked for at its first call.
        cuda.bindings.nvrtc.nvrtcVersion()
        cuda.bindings.nvjitlink.version()
    except (ImportError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        raise UnsupportedError(
            f"on a GPU it needs NVRTC and nvJitLink ({reason}); install gradsweep[cuda]"
        ) from error
    return cuda.bindings


@cache
def _kernel(steps: tuple[DeviceStep, ...], device: torch.device) -> Any:
    """A module is never unloaded, so the kernel stays good."""
    arch = architecture(device)
    image = linked([built(loop_over(steps), arch), *dict.fromkeys(x.path for x in steps)], arch)
    with _driver_on(device) as driver:
        module = _result(driver.cuModuleLoadData(image))
        return _result(driver.cuModuleGetFunction(module, b"loop"))


@contextmanager
def _driver_on(device: torch.device) -> Iterator[Any]:
    """This thread may have another GPU's context, or none yet, and gets that back afterwards."""
    driver = bindings().driver
    _result(driver.cuCtxPushCurrent(_context(device)))
    try:
        yield driver
    finally:
        driver.cuCtxPopCurrent()


@cache
def _context(device: torch.device) -> Any:
    """The one that torch's tensors lie in. torch has started the driver."""
    driver = bindings().driver
    return _result(driver.cuDevicePrimaryCtxRetain(_result(driver.cuDeviceGet(device.index))))


def _result(returned: tuple[Any, ...]) -> Any:
    """NVIDIA's bindings give a status, and then any result."""
    if returned[0]:
        raise FailedError(f"CUDA reports {returned[0].name}")
    return returned[-1]
