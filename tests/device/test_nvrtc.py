"""The generated CUDA compiles and links with NVIDIA's own tools, which need no GPU."""

import math
import struct
import sys

import pytest
import torch
from native_programs import compiled

from gradsweep import UnsupportedError, envs
from gradsweep.policies import MLP
from gradsweep.tasks.backends.choice import RecordingCache, choose_backends
from gradsweep.tasks.backends.native.step import NativeStep
from gradsweep.tasks.compiler.native import cuda
from gradsweep.tasks.compiler.native.graph import apply, literal, load
from gradsweep.tasks.compiler.native.kernel import NativeKernel, Target
from gradsweep.tasks.compiler.native.operations import OPERATIONS
from gradsweep.tasks.core.problem import Problem
from gradsweep.tasks.core.randomness import Purpose
from gradsweep.tasks.spec.settings import Settings

pytest.importorskip("cuda.bindings")
END_TO_END = pytest.mark.end_to_end
GPU, JOBS = torch.device("cuda", 0), ("values", "adjoint", "jet")
# The machine in an ELF file's header.
CUDA_MACHINE = 190


def for_gpu(function):
    """A copy, since the process keeps the CPU's kernels of a function."""
    copy = object.__new__(type(function))
    kept = {name: x for name, x in vars(function).items() if name not in (*JOBS, "activations")}
    vars(copy).update(kept, target=Target(function.real, GPU))
    return copy


def assert_links(kernels, arch):
    steps = [x.step for x in kernels]
    image = cuda.linked([cuda.built(cuda.loop_over(steps), arch), *{x.path for x in steps}], arch)
    assert (image[:4], *struct.unpack_from("<H", image, 18)) == (b"\x7fELF", CUDA_MACHINE)
    assert f"-arch {arch}".encode() in image
    assert b".text.loop\0" in image


@pytest.fixture
def arch(monkeypatch):
    monkeypatch.setattr(cuda, "architecture", lambda _: "sm_80")
    return "sm_80"


@END_TO_END
@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize("robot", [envs.Ant, envs.Cheetah, envs.PlanarHopper])
def test_a_robot(robot, arch, monkeypatch):
    monkeypatch.setattr(cuda, "architecture", lambda _: arch)
    env = robot()
    policy = MLP(env.observe(env.init(2, torch.Generator())).shape[1], env.action_size, [64, 64])
    problem = Problem(env, policy, Settings(horizon=2, trajectories=37, backend="native"))
    recorder = choose_backends(problem, RecordingCache())[0].recorder
    recorded = recorder.step(problem.start(problem.key(0, Purpose.GRADIENT)))
    step = NativeStep(recorded, len(problem.actor.weights), torch.float32)
    functions = [for_gpu(x.function) for x in (step.policy, *step.simulators)]
    for job in JOBS:
        assert_links([getattr(x, job) for x in functions], arch)


@pytest.mark.parametrize("real", [torch.float32, torch.float64])
def test_every_operation_in_the_table(real, arch):
    x, mask = load("x", real), load("mask", torch.bool)
    stores = {str(k): x * literal(k, real) for k in (math.nan, math.inf, -math.inf)}
    for name, operation in OPERATIONS.items():
        count = sum(f"{{{k}}}" in operation.code for k in range(3)) or 1
        args = [mask] * count if name in ("and", "or", "xor", "not") else [x] * count
        args[0] = mask if name in ("where", "counted") else args[0]
        stores[name] = apply(name, *args, dtype=torch.bool if name in ("lt", "le", "eq") else None)
    assert_links([NativeKernel(stores, Target(real, GPU))], arch)


@END_TO_END
def test_systems_tables_integers_and_both_floats(arch):
    heights = torch.linspace(0, 1, 9)

    def function(a, k):
        root = torch.linalg.cholesky(a @ a.mT + torch.eye(3))
        return [
            torch.linalg.solve(a, a.sin()) + torch.cholesky_solve(a, root),
            torch.linalg.solve_triangular(root.double(), a.double(), upper=False),
            heights[k] * (heights > 0.5)[k] * a[:, 0, 0],
            (k * 6364136223846793005 - 1).int().abs().clamp(max=7),
        ]

    native = for_gpu(compiled(function, [torch.randn(5, 3, 3), torch.arange(5)]).function)
    assert_links([getattr(native, job) for job in JOBS], arch)


def test_a_pass_whose_ports_take_more_than_4_kilobytes(arch):
    stores = {f"y{k}": load(f"x{k}", torch.float32) for k in range(50)}
    assert_links([NativeKernel(stores, Target(torch.float32, GPU))] * 3, arch)


def test_the_cache_is_keyed_by_the_architecture_and_by_nvrtc(monkeypatch):
    source, nvrtc = "__device__ int answer() { return 42; }", cuda.bindings().nvrtc
    first = cuda.built(source, "sm_80")
    assert cuda.built(source, "sm_80") == first != cuda.built(source, "sm_90")
    monkeypatch.setattr(nvrtc, "nvrtcVersion", lambda: (0, 99, 0))
    assert cuda.built(source, "sm_80").parent != first.parent


def test_what_the_tools_refuse_is_a_reason_to_decline():
    with pytest.raises(UnsupportedError, match=r"NVRTC failed: .*\"nonsense\" is undefined"):
        cuda.built("int answer() { return nonsense; }", "sm_80")
    with pytest.raises(UnsupportedError, match=r"NVRTC failed: .*--gpu-architecture"):
        cuda.built("", "sm_10")
    lacking = cuda.built(cuda.loop_over([cuda.DeviceStep("missing", 1, 0, None)]), "sm_80")
    with pytest.raises(UnsupportedError, match="nvJitLinkError"):
        cuda.linked([lacking], "sm_80")


def test_without_the_extra_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    with pytest.raises(UnsupportedError, match=r"needs NVRTC .* install gradsweep\[cuda\]"):
        cuda.bindings.__wrapped__()
