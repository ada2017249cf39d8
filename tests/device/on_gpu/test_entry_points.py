"""Each entry point gives the CPU's numbers, also where torch's default device is the GPU."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from both_devices import assert_same_numbers, perceptron, seeded
from numerics import Springs
from torch import nn

import gradsweep
from gradsweep import envs
from gradsweep.policies import CategoricalMLP
from gradsweep.tasks.environments import action_size, observation_size
from gradsweep.tasks.routing import EdgeNetwork

SMALL = {"horizon": 3, "trajectories": 32}
BARE = SMALL | {"check": False, "curvature": []}


def critic(observation):
    return observation.sin().sum(1)


def analysis(device):
    options = {
        "value": critic,
        "warmup": 1,
        "eigenvalues": 1,
        "trace_probes": 2,
        "action_hessian": True,
        "profile": 3,
    }
    return gradsweep.analyze(Springs(limit=1.5), perceptron(device), **SMALL, **options)


def eager_analysis(device):
    policy = perceptron(device, std="state")
    return gradsweep.analyze(Springs(), policy, **SMALL, backend="eager", keep_gradients=True)


def remedies(device):
    return gradsweep.analyze(Springs(), perceptron(device), **BARE, remedies=True)


class Remembering(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.cell = cell(3, 2)

    def initial_state(self, n):
        zeros = self.cell.bias_hh.new_zeros(n, 2)
        return (zeros, zeros) if isinstance(self.cell, nn.LSTMCell) else zeros

    def forward(self, observation, memory):
        memory = self.cell(observation, memory)
        return memory[0] if isinstance(memory, tuple) else memory, memory


def recurrent(cell):
    def compute(device):
        policy = seeded(lambda: Remembering(cell), device)
        return gradsweep.analyze(Springs(), policy, **BARE | {"trajectories": 4})

    return compute


class Running:
    """A stateful simulator, whose random numbers are the same on any device."""

    num_envs, num_actions = 32, 2

    def __init__(self, device):
        self.device = device
        self.reset()

    def reset(self):
        self.state = torch.tensor(np.random.default_rng(0).normal(size=(32, 3)), device=self.device)
        return self.state

    def step(self, action):
        self.state, reward, done = Springs().transition(self.state, action)
        return self.state, reward, done, {}

    def get_state(self):
        return self.state

    def set_state(self, state):
        self.state = state


def stateful(device):
    return gradsweep.analyze(Running(device), perceptron(device), **SMALL)


def window(device, replayed=False):
    env, policy = Running(device), perceptron(device)

    def step(action):
        observation, reward, done, _ = env.step(action)
        return observation, reward, done, critic(observation)

    window = gradsweep.Window(policy, **{"env": env, "step": step} if replayed else {})
    observation = env.reset()
    for noise in torch.tensor(np.random.default_rng(1).normal(size=(3, 32, 2)), device=device):
        observation, *outcome = step(window.sample(observation, noise=noise))
        window.record(*outcome)
    result = window.backward("hybrid")
    filled = torch.cat([x.grad.flatten() for x in policy.parameters()])
    assert filled.device.type == device
    np.testing.assert_allclose(filled.cpu(), result.gradient.sel(estimator="hybrid"))
    return result


def replayed_window(device):
    return window(device, replayed=True)


class Clipped(Springs):
    def transition(self, state, action):
        return gradsweep.clip_gradients(super().transition, 5.0)(state, action)


def hand_written_backward(device):
    options = {"curvature": ["pathwise"]}
    return gradsweep.analyze(Clipped(), perceptron(device), **BARE | options)


def gymnasium(device):
    library = pytest.importorskip("gymnasium")
    env = library.make_vec("Pendulum-v1", 4, vectorization_mode="sync")
    return gradsweep.analyze(env, perceptron(device, 3, 1), **BARE | {"trajectories": 4})


def training(device):
    policy = perceptron(device)
    history = gradsweep.train(Springs(), policy, iterations=2, **SMALL, check=False)
    return history.assign(weights=("weight", policy.layers[0].weight.detach().cpu().flatten()))


def routing(device):
    policy = seeded(lambda: EdgeNetwork(4), device)
    return gradsweep.analyze(envs.Routing(cities=5), policy, trajectories=8)


COMPUTATIONS = {
    x.__name__: x
    for x in (
        *(analysis, eager_analysis, remedies, stateful, window, replayed_window, training),
        *(hand_written_backward, gymnasium, routing),
    )
} | {"gru": recurrent(nn.GRUCell), "lstm": recurrent(nn.LSTMCell)}


@pytest.mark.parametrize("name", COMPUTATIONS)
def test_the_numbers_are_the_cpus(name):
    expected, found = COMPUTATIONS[name]("cpu"), COMPUTATIONS[name]("cuda")
    assert np.isfinite(found.loss).all()
    assert_same_numbers(found, expected)
    assert (expected.device_name == "cpu").all()
    assert (found.device_name == f"cuda: {torch.cuda.get_device_name()}").all()
    assert (found.warnings == expected.warnings).all()
    with torch.device("cuda"):
        assert_same_numbers(COMPUTATIONS[name]("cuda"), expected)


class Halved(Springs):
    """Its derivative in the action is half of the true one."""

    def transition(self, state, action):
        return super().transition(state, (action + action.detach()) / 2)


class Rooted(Springs):
    """Its derivative is NaN wherever the first action is negative."""

    def transition(self, state, action):
        state, reward, done = super().transition(state, action)
        return state, reward + torch.where(action[:, 0] > 0, action[:, 0].sqrt(), 0.0), done


class Stepped(Springs):
    def transition(self, state, action):
        state, reward, done = super().transition(state, action)
        return state, reward + 5.0 * (action[:, 0] > 0), done


@pytest.mark.parametrize(("env", "passes"), [(Springs(), True), (Halved(), False)])
@pytest.mark.parametrize("default", [nullcontext(), torch.device("cuda")], ids=["cpu", "cuda"])
def test_check(env, passes, default):
    with default:
        assert gradsweep.check(env, perceptron("cuda"), **SMALL).passed == passes


@pytest.mark.parametrize(
    ("env", "cause"), [(Halved(), "wrong_derivative"), (Rooted(), "nonfinite"), (Stepped(), "jump")]
)
def test_diagnose(env, cause):
    def findings(device):
        diagnosis = gradsweep.diagnose(env, perceptron(device), **SMALL)
        return [(x.cause, x.step, x.source) for x in diagnosis.findings], diagnosis.data

    (expected, numbers), (found, data) = findings("cpu"), findings("cuda")
    assert found == expected
    assert found[0][0] in (cause, "cut")
    assert_same_numbers(data, numbers)
    with torch.device("cuda"):
        assert findings("cuda")[0] == expected


@pytest.mark.parametrize("name", sorted({*envs.__all__} - {"Routing", "Balance", "Cheetah"}))
def test_each_built_in_simulator(name):
    def loss(device):
        env = getattr(envs, name)()
        policy = perceptron(device, observation_size(env), action_size(env))
        quick = {"horizon": 1, "trajectories": 2, "backend": "eager", "estimators": ["pathwise"]}
        return gradsweep.analyze(env, policy, **BARE | quick)

    expected = loss("cpu")
    assert_same_numbers(loss("cuda"), expected)
    with torch.device("cuda"):
        assert_same_numbers(loss("cuda"), expected)
        assert_same_numbers(loss("cpu"), expected)


def test_discrete_actions():
    """They are drawn on the device, so the two estimates agree only within their errors."""

    def analyzed(device):
        env = envs.Balance()
        policy = seeded(lambda: CategoricalMLP(observation_size(env), 2, hidden=[]), device)
        return gradsweep.analyze(env, policy, **BARE | {"horizon": 16, "trajectories": 256})

    expected = analyzed("cpu")
    with torch.device("cuda"):
        found = analyzed("cuda")
    gap = (found.gradient - expected.gradient).sel(estimator="score")
    assert (gap**2).sum() < 20 * expected.variance.sel(estimator="score") / 256
