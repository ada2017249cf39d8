"""JAX's simulators and policies, with torch's tensors on a GPU."""

import numpy as np
import pytest
import torch
from both_devices import assert_same_numbers, perceptron
from numerics import Springs

import gradsweep

jax = pytest.importorskip("jax")
from jax_twins import Point, TorchTwin, jax_policy  # noqa: E402

BARE = {"horizon": 2, "trajectories": 32, "block": 16, "check": False, "curvature": []}


def spring(x, action):
    return x + action, -((x + action) ** 2)


def translated_policy(device):
    options = {"value": lambda x: x[:, 0].sin(), "curvature": ["pathwise"]}
    return gradsweep.analyze(Point(spring), perceptron(device, 1, 1), **BARE | options)


def step_by_step(device):
    options = {"backend": "eager", "check": True, "curvature": ["pathwise"]}
    return gradsweep.analyze(Point(spring), perceptron(device, 1, 1), **BARE | options)


def torch_simulator(device):
    return gradsweep.analyze(TorchTwin(), jax_policy().to(device), **BARE)


def proportional(device):
    return gradsweep.JaxPolicy(lambda gain, x: gain * x, np.ones(1)).to(device)


def all_in_jax(device):
    return gradsweep.train(Point(spring), proportional(device), iterations=2, **BARE)


@pytest.fixture
def jax_sees_a_gpu(monkeypatch):
    """Arrays then cross by DLPack. Where JAX has no GPU, they do so from a copy on the host."""
    if jax.default_backend() == "cpu":
        share = jax.numpy.from_dlpack
        monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
        monkeypatch.setattr(jax.numpy, "from_dlpack", lambda x: share(x.cpu()))


@pytest.mark.parametrize("compute", [translated_policy, step_by_step, torch_simulator, all_in_jax])
def test_float64_gives_the_cpus_numbers(compute, request):
    expected, found = compute("cpu"), compute("cuda")
    assert_same_numbers(found, expected, 1e-9)
    assert ("jax[cuda" in str(found.warnings.values)) == (jax.default_backend() == "cpu")
    assert "jax[cuda" not in str(expected.warnings.values)

    request.getfixturevalue("jax_sees_a_gpu")
    with torch.device("cuda"):
        found = compute("cuda")
    assert_same_numbers(found, expected, 1e-9)
    assert "jax[cuda" not in str(found.warnings.values)


def test_a_window_goes_back_through_a_jax_policy():
    window, x = gradsweep.Window(policy := proportional("cuda")), torch.ones(8, 1).double().cuda()
    window.record(-(window.sample(x, noise=0 * x)[:, 0] ** 2))
    window.backward("pathwise")
    assert next(policy.parameters()).grad.item() == pytest.approx(2)


def test_a_torch_analysis_does_not_speak_of_jax():
    assert "JAX" not in gradsweep.analyze(Springs(), perceptron("cuda"), **BARE).warnings.item()


def test_diagnose_goes_back_through_jax():
    env = Point(lambda x, action: (x, jax.numpy.where(action > 0, jax.numpy.sqrt(action), 0.0)))
    diagnosis = gradsweep.diagnose(env, perceptron("cuda", 1, 1), horizon=1, trajectories=16)
    assert diagnosis.findings[0].cause == "nonfinite"
