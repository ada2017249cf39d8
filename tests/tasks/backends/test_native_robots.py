"""Whole robots in generated code, against their own code under autograd."""

import gc
import weakref

import pytest
import torch
from numerics import DEVICE, analyze
from recordings import assert_same
from torch import nn

from gradsweep.envs import Ant, Cheetah, PlanarHopper
from gradsweep.policies import MLP
from gradsweep.tasks.backends.native import tape
from gradsweep.tasks.compiler.native import kernel

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="runs on a CPU")
SETTINGS = {"trajectories": 20, "horizon": 8, "keep_gradients": True, "curvature": ["pathwise"]}


def policy_for(env):
    torch.manual_seed(0)
    return MLP(env.observe(env.init(2, torch.Generator())).shape[1], env.action_size, hidden=[8])


@pytest.mark.parametrize(
    "robot", [PlanarHopper, *(pytest.param(x, marks=pytest.mark.slow) for x in (Cheetah, Ant))]
)
def test_gradients_and_curvature_are_eagers(robot):
    # Long enough to land.
    env, settings = (
        robot(substeps=4, timestep=1 / 120),
        SETTINGS | {"horizon": 16 if robot is PlanarHopper else 32},
    )
    native, eager = (
        analyze(env, policy_for(env), backend=x, **settings) for x in ("native", "eager")
    )
    assert (native.backend, native.backend_note) == ("native", "")
    assert_same(native, eager, 1e-9, "")


def test_a_pass_frees_its_tensors_without_the_collector(monkeypatch):
    """A training makes thousands of passes between two full collections."""
    held, fallback = [], kernel._fallback

    def watched(own, tensors, errors):
        held.append(weakref.ref(tensors["x0"]))
        return fallback(own, tensors, errors)

    monkeypatch.setattr(kernel, "_fallback", watched)
    env = PlanarHopper(substeps=4, timestep=1 / 120)
    settings = SETTINGS | {"backend": "native", "curvature": [], "estimators": ["pathwise"]}
    gc.disable()
    try:
        analyze(env, policy_for(env), **settings)
        assert held
        assert not any(x() is not None for x in held)
    finally:
        gc.enable()


class Chain:
    """Three masses, whose mass matrix is singular once the first has passed `wall`."""

    action_size = 3

    def __init__(self, wall=100.0, stiffness=3.0):
        self.wall, self.stiffness = wall, stiffness
        self.links = torch.ones(3, 3, dtype=torch.float64).tril()

    def init(self, n, generator):
        return torch.randn(n, 6, generator=generator, dtype=torch.float64)

    def observe(self, state):
        return state

    def transition(self, state, action):
        q, v = state.split(3, 1)
        for _ in range(6):
            jacobian = self.links * (q[:, None].cos() + 2) * (q[:, :1, None] < self.wall)
            v = v + 0.01 * torch.linalg.solve(jacobian.mT @ jacobian, action - self.stiffness * q)
            q = q + 0.01 * v
        return torch.cat([q, v], 1), -q.square().sum(1), torch.zeros(len(q), dtype=torch.bool)


@pytest.mark.parametrize("room", [0, tape.MOST_ACTIVATIONS])
def test_substeps_are_kept_or_computed_again(room, monkeypatch):
    monkeypatch.setattr(tape, "MOST_ACTIVATIONS", room)
    settings = SETTINGS | {"value": lambda x: x[:, 0] ** 2, "check": False}
    native, eager = (
        analyze(Chain(), policy_for(Chain()), backend=x, **settings) for x in ("native", "eager")
    )
    assert (native.backend, native.backend_note) == ("native", "")
    assert_same(native, eager, 1e-9, "")


def test_a_singular_matrix_in_a_later_block_raises_the_error_of_torch():
    env, settings = Chain(wall=2.8), SETTINGS | {"horizon": 2, "block": 8, "curvature": []}
    settings["backend"] = "native"
    assert analyze(env, policy_for(env), **settings | {"trajectories": 8}).backend == "native"
    with pytest.raises(torch.linalg.LinAlgError, match="singular"):
        analyze(env, policy_for(env), **settings | {"trajectories": 2048})


def test_other_numbers_and_a_trained_critic_need_no_other_kernels(monkeypatch):
    critic = nn.Sequential(nn.Linear(6, 4), nn.LayerNorm(4), nn.Tanh(), nn.Linear(4, 1)).double()
    settings = SETTINGS | {"value": critic, "curvature": []}
    analyze(Chain(), policy_for(Chain()), backend="native", **settings)
    monkeypatch.setattr(kernel, "library", None)
    for weight in critic.parameters():
        nn.init.normal_(weight)
    env = Chain(stiffness=1.0)
    native, eager = (
        analyze(env, policy_for(env), backend=x, **settings) for x in ("native", "eager")
    )
    assert native.backend == "native"
    torch.testing.assert_close(native.pathwise_gradients.values, eager.pathwise_gradients.values)
