"""However a simulator is written, a recorded step gives the numbers of its own code."""

import math
from typing import NamedTuple

import pytest
import torch
from numerics import DEVICE, Springs, analyze, perceptron
from odd_policies import POLICIES
from recordings import SMALL, Wrapped, assert_agree
from torch.utils.checkpoint import checkpoint

from gradsweep.tasks import environments
from gradsweep.tasks.policies import MLP

pytestmark = pytest.mark.usefixtures("compilations")


def written(write):
    def change(a):
        copy = torch.stack(a.unbind(1), 1)
        write(copy)
        return copy

    return change


def through_a_potential(a):
    position = a if a.requires_grad else a.detach().requires_grad_()
    with torch.enable_grad():
        return torch.autograd.grad(position.sin().prod(1).sum(), position, create_graph=True)[0]


MASK = torch.tensor([False, True, True, False])
RECORDED = {
    "write through a mask": written(lambda b: b.masked_fill_(b > 0, 0.3)),
    "write through a view": written(lambda b: b.view(-1)[::2].mul_(2)),
    "write past autograd": written(lambda b: b.detach().clamp_(-0.2, 0.2)),
    "straight through": lambda a: a + (a.round() - a).detach(),
    "data": lambda a: a * a.data,
    "ties": lambda a: (a * 0).clamp(min=0) + a.relu().clamp(0, 1),
    "bounds that move": lambda a: a.clamp(-a.flip(1).abs(), a.flip(1).abs()),
    "angles": lambda a: (torch.atan2(a, a.flip(1)) + math.pi) % (2 * math.pi),
    "numbers on the left": lambda a: 1 - a / 3 + 2 / (3 + a * a) + 2**a,
    "fills": lambda a: torch.ones_like(a) * a + torch.where(a > 0, 1.0, -1.0),
    "two precisions": lambda a: (a.float() * 0.5).double() + a * torch.tensor(0.1),
    "orders": lambda a: a.sort(1).values * a.max(1, keepdim=True).values + a.cumprod(1),
    "reductions": lambda a: a.softmax(1) / a.norm(dim=1, keepdim=True),
    "one hot": lambda a: a * torch.nn.functional.one_hot(a.argmax(1), 2),
    "cosine": lambda a: a * torch.cosine_similarity(a, a.exp())[:, None],
    "constant mask": lambda a: torch.cat([a, a.sin()], 1)[:, MASK],
    "einsum": lambda a: torch.einsum("ni,nj->nij", a, a.sin()).sum(2),
    "checkpoint": lambda a: checkpoint(
        lambda x: x.sin() * x, a, use_reentrant=False, preserve_rng_state=False
    ),
}
REFUSED = {
    "outside torch": written(lambda b: setattr(b, "data", b.data.round())),
    "calls grad": through_a_potential,
}


@pytest.mark.parametrize("name", RECORDED | REFUSED)
def test_an_idiom(name):
    env = Wrapped(lambda _, action: (RECORDED | REFUSED)[name](action))
    env.limit = 1.2
    tolerance = 1e-5 if name == "two precisions" else 1e-9
    failure = name if name in REFUSED else ""
    # In torch 2.11 a checkpoint goes through an autograd function of its own.
    if name == "checkpoint" and hasattr(torch.utils.checkpoint, "_NoopSaveInputs"):
        failure = "hand-written backward"
    assert_agree(env, perceptron(), tolerance, failure)


def test_a_step_under_torch_compile_is_recorded_as_it_was_written():
    graphs, env, policy = [], Springs(), perceptron()
    expected = analyze(env, policy, **SMALL)
    env.transition = torch.compile(env.transition, backend=lambda g, _: graphs.append(g) or g)
    assert analyze(env, policy, **SMALL).identical(expected)
    assert not graphs
    env.transition(torch.zeros(2, 3), torch.zeros(2, 2))
    assert graphs


@pytest.mark.parametrize("name", ["Pendulum", "CartPole", "DoublePendulum", "Pushing", "BallWall"])
def test_a_built_in_environment(name):
    env = getattr(environments, name)()
    seen = env.observe(env.init(1, torch.Generator())).shape[1]
    assert_agree(env, MLP(seen, env.action_size, [12]), 1e-8)


class Body(NamedTuple):
    position: torch.Tensor
    steps: torch.Tensor
    clock: torch.Tensor


class Delayed(Springs):
    """An action takes three steps to arrive, so the known zeros take as long to fill up."""

    def init(self, n, generator):
        body = Body(super().init(n, generator), torch.zeros(n).long(), torch.zeros(()))
        return {"body": body, "queue": [torch.zeros(n, 2)] * 3}

    def observe(self, state):
        return state["body"].position + state["body"].clock

    def transition(self, state, action):
        body, queue = state["body"], state["queue"]
        position, reward, done = super().transition(body.position, queue[0])
        state = {
            "body": Body(position, body.steps + 1, body.clock + 0.1),
            "queue": [*queue[1:], action],
        }
        return state, reward, done, body.steps + (position[:, 1] > 0) > 5


@pytest.mark.parametrize("policy", ["plain", "LSTM cell, learned start"])
def test_a_nested_state_with_time_outs_and_a_value_network(policy):
    value = torch.nn.Linear(3, 1).to(DEVICE, torch.float64)
    assert_agree(Delayed(limit=2), POLICIES[policy](), 1e-9, value=value, horizon=8)
