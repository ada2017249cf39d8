"""A training with a critic, and `Window.update`, give the CPU's numbers."""

import pytest
import torch
from both_devices import assert_same_numbers, perceptron
from numerics import Springs

import gradsweep

pytestmark = pytest.mark.filterwarnings("ignore::gradsweep.GradsweepWarning")


def with_a_critic(device, backend):
    own = {"critic": {"hidden": [4], "passes": 1}, "episode_length": 4, "backend": backend}
    own |= {"iterations": 3, "horizon": 3, "trajectories": 8, "check": False}
    return gradsweep.train(Springs(limit=1.5), perceptron(device, std="free"), **own)


@pytest.mark.parametrize("backend", ["eager", "recorded"])
def test_a_training_with_a_critic(backend):
    assert_same_numbers(with_a_critic("cuda", backend), with_a_critic("cpu", backend))


def updates(device):
    policy, env, generator = perceptron(device), Springs(), torch.Generator().manual_seed(0)
    window = gradsweep.Window(policy, curvature=[])
    optimizer, state = torch.optim.Adam(policy.parameters()), env.init(8, generator).to(device)
    for _ in range(2):
        state = state.detach()
        for noise in torch.randn(3, 8, 2, generator=generator, device="cpu"):
            state, reward, done = env.transition(
                state, window.sample(env.observe(state), noise=noise)
            )
            window.record(reward, done, next_value=state.sin().sum(1))
        result = window.update(optimizer)
    return result


def test_a_windows_update():
    assert_same_numbers(updates("cuda"), updates("cpu"))
