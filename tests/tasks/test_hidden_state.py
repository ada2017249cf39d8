"""The loop's numbers, wherever a simulator hides its state and however weights are tied."""

from contextlib import ExitStack
from unittest import mock

import numpy as np
import pytest
import torch
from hidden_state import CLOCKS, EFFECTS, Hidden, batch_loop
from hypothesis import given, settings
from hypothesis import strategies as st
from numerics import DEVICE, Springs, analyze, assert_equals_loop, perceptron
from torch import nn

import gradsweep
from gradsweep.tasks.backends.recording import recorder
from gradsweep.tasks.compiler import kernel
from gradsweep.tasks.per_sample import replay
from gradsweep.tasks.spec.errors import UnsupportedError

PLAIN = {"baseline": "none", "reward_to_go": False, "estimators": ["score", "pathwise"]}
KEPT = ("trajectory_loss", "score_gradients", "pathwise_gradients")


def assert_equals_batch_loop(make_env, policy, backend="auto", **shape):
    shape = {"horizon": 8, "trajectories": 8, "block": 4} | shape
    policy = policy.to(DEVICE, torch.float64)
    before = list(policy.named_parameters(remove_duplicate=False))
    result = analyze(make_env(), policy, keep_gradients=True, backend=backend, **PLAIN, **shape)
    after = list(policy.named_parameters(remove_duplicate=False))
    assert [(name, id(p)) for name, p in after] == [(name, id(p)) for name, p in before]
    for name, values in zip(KEPT, batch_loop(make_env(), policy, **shape), strict=True):
        np.testing.assert_allclose(result[name], values, rtol=1e-9, atol=1e-9, err_msg=name)


@pytest.mark.parametrize("effect", ["push", "gradient only"])
@pytest.mark.parametrize("clock", CLOCKS)
def test_a_hidden_clock_that_fires_at_the_last_steps(clock, effect):
    assert_equals_batch_loop(lambda: Hidden(clock, effect, due=7, resets=True), perceptron())


@pytest.mark.parametrize("clock", sorted(CLOCKS.keys() - {"trusted module"}))
def test_a_clock_that_never_resets_and_fires_in_a_later_block(clock):
    assert_equals_batch_loop(lambda: Hidden(clock, "push", due=13, resets=False), perceptron())


@st.composite
def tied_policies(draw):
    """A few layers, used several times in nested containers, some sharing only a weight."""
    torch.manual_seed(draw(st.integers(0, 9)))
    layers = [nn.Linear(3, 3) for _ in range(3)]
    if draw(st.booleans()):
        layers[1].weight = layers[0].weight
    layers.append(nn.Sequential(layers[2], nn.LayerNorm(3)))
    nests = st.recursive(
        st.sampled_from(layers),
        lambda inner: st.lists(inner, min_size=1, max_size=3).map(
            lambda parts: nn.Sequential(*parts, nn.Tanh())
        ),
        max_leaves=5,
    )
    return nn.Sequential(draw(nests), draw(nests), nn.Linear(3, 2))


DECLINE = mock.Mock(side_effect=UnsupportedError("turned off"))
ROUTES = {
    "auto": [],
    "recorded": [],
    "inductor": [(kernel, "compiled", lambda module, _: module)],
    "eager": [],
    "eager, one by one": [(replay.Replay, "_together", DECLINE)],
}


@pytest.mark.parametrize("route", ROUTES)
@settings(max_examples=10, derandomize=True, deadline=None, database=None)
@given(
    clock=st.none() | st.sampled_from(sorted(CLOCKS)),
    effect=st.sampled_from(sorted(EFFECTS)),
    horizon=st.integers(2, 9),
    early=st.integers(0, 8),
    policy=tied_policies(),
)
def test_any_hidden_state_and_any_tying_on_every_route(
    route, clock, effect, horizon, early, policy
):
    def make_env():
        return Hidden(clock, effect, max(horizon - early, 1), True) if clock else Springs()

    with ExitStack() as patches:
        for patch in ROUTES[route]:
            patches.enter_context(mock.patch.object(*patch))
        assert_equals_batch_loop(make_env, policy, route.partition(",")[0], horizon=horizon)


def test_a_verified_simulator_is_verified_again_only_once_it_has_changed():
    env, policy = Springs(rate=0.123), perceptron()
    with mock.patch.object(recorder, "verify", wraps=recorder.verify) as verify:
        for rate, count in [(0.123, 1), (0.123, 1), (0.124, 2)]:
            env.rate = rate
            nn.init.normal_(policy[0].bias)
            analyze(env, policy, horizon=5, trajectories=8, block=4)
            assert verify.call_count == count


def potential(position):
    return position.cos().prod(1).sum()


class Forces(Springs):
    def transition(self, state, action):
        state.requires_grad_()
        (slope,) = torch.autograd.grad(potential(state), state, create_graph=True)
        return super().transition(state - 0.1 * slope, action)


class SensedForces(Springs):
    def observe(self, state):
        position = state.clone().requires_grad_()
        return torch.autograd.grad(potential(position), position, create_graph=True)[0]


@pytest.mark.parametrize("env", [Forces(), SensedForces()])
def test_forces_by_autograd_equal_the_loop(env):
    assert_equals_loop(env, perceptron())
    result = analyze(env, perceptron(), horizon=4, trajectories=16, warmup=1, check=True, profile=3)
    assert result.curvature_note == "pathwise: finite differences agree"
    assert result.checks == ""


def test_an_entry_that_is_named_like_a_module_or_a_builtin_hides_nothing():
    class Gripper:
        action_size, mock = 1, 0.5

        def init(self, n, generator):
            return {"open": torch.randn(n, 1, generator=generator)}

        def observe(self, state):
            return state["open"]

        def transition(self, state, action):
            gap = state["open"] + self.mock * action
            return {"open": gap}, -gap[:, 0].square(), gap[:, 0] > 99

    own = {"horizon": 2, "trajectories": 8, "curvature": [], "check": False, "backend": "recorded"}
    assert gradsweep.analyze(Gripper(), torch.nn.Linear(1, 1), **own).backend == "recorded"
