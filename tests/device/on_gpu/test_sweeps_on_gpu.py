"""Sweeps on a cluster of one worker with a GPU and one without."""

import numpy as np
import pytest
import torch
from both_devices import assert_same_numbers, perceptron
from distributed import Client, Nanny, Scheduler, SpecCluster, Worker
from sweeps import run, save

import gradsweep

STUDY = {"env": "lqr", "horizon": 2, "trajectories": 8, "check": False, "curvature": []}
STUDY |= {"policy": {"name": "mlp", "hidden": [5]}, "dtype": "float64", "backend": "eager"}

FACTORIES = """
import os, pathlib, time
import torch
from gradsweep.envs import LQR

class Shared(LQR):
    "No block ends before both workers have built the policy."

    def init(self, n, generator):
        vars(self)['size'] = n  # So that no GPU takes all blocks as one bundle.
        if n == 16:
            while len(list(pathlib.Path(FOLDER).glob("*.worker"))) < 2:
                time.sleep(0.02)
        return super().init(n, generator)

def terrain(device):
    return Shared(stiffness=torch.rand((), device=device).item())

def report():
    pathlib.Path(FOLDER, f"{os.getpid()}.worker").touch()

def policy(device):
    report()
    layer = torch.nn.Linear(4, 2, device=device)
    torch.nn.init.orthogonal_(layer.weight)
    return layer

def own_generator(device):
    report()
    layer = torch.nn.Linear(4, 2, device=device)
    torch.nn.init.normal_(layer.bias, generator=torch.Generator(device).manual_seed(0))
    return layer
"""


@pytest.fixture(scope="module")
def mixed():
    """The worker with the GPU is this process, which has already loaded torch and the device."""
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    options = local | {"nthreads": 1, "memory_limit": 0}
    workers = {
        "gpu": {"cls": Worker, "options": options},
        "cpu": {"cls": Nanny, "options": options | {"env": {"CUDA_VISIBLE_DEVICES": ""}}},
    }
    with (
        SpecCluster(workers, {"cls": Scheduler, "options": local | {"port": 0}}) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def gpu_worker():
    options = {"n_workers": 1, "threads_per_worker": 1, "memory_limit": 0, "processes": False}
    addresses = {"dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with Client(**options, **addresses, set_as_default=False) as client:
        yield client


@pytest.mark.parametrize("saved_on", [None, "cuda"])
def test_a_sweep_over_devices(saved_on, gpu_worker, tmp_path):
    study = STUDY | {"sweep": {"device": ["cpu", "cuda"]}, "block": 4}
    if saved_on:
        torch.save(perceptron(saved_on, 4, 2).state_dict(), tmp_path / "weights.pt")
        study |= {"checkpoint": "weights.pt"}
    found = run(save(tmp_path, study), tmp_path / "store", gpu_worker)
    assert found.device_name.values.tolist() == ["cpu", f"cuda: {torch.cuda.get_device_name()}"]
    assert_same_numbers(found.sel(device="cuda"), found.sel(device="cpu"))
    if saved_on:
        settings = {"horizon": 2, "trajectories": 8, "block": 4}
        alone = gradsweep.analyze(gradsweep.envs.LQR(), perceptron("cpu", 4, 2), **settings)
        np.testing.assert_allclose(found.loss, alone.loss)


def test_a_training_goes_on_from_its_saved_state(gpu_worker, tmp_path):
    def trained(device, iterations):
        study = STUDY | {"device": device, "train": {"iterations": iterations}}
        return run(study, tmp_path / device, gpu_worker)

    trained("cuda", 1)
    assert_same_numbers(trained("cuda", 2), trained("cpu", 2))
    weights = [gradsweep.trained_policy(tmp_path / x)["layers.0.weight"] for x in ("cuda", "cpu")]
    torch.testing.assert_close(weights[0].cpu(), weights[1])


def test_a_run_says_that_jax_has_no_gpu(gpu_worker, tmp_path):
    if pytest.importorskip("jax").default_backend() != "cpu":
        pytest.skip("JAX has a GPU")
    study = STUDY | {"env": "jax_twins:JaxTwin", "policy": "jax_twins:TorchPolicy"}
    with pytest.warns(UserWarning, match=r"runs on the CPU.*jax\[cuda"):
        run(study | {"estimators": ["score"], "direction": "score"}, tmp_path / "s", gpu_worker)


def on_both_workers(client, folder, env, policy):
    (folder / "parts.py").write_text(FACTORIES.replace("FOLDER", repr(str(folder))))
    parts = {"env": f"parts.py:{env}", "policy": f"parts.py:{policy}"}
    study = save(folder, STUDY | parts | {"trajectories": 64, "block": 16})
    return run(study, folder / "store", client)


def test_both_kinds_of_worker_build_one_policy(mixed, tmp_path):
    found = on_both_workers(mixed, tmp_path, "Shared", "policy")
    assert found.error.item() == ""
    expected = run(tmp_path / "study.yaml", tmp_path / "cpu", mixed, overrides=["device=cpu"])
    assert_same_numbers(found, expected, 1e-5)


@pytest.mark.parametrize(
    ("env", "policy", "message"),
    [
        ("Shared", "own_generator", "the policy's `bias` differs each time that it is built"),
        ("terrain", "policy", "the simulator's factory draws other random numbers on a GPU"),
    ],
)
def test_blocks_of_unlike_objects_do_not_merge(env, policy, message, mixed, tmp_path):
    found = on_both_workers(mixed, tmp_path, env, policy)
    assert found.status.item() == "failed"
    assert message in found.error.item()
