"""`device: auto` on a machine that has a GPU."""

import os
import sys
from pathlib import Path

import pytest
import torch
from both_devices import assert_same_numbers
from distributed import Client, Scheduler, SpecCluster, Worker
from sweeps import save

import gradsweep
from gradsweep.pipeline.execution import cluster

STUDY = {"env": "lqr", "policy": "linear", "horizon": 2, "trajectories": 8, "dtype": "float64"}
STUDY |= {"check": False, "curvature": [], "estimators": ["pathwise"], "direction": "pathwise"}
GPU = f"cuda: {torch.cuda.get_device_name()}"
ON_CPU = "`device: auto` takes the CPU, since the native backend runs the problem there"

SIMULATORS = """
import torch
from gradsweep.envs import LQR

class NoRule(LQR):
    def transition(self, state, action):
        return super().transition(state, torch.special.i0(action))

class NamesCuda(LQR):
    def transition(self, state, action):
        return super().transition(state, action * torch.ones(2, device="cuda"))

class Stateful:
    num_actions = 2

    def __init__(self, num_envs, device):
        assert device == "cuda"
        self.num_envs, self.state = num_envs, torch.ones(num_envs, 4, device=device).double()

    def reset(self):
        return self.state.clone()

    def step(self, action):
        return self.reset(), -action.square().sum(1), self.state[:, 0] < 0, {}
"""


@pytest.fixture(scope="module")
def gpu_worker():
    """It is in this process, which has loaded the device."""
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    workers = {0: {"cls": Worker, "options": local | {"nthreads": 1, "memory_limit": 0}}}
    with (
        SpecCluster(workers, {"cls": Scheduler, "options": local | {"port": 0}}) as alone,
        Client(alone, set_as_default=False) as client,
    ):
        yield client


def study(folder, **keys):
    (folder / "sim.py").write_text(SIMULATORS)
    return save(folder, STUDY | keys)


def test_each_cell_of_a_sweep_gets_its_own_choice(gpu_worker, tmp_path, capsys):
    envs = ["lqr", "sim.py:NoRule", "sim.py:NamesCuda", "sim.py:Stateful"]
    path = study(tmp_path, sweep={"env": envs, "seed": [0, 1]})
    found = gradsweep.run(path, tmp_path / "store", gpu_worker)
    assert found.error.values.ravel().tolist() == [""] * 8
    assert found.device_name.values.tolist() == [["cpu"] * 2, *[[GPU] * 2] * 3]
    said = capsys.readouterr().err
    for reason in (ON_CPU, "declines the problem: ", "raises RuntimeError", "is stateful"):
        assert said.count(reason) == 1, said
    told = gradsweep.run(study(tmp_path, device="cpu"), tmp_path / "told", gpu_worker)
    assert_same_numbers(found.isel(env=0, seed=0), told, tolerance=0)


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"policy": {"name": "mlp", "hidden": [450, 450]}}, "more than 200,000 weights"),
        ({"backend": "eager"}, "`backend` rules out"),
        ({"env": "jax_twins:JaxTwin", "policy": "jax_twins:TorchPolicy"}, "written in JAX"),
    ],
)
@pytest.mark.filterwarnings("ignore:torch is on a GPU")
def test_what_native_never_takes_stays_on_the_gpu(keys, reason, gpu_worker, tmp_path, capsys):
    if "env" in keys:
        pytest.importorskip("jax")
        keys = keys | {"estimators": ["score"], "direction": "score"}
    assert gradsweep.run(STUDY | keys, tmp_path / "store", gpu_worker).device_name == GPU
    assert reason in capsys.readouterr().err


def test_a_resumed_training_makes_the_same_choice(gpu_worker, tmp_path):
    for iterations in (1, 2):
        keys = {"train": {"iterations": iterations, "optimizer": "adam"}}
        found = gradsweep.run(STUDY | keys, tmp_path / "store", gpu_worker, progress=False)
    assert found.device_name.values.tolist() == ["cpu", "cpu"]


@pytest.mark.parametrize(
    ("envs", "workers", "devices"),
    [
        (["lqr", "pendulum"], "2 on the CPU", ["cpu", "cpu"]),
        (["lqr", "sim.py:NoRule"], "1 on GPU ", ["cpu", GPU]),
    ],
)
def test_a_local_cluster_grows_to_the_cores_unless_a_cell_needs_the_gpu(
    envs, workers, devices, tmp_path, monkeypatch, capsys
):
    if "second_device.install" in sys.modules:  # Each new worker must load the stand-in too.
        load = "import sys\nif 'fork' in sys.orig_argv[-1]: import second_device.install"
        (tmp_path / "sitecustomize.py").write_text(load)
        support = Path(sys.modules["second_device"].__file__).parents[1]
        monkeypatch.setenv("PYTHONPATH", f"{tmp_path}{os.pathsep}{support}", prepend=os.pathsep)
    first = cluster.visible_gpus()[:1]
    monkeypatch.setattr(cluster, "visible_gpus", lambda: first)
    monkeypatch.setattr(cluster, "CPU_COUNT", 2)
    found = gradsweep.run(study(tmp_path, sweep={"env": envs}), tmp_path / "store")
    assert found.device_name.values.tolist() == devices
    said = capsys.readouterr().err
    assert ON_CPU in said
    assert f"Workers: {workers}" in said
