"""Other libraries' simulators and a real training run's checkpoints, through Dask into a store."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import simulators
import torch
from foreign_actors import MineralStatistics, MineralStyleActor
from simulators import RAW, Swings, assert_matches_loops, plain_loop

import gradsweep
from gradsweep.tasks.policies import MLP

SUPPORT = Path(simulators.__file__).parent
pytestmark = pytest.mark.filterwarnings("ignore::gradsweep.GradsweepWarning")


@pytest.fixture
def run(two_workers, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(workflow):
        results = gradsweep.run(
            {"compile": False, **workflow}, "store", two_workers, progress=False
        )
        assert (results.status == "done").all(), results.error.values
        return results.load()

    return run


def seeded_mlp(inputs, dtype=torch.float32):
    torch.manual_seed(0)
    return MLP(inputs, 1, [5]).to(dtype)


def test_torchrls_pendulum_equals_the_loop(run):
    pytest.importorskip("torchrl")
    from torchrl_pendulum import RecordedPendulum, pendulum_loops

    settings = {"trajectories": 8, **RAW}
    policy = {"name": "mlp", "hidden": [5]}
    workflow = {"env": "torchrl.envs:PendulumEnv", "policy": policy, "dtype": "float64"}
    results = run({**workflow, **settings, "sweep": {"horizon": [3, 6]}})
    for horizon in (3, 6):
        env, policy = RecordedPendulum(), seeded_mlp(2, torch.float64)
        gradsweep.analyze(env, policy, horizon=horizon, curvature=[], check=False, **settings)
        loops = pendulum_loops(policy, env.seen[:horizon])
        assert_matches_loops(results.sel(horizon=horizon), loops, tolerance=1e-5)


def test_a_warp_kernel_has_the_loops_gradients_and_the_curvature_of_the_same_physics(run):
    pytest.importorskip("warp")
    from warp_pendulum import TorchPendulums, WarpPendulums

    shutil.copy(SUPPORT / "warp_pendulum.py", "kernels.py")
    settings = {"horizon": 12, "trajectories": 64, "direction": "pathwise", **RAW}
    workflow = {"env": "kernels.py:WarpPendulums", "policy": {"name": "mlp", "hidden": [5]}}
    results = run({**workflow, **settings, "sweep": {"env.gravity": [2, 5]}})

    for gravity in (2, 5):
        cell, twin = results.sel(env_gravity=gravity), TorchPendulums(64, gravity)
        exact = gradsweep.analyze(
            twin, seeded_mlp(2), curvature="pathwise", check=False, **settings
        )
        assert cell.curvature.item() == pytest.approx(exact.curvature.item(), rel=0.02)
        assert cell.curvature_method == "finite_difference"
        double_backward = cell.curvature_by_method.sel({"method": "pathwise"}).item()
        assert not np.isclose(double_backward, exact.curvature.item(), rtol=0.1)

        def transition(state, action, t, twin=twin):
            angle, spin = twin.swing(*state[0], action[0, 0])
            return torch.stack([angle, spin])[None], -angle.square(), False, False

        policy, starts = seeded_mlp(2, torch.float64), twin.seen[0][0].double()
        actions = torch.stack([action for _, action in twin.seen[:12]], 1).double()
        loops = [
            plain_loop(policy, starts[[i]], actions[i, :, None], lambda state: state, transition)
            for i in range(8)
        ]
        assert_matches_loops(cell.isel(trajectory=slice(8)), loops, tolerance=1e-4)

    checks = gradsweep.check(WarpPendulums(16), seeded_mlp(2), horizon=12, trajectories=16)
    assert [finding.check for finding in checks if finding.status == "failed"] == [
        "second derivative"
    ]


def test_a_gymnasium_id_is_an_axis(run):
    pytest.importorskip("gymnasium")
    results = run(
        {
            "env": {"name": "gymnasium", "id": "CartPole-v1"},
            "policy": {"name": "categorical", "hidden": [3]},
            "horizon": 16,
            "trajectories": 16,
            "curvature": [],
            "sweep": {"env.id": ["CartPole-v1", "Taxi-v4"]},
        }
    )
    assert -16 < results.loss.sel(env_id="CartPole-v1") < -8
    # A legal move costs 1, and the mask rules out the illegal ones, which cost 10.
    assert results.loss.sel(env_id="Taxi-v4") <= 16


def train(folder, epochs=50, every=10):
    """Backpropagation through time, saving as mineral does. Returns each checkpoint's actor."""
    torch.manual_seed(0)
    env, actor, rms = Swings(32, dtype=torch.float32), MineralStyleActor(4, 2), MineralStatistics(4)
    optimizer, actors = torch.optim.Adam(actor.parameters(), 0.02), {}
    for epoch in range(epochs + 1):
        if epoch % every == 0:
            obs_rms = torch.nn.ModuleDict({"obs": rms}).state_dict()
            saved = {"encoder": {}, "actor": actor.state_dict(), "obs_rms": obs_rms}
            torch.save(saved, folder / f"epoch_{epoch * 2}.pth")
            actors[epoch * 2] = gradsweep.Normalized(MineralStyleActor(4, 2), rms)
            actors[epoch * 2].network.load_state_dict(actor.state_dict())
        observation, loss = env.reset(), 0
        for _ in range(8):
            action = actor(rms.normalize(observation))[2].rsample().tanh()
            observation, reward, _, _ = env.step(action.clone())
            loss = loss - reward.mean()
        rms.running_mean = rms.running_mean.lerp(observation.detach().mean(0).double(), 0.1)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return actors


def test_checkpoints_give_variance_and_curvature_along_training(run, tmp_path):
    shutil.copy(SUPPORT / "simulators.py", "swings.py")
    actors = train(tmp_path)
    settings = {"horizon": 8, "trajectories": 64, "squash": 1}
    results = run(
        {
            "env": "swings.py:Swings",
            "policy": {"name": "mineral", "hidden": [6]},
            **settings,
            "sweep": {"checkpoint": "epoch_*.pth"},
        }
    )
    assert list(results.checkpoint.values) == [f"epoch_{epoch}.pth" for epoch in actors]
    assert results.loss[-1] < results.loss[0] / 3
    variance = results.variance.sel(estimator="pathwise")
    assert variance[-1] < variance[0] / 10
    assert np.isfinite(results.curvature).sum() >= 5
    for index in (0, -1):
        alone = gradsweep.analyze(Swings(64), list(actors.values())[index], **settings)
        np.testing.assert_allclose(variance[index], alone.variance.sel(estimator="pathwise"), 1e-4)
        np.testing.assert_allclose(results.curvature[index], alone.curvature, 1e-2)
