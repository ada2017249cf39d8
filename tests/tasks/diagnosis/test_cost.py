import psutil
import torch

import gradsweep
from gradsweep.envs import Pendulum
from gradsweep.policies import Linear
from gradsweep.tasks.diagnosis.checks import cost


class Greedy(Pendulum):
    """Its graph keeps 40 MB a step for 16 trajectories."""

    steps = 0

    def transition(self, state, action):
        Greedy.steps += 1
        if action.grad_fn is not None:
            action.grad_fn.metadata["ballast"] = torch.ones(len(action), 640_000)
        return super().transition(state, action)


def test_a_block_too_large_for_memory_fails_without_being_run(monkeypatch):
    room = psutil.Process().memory_info().rss + 2**28
    monkeypatch.setattr(cost, "_available", lambda device: room)
    settings = {"horizon": 10_000, "trajectories": 16, "curvature": []}
    checks = gradsweep.check(Greedy(), Linear(3, 1), **settings)
    assert checks["memory"].status == "failed"
    assert "`horizon`" in checks["memory"].remedy
    assert 0.5 < checks.memory / (10_000 * 16 * 640_000 * 4) < 8
    assert Greedy.steps < 200


def test_projections_scale_with_steps_and_blocks(monkeypatch):
    """On a machine that takes 1 ms and 1 kB for each step of each trajectory."""
    sizes = []

    def measure(job, device):
        work = job()
        return work / 1000, 1e6 + 1000 * work

    def analyse(settings):
        sizes.append(settings.trajectories * settings.horizon)
        return sizes[-1]

    monkeypatch.setattr(cost, "_measure", measure)
    settings = cost.Settings(horizon=500, trajectories=1024)
    projected = cost.project(cost.Problem(Pendulum(), Linear(3, 1), settings), analyse)
    assert max(sizes) == 256 * 16
    torch.testing.assert_close(
        (projected.seconds, projected.memory), (1024 * 500 / 1000, 1e6 + 1000 * 256 * 500.0)
    )
