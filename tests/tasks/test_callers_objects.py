"""After any call, also one that raises, the caller's objects and generators are as they were."""

import contextlib
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
from numerics import DEVICE, Springs, analyze, assert_equals_loop, perceptron
from odd_policies import Built, two_layers
from torch import nn

import gradsweep

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm", "ignore::UserWarning")


def layer_used_twice():
    layer = nn.Linear(3, 3)
    return nn.Sequential(layer, nn.Tanh(), layer, nn.Linear(3, 2))


def shared_trunk():
    trunk = nn.Linear(3, 4)
    actor, critic = (nn.Sequential(trunk, nn.Tanh(), nn.Linear(4, n)) for n in (2, 1))
    return Built(lambda m, x: m.actor(x), actor=actor, critic=critic)


def bookkeeping(m, x):
    m.last_input, m.calls = x, m.calls + 1
    m.seen += 1
    m.tally[0] += 1
    return m.b(m.a(x))


POLICIES = {
    "layer used twice": layer_used_twice,
    "shared trunk": shared_trunk,
    "hook that rebinds": lambda: nn.utils.weight_norm(nn.Linear(3, 2)),
    "bookkeeping": lambda: two_layers(bookkeeping, calls=0, seen=torch.zeros(1), tally=np.zeros(1)),
}


def snapshot(*modules):
    def mark(x):
        if isinstance(x, torch.Tensor):
            return id(x), x.tolist(), x.requires_grad, x.is_leaf and x.grad, dict(vars(x))
        return x.tolist() if isinstance(x, np.ndarray) else x if isinstance(x, int) else id(x)

    parts = [part for module in modules for part in module.modules()]
    tables = [{**vars(part), **part._parameters, **part._buffers} for part in parts]
    flags = torch.is_grad_enabled(), torch.get_default_dtype(), torch.get_num_threads()
    generators = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()
    marks = [{name: mark(x) for name, x in table.items()} for table in tables]
    return marks, flags, generators, random.getstate()


class Failing(Springs):
    def __init__(self, calls):
        super().__init__()
        self.calls = calls

    def transition(self, state, action):
        self.calls -= 1
        if self.calls == 0:
            raise KeyboardInterrupt
        return super().transition(state + 0 * torch.rand(()) * random.random(), action)


@pytest.mark.parametrize("name", POLICIES)
def test_the_policy_equals_the_loop_and_keeps_its_parameters(name):
    policy = POLICIES[name]().to(DEVICE, torch.float64)
    parameters = list(policy.parameters())
    assert_equals_loop(Springs(), policy)
    assert list(map(id, policy.parameters())) == list(map(id, parameters))


# The first rollout, the curvature's, and one of the finite differences.
@pytest.mark.parametrize("calls", [2, 7, 12, -1])
@pytest.mark.parametrize("name", POLICIES)
def test_the_policy_and_the_critic_are_as_they_were(name, calls):
    policy = POLICIES[name]().to(DEVICE, torch.float64)
    critic = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 1)).to(DEVICE, torch.float64)
    before = snapshot(policy, critic)
    with pytest.raises(KeyboardInterrupt) if calls > 0 else contextlib.nullcontext():
        analyze(Failing(calls), policy, value=lambda x: critic(x), horizon=4, trajectories=8)
    assert snapshot(policy, critic) == before


@pytest.mark.parametrize("call", [gradsweep.analyze, gradsweep.check])
def test_a_recorded_analysis_and_the_checks_leave_them_too(call):
    policy = shared_trunk().to(DEVICE, torch.float64)
    critic = nn.Sequential(nn.BatchNorm1d(3), policy.critic).to(DEVICE, torch.float64)
    before = snapshot(policy, critic)
    call(Springs(), policy, value=critic.forward, horizon=4, trajectories=8)
    assert snapshot(policy, critic) == before


def test_a_policy_that_fails_in_the_replay_keeps_its_parameters():
    def fails_later(m, x):
        return m.net(x) if len(x) == 8 else {}["planted"]

    policy = Built(fails_later, net=layer_used_twice()).to(DEVICE, torch.float64)
    before = snapshot(policy)
    with pytest.raises(KeyError, match="planted"):
        analyze(Springs(), policy, horizon=4, trajectories=8)
    assert snapshot(policy) == before


class Noisy(Springs):
    def transition(self, state, action):
        push = torch.randn_like(state) + np.random.rand() + random.random()
        return super().transition(state + 0.1 * push, action)


@pytest.mark.parametrize("env", [Noisy(), Springs()])
def test_threads_that_share_a_policy_get_the_numbers_that_they_get_in_turn(env, request):
    policy = perceptron().to(DEVICE)

    def run(seed):
        return gradsweep.analyze(env, policy, horizon=5, trajectories=16, block=8, seed=seed)

    in_turn = list(map(run, range(4)))
    interval = sys.getswitchinterval()
    request.addfinalizer(lambda: sys.setswitchinterval(interval))
    sys.setswitchinterval(1e-4)
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(run, range(4)))
    assert all(a.identical(b) for a, b in zip(in_turn, together, strict=True))


def test_a_policy_on_apples_gpu_is_refused():
    policy = perceptron()
    elsewhere = mock.patch.object(nn.Parameter, "device", torch.device("mps"), create=True)
    with elsewhere, pytest.raises(ValueError, match=r"'mps'.*policy\.cpu"):
        gradsweep.analyze(Springs(), policy)
