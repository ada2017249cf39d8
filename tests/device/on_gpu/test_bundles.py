"""A GPU runs many blocks as one batch, and gives the numbers that a CPU gets block by block."""

import sys

import numpy as np
import pytest
import torch
from both_devices import assert_same_numbers, perceptron, seeded
from numerics import Springs
from torch import nn

import gradsweep

# Four full blocks and a short one.
BLOCKS = {"horizon": 3, "trajectories": 70, "block": 16, "check": False}


class Noting(Springs):
    """Notes how many trajectories it runs at once, where no fingerprint looks."""

    def transition(self, state, action):
        print(len(action))
        return super().transition(state, action)


def batch_sizes(capsys):
    return set(map(int, capsys.readouterr().out.split()))


def critic(observation):
    return observation.sin().sum(1)


CASES = {
    "default": {},
    "eager": {"backend": "eager", "keep_gradients": True, "clip": 2.0},
    "critic": {"value": critic, "warmup": 1, "estimators": ["adaptive", "ivw_h", "gae(0.8)"]},
    "remedies": {"remedies": True, "curvature": [], "baseline": "zero_noise"},
    "no search": {"curvature": ["score", "pathwise"], "estimators": ["adaptive", "score_cv"]},
    "growing": {"max_trajectories": 280, "curvature": [], "estimators": ["score", "ivw", "aobg"]},
}


@pytest.mark.parametrize("case", CASES)
def test_the_numbers_are_those_of_single_blocks(case, capsys):
    def analyzed(device):
        policy = perceptron(device, std="state")
        return gradsweep.analyze(Noting(limit=1.5), policy, **BLOCKS | CASES[case])

    expected = analyzed("cpu")
    assert max(batch_sizes(capsys)) == 16
    found = analyzed("cuda")
    assert max(batch_sizes(capsys)) == 64
    assert_same_numbers(found, expected)
    # The pilot warms its bundle up once more, in two parts.
    again = 64 * CASES[case].get("warmup", 0)
    assert found.simulator_steps == expected.simulator_steps + again
    assert found.verdict == expected.verdict


class LearnedMemory(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.layer = nn.Parameter(torch.ones(2)), nn.Linear(5, 2)

    def initial_state(self, n):
        return self.first.expand(n, 2)

    def forward(self, observation, memory):
        memory = self.layer(torch.cat([observation, memory], 1)).tanh()
        return memory, memory


class Overflowing(Springs):
    def transition(self, state, action):
        state, reward, done = super().transition(state, action)
        return state, reward + torch.where(state[:, 1] < 2, (2 - state[:, 1]).sqrt(), 0.0), done


class KeepsItsWind(Springs):
    def init(self, n, generator):
        self.wind = torch.rand((), generator=generator).item()
        return super().init(n, generator)

    def transition(self, state, action):
        return super().transition(state + self.wind, action)


class KeepsItsSize(Springs):
    def init(self, n, generator):
        self.size = n
        return super().init(n, generator)

    def transition(self, state, action):
        return super().transition(state, action.view(self.size, 2))


class SharesItsWind(Springs):
    def init(self, n, generator):
        return super().init(n, generator), torch.rand((), generator=generator)

    def observe(self, state):
        return state[0]

    def transition(self, state, action):
        moved, reward, done = super().transition(state[0] + state[1], action)
        return (moved, state[1]), reward, done


class Gusty(Springs):
    def transition(self, state, action):
        gust = torch.from_numpy(np.random.normal(size=state.shape)).to(state)
        return super().transition(state + gust, action)


class Flocking(Springs):
    def transition(self, state, action):
        return super().transition(state - state.mean(0), action)


class CentredScore(gradsweep.Estimator):
    name, needs_pathwise = "centred", False

    def cotangent(self, batch):
        return tuple(x - x.mean(0) for x in batch.score)


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        *((x, {}) for x in (Overflowing, KeepsItsWind, KeepsItsSize, SharesItsWind, Gusty)),
        (Flocking, {"check": True}),
        (Springs, {"estimators": [CentredScore()], "direction": "score"}),
    ],
)
def test_whatever_belongs_to_a_block_stays_with_it(env, settings):
    settings = BLOCKS | {"curvature": []} | settings
    found, expected = (gradsweep.analyze(env(), perceptron(x), **settings) for x in ("cuda", "cpu"))
    assert_same_numbers(found, expected)


def test_a_first_memory_moves_with_each_distance():
    found, expected = (
        gradsweep.analyze(Springs(), seeded(LearnedMemory, x), **BLOCKS) for x in ("cuda", "cpu")
    )
    assert_same_numbers(found, expected)


class Cramped(Noting):
    def transition(self, state, action):
        if len(action) > 40:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return super().transition(state, action)


@pytest.mark.parametrize("backend", ["eager", "recorded"])
def test_a_bundle_is_halved_until_it_fits(backend, capsys):
    found, expected = (
        gradsweep.analyze(Cramped(), perceptron(x), **BLOCKS, backend=backend)
        for x in ("cuda", "cpu")
    )
    assert max(batch_sizes(capsys)) == 32
    assert_same_numbers(found, expected)


@pytest.mark.skipif("second_device.install" not in sys.modules, reason="only the stand-in counts")
def test_the_default_analysis_of_a_large_batch_needs_few_launches_and_waits():
    def analyzed(device):
        policy = seeded(lambda: gradsweep.policies.MLP(3, 1, hidden=[16]), device)
        return gradsweep.analyze(gradsweep.envs.Hopper(), policy, trajectories=4096)

    with sys.modules["second_device.install"].counting() as counts:
        found = analyzed("cuda")
    assert found.backend == "recorded"
    assert_same_numbers(found, analyzed("cpu"))
    assert counts.operations < 70_000
    assert counts.waits < 150
