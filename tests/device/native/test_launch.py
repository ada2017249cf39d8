"""What NVIDIA's bindings hand to the driver, as its stand-in sees it."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from both_devices import perceptron
from numerics import Springs

import gradsweep
from gradsweep.tasks.backends.choice import RecordingCache, choose_backends
from gradsweep.tasks.compiler.native.graph import load, picked
from gradsweep.tasks.compiler.native.kernel import NativeKernel, Target, run
from gradsweep.tasks.core.problem import Problem
from gradsweep.tasks.core.randomness import Purpose
from gradsweep.tasks.spec.settings import Settings

if "second_device.host_build" not in sys.modules:
    pytest.skip("the driver is real", allow_module_level=True)

from second_device.host_build import STREAM, setting
from second_device.install import counting

TARGET, OUT_OF_MEMORY = Target(torch.float32, torch.device("cuda", 0)), 2


def doubling(x, y):
    node = load("x", torch.float32, 3)
    return NativeKernel({"y": node + node}, TARGET).bind({"x": x, "y": y})


def test_one_launch_runs_all_stages_at_the_chosen_steps_from_any_thread():
    x = torch.rand(7, 3, 96, device="cuda")
    y, z = torch.zeros(2, *x.shape, device="cuda")
    before = setting("launches").value
    with ThreadPoolExecutor(1) as pool:
        pool.submit(run, [doubling(x, y), doubling(y, z)], range(5, -1, -2), 65).result()
    assert z[1::2].equal(4 * x[1::2])
    assert not z[::2].any()
    seen = [setting(name).value for name in ("launches", "blocks", "threads", "stream", "contexts")]
    assert seen == [before + 1, 3, 32, STREAM, 0]


def test_no_two_threads_write_the_same_byte(monkeypatch):
    """The stand-in runs them one by one, and so would not show that in any number."""
    x = load("x", torch.float32, 4)
    rolled = x
    for dtype in torch.float32, torch.float64, torch.float32:
        rolled = picked(rolled.to(dtype) + 1, [1, 2, 3, 0])
    narrow = NativeKernel({"y": rolled}, TARGET)
    wide = NativeKernel({"z": picked(x.to(torch.float64) + 1, [1, 0])}, TARGET)
    ports = {"x": torch.zeros(4, 64, device="cuda"), "y": torch.zeros(4, 64, device="cuda")}
    ports["z"] = torch.zeros(2, 64, dtype=torch.float64, device="cuda")
    # Twice the memory that a launch asks for shows any write past its end too.
    size = 64 * (narrow.workspace + wide.workspace)
    work, writers = torch.zeros(2, 2 * size, dtype=torch.uint8, device="cuda")
    with monkeypatch.context() as patch:
        patch.setattr(torch, "empty", lambda asked, **_: work if asked == size else None)
        for thread in range(64):
            patch.setattr(setting("only"), "value", thread)
            work.fill_(255)
            run([narrow.bind(ports), wide.bind(ports)], range(1), 64)
            writers += work != 255
    assert (writers[:size].max(), writers[size:].max()) == (1, 0)
    assert ports["y"].eq(3).all()


def test_a_tensor_on_the_host_never_reaches_a_kernel():
    with pytest.raises(AssertionError):
        doubling(torch.zeros(3, 32), torch.zeros(3, 32, device="cuda"))


def test_a_rollout_never_waits_and_its_adjoint_waits_once():
    problem = Problem(Springs(), perceptron("cuda"), Settings(horizon=50, backend="native"))
    backend = choose_backends(problem, RecordingCache())[0]
    start = problem.start(problem.key(0, Purpose.GRADIENT))
    for _ in range(2):
        before = setting("launches").value
        with counting() as forward:
            rollout = backend.rollout(start, rule := gradsweep.BackwardRule(decay=0.5))
        with counting() as backward:
            rollout.vjp(rule)
    assert (forward.waits, backward.waits, setting("launches").value - before) == (0, 1, 4)


def test_an_error_of_the_driver_makes_the_next_backend_run(monkeypatch):
    monkeypatch.setattr(setting("failure"), "value", OUT_OF_MEMORY)
    settings = {"horizon": 4, "trajectories": 16, "curvature": [], "check": False}
    with pytest.warns(gradsweep.GradsweepWarning, match="CUDA_ERROR_OUT_OF_MEMORY"):
        found = gradsweep.analyze(Springs(), perceptron("cuda"), backend="native", **settings)
    assert (found.backend, setting("contexts").value) == ("recorded", 0)
