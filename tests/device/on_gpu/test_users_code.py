"""Simulators, policies and saved files that were not written with two devices in mind."""

from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from both_devices import assert_same_numbers, perceptron, seeded
from mineral_runs import linear
from numerics import Springs
from torch import nn

import gradsweep

BARE = {"horizon": 2, "trajectories": 8, "check": False, "curvature": []}
GRAVITY = torch.ones(3)


def test_the_device_keeps_cudas_rules():
    x = torch.ones(2, device="cuda")
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(2)
    with pytest.raises(RuntimeError, match="generator"):
        x.normal_(generator=torch.Generator())
    with pytest.raises(TypeError, match="cuda"):
        x.numpy()


def test_the_stand_in_counts_operations_and_waits():
    if torch.cuda.get_device_name() != "stand-in":
        pytest.skip("the GPU is real")
    from second_device.install import counting

    x = torch.ones(2, device="cuda")
    with counting() as counts:
        assert x.exp().log().sum().item() == pytest.approx(2)
    assert (counts.operations, counts.waits) == (3, 1)


class Held(Springs):
    def __init__(self):
        super().__init__()
        self.unused, self.body = torch.ones(2), SimpleNamespace(damping=torch.ones(3))

    def transition(self, state, action):
        return super().transition(self.body.damping * state, action)


class Global(Springs):
    def observe(self, state):
        return state - GRAVITY


class Made(Springs):
    def transition(self, state, action):
        return super().transition(state + torch.zeros(3), action)


@pytest.mark.parametrize("entry", [gradsweep.analyze, gradsweep.diagnose])
@pytest.mark.parametrize(
    ("env", "message"),
    [
        (Held(), r"but `body.damping` is on cpu\. Move that with `.to\(device\)`"),
        (Global(), r"but `GRAVITY` is on cpu\. Move"),
        (Made(), r"at test_users_code.py:\d+\..* Pass `device=`"),
    ],
)
def test_a_tensor_on_the_cpu_is_named(entry, env, message):
    with pytest.raises(RuntimeError, match=message):
        entry(env, perceptron("cuda"), **BARE)


def test_a_critic_on_the_cpu_is_named():
    with pytest.raises(RuntimeError, match=r"the value function .* `0.weight` is on cpu"):
        gradsweep.analyze(
            Springs(), perceptron("cuda"), value=nn.Sequential(nn.Linear(3, 1).double()), **BARE
        )


class OnTheDefaultDevice(Springs):
    """Its constants and draws name no device, as in code written for Genesis."""

    def __init__(self):
        super().__init__()
        self.rest = torch.tensor([0.1, 0.2, 0.3])

    def init(self, n, generator):
        spread = torch.empty(n, 3).uniform_(-1, 1, generator=generator)
        return self.rest + spread * torch.randn(n, 3, generator=generator) + torch.rand_like(spread)

    def transition(self, state, action):
        return super().transition(state + torch.ones(3) * self.rest, action)


def test_a_simulator_may_count_on_the_default_device():
    expected = gradsweep.analyze(OnTheDefaultDevice(), perceptron("cpu"), **BARE)
    torch.set_default_device("cuda")
    try:
        found = gradsweep.analyze(OnTheDefaultDevice(), perceptron("cuda"), **BARE)
    finally:
        torch.set_default_device(None)
    assert_same_numbers(found, expected)


class Heavy(nn.Module):
    """Its distribution draws for itself, so the policy's audit draws too."""

    def __init__(self):
        super().__init__()
        self.mean = nn.Linear(3, 2)

    def forward(self, observation):
        return torch.distributions.Laplace(self.mean(observation), 0.3)


def test_a_distribution_is_audited_on_the_default_device():
    with torch.device("cuda"):
        found = gradsweep.analyze(Springs(), seeded(Heavy, "cuda"), **BARE)
    assert np.isfinite(found.gradient.sel(estimator="score")).all()


def test_the_hessian_tools_on_the_default_device():
    with torch.device("cuda"):
        x = torch.arange(6.0).double().reshape(3, 2)
        found = gradsweep.batch_hessian(lambda x: x.pow(3).sum(1), x)
        torch.testing.assert_close(found, torch.diag_embed(6 * x))
        found = gradsweep.hessian(lambda x: x.pow(3).sum(), x[0])
        torch.testing.assert_close(found, torch.diag(6 * x[0]))


@pytest.mark.parametrize("default", [nullcontext(), torch.device("cuda")], ids=["cpu", "cuda"])
def test_a_trainers_checkpoint(default, tmp_path):
    weights = linear("actor.0", 3, 5) | linear("actor.2", 5, 2) | {"std": torch.full((2,), 0.4)}
    statistics = {"_mean": torch.ones(1, 3), "_var": torch.ones(1, 3), "_std": torch.ones(1, 3)}
    saved = {"model_state_dict": weights, "obs_norm_state_dict": statistics, "iter": 1}
    saved |= {"optimizer_state_dict": {}, "infos": None}
    torch.save(saved, tmp_path / "model_1.pt")

    def compute(device):
        policy = gradsweep.load_agent(tmp_path, activation="tanh").policy
        return gradsweep.analyze(Springs(), policy.to(device, torch.float64), **BARE)

    expected = compute("cpu")
    with default:
        assert_same_numbers(compute("cuda"), expected)
