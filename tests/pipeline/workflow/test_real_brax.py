"""Parameters and folders that Brax itself wrote. Run with 0.14.2."""

import shutil
from functools import partial

import numpy as np
import pytest
import torch
from sweeps import run, save

import gradsweep
from gradsweep.pipeline.execution.worker.build import Builder
from gradsweep.pipeline.workflow.load import load_workflow

pytest.importorskip("brax")
import jax
from brax.io import model
from brax.training.acme import running_statistics
from brax.training.agents.ppo import checkpoint, networks

X = np.linspace(-1, 2, 12, dtype=np.float32).reshape(4, 3) ** 2
BY_STATE = {"distribution_type": "normal", "state_dependent_std": True}
FROM_A_FILE = {"agent": "ppo", "normalize_observations": True}
SMALL = {"horizon": 2, "trajectories": 8, "curvature": [], "check": False, "backend": "eager"}


def trained(folder=None, step=0, **arguments):
    """The parameters, and Brax's own Normal for `X`."""
    factory = partial(networks.make_ppo_networks, policy_hidden_layer_sizes=(4,), **arguments)
    made = factory(3, 1, preprocess_observations_fn=running_statistics.normalize)
    statistics = running_statistics.update(running_statistics.init_state(X[0]), X)
    params = statistics, made.policy_network.init(jax.random.PRNGKey(step))
    if folder:
        checkpoint.save(folder, step, params, checkpoint.network_config(3, 1, True, factory))
    output = made.policy_network.apply(*params, X)
    return params, made.parametric_action_distribution.create_dist(output)


def assert_gives(policy, normal):
    output = policy(torch.from_numpy(X))
    ours = output if isinstance(output, tuple) else (output.base_dist.loc, output.base_dist.scale)
    np.testing.assert_allclose(torch.stack(ours).detach(), [normal.loc, normal.scale], atol=1e-5)


@pytest.mark.parametrize("kind", ["log", "scalar"])
def test_the_type_of_a_state_dependent_std_is_read_or_asked_for(kind, tmp_path):
    params, normal = trained(tmp_path, 5, noise_std_type=kind, **BY_STATE)
    with pytest.raises(ValueError, match="set `noise_std_type`"):
        gradsweep.load_brax_policy(params, **FROM_A_FILE)
    assert_gives(gradsweep.load_brax_policy(params, noise_std_type=kind, **FROM_A_FILE), normal)
    assert_gives(gradsweep.load_brax_policy(tmp_path / "000000000005"), normal)
    with pytest.raises(ValueError, match="was saved with activation=silu"):
        gradsweep.load_brax_policy(tmp_path / "000000000005", activation="relu")


def test_a_runs_steps_are_an_axis(tmp_path, one_worker):
    trained(tmp_path / "run", 900), trained(tmp_path / "run", 1000)
    study = save(tmp_path, SMALL | {"env": "pendulum", "policy": "brax", "checkpoint": "run"})
    results = run(study, tmp_path / "s.zarr", one_worker)
    assert results.epoch.values.tolist() == [900, 1000]
    policy = gradsweep.load_brax_policy(tmp_path / "run/000000001000")
    alone = gradsweep.analyze(gradsweep.envs.Pendulum(), policy, **SMALL)
    assert results.loss.values[1] == pytest.approx(alone.loss.item())


@pytest.mark.parametrize("path", ["run/000000000007", "params"])
def test_a_worker_without_the_original_reads_what_was_sent(path, tmp_path):
    params, normal = trained(tmp_path / "run", 7)
    model.save_params(tmp_path / "params", params)
    keys = {"env": "pendulum", "policy": {"name": "brax"} | FROM_A_FILE, "checkpoint": path}
    cell = load_workflow(save(tmp_path, keys)).cell(0)
    (tmp_path / "sent").write_bytes(cell.needs.files[0].read())
    shutil.rmtree(tmp_path / "run")
    builder = Builder(cell, lambda file: str(tmp_path / "sent"))
    assert_gives(builder.components(builder.env()).policy, normal)
