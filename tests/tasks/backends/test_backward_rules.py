"""Every field of `BackwardRule`, on each kind of graph, against a loop of its definition."""

from dataclasses import replace

import pytest
import torch
from rule_loops import Hiding, Nested, Remembering, critic, loop

from gradsweep import BackwardRule, UnsupportedError
from gradsweep.policies import MLP
from gradsweep.tasks.backends.choice import choose_backends
from gradsweep.tasks.backends.recording.recorder import RecordingCache
from gradsweep.tasks.backends.simulator import Simulator
from gradsweep.tasks.core.problem import Problem
from gradsweep.tasks.core.randomness import Purpose, Stream
from gradsweep.tasks.core.trees import tree_map
from gradsweep.tasks.spec.settings import Settings

ROWS, DISCOUNT = 6, 0.9
RULES = [
    {"decay": 0.7},
    {"truncate": 3},
    {"detach_observation": True},
    {"truncate": 2, "detach_observation": True},
    {"decay": 0.5, "detach_observation": True},
]
NEED_STATE = [{"state_clip": 1.5}, {"decay": 0.8, "state_clip": 1.0}]


class Case:
    def __init__(self, route, recurrent=False, value=critic, horizon=8, dtype=torch.float64):
        torch.manual_seed(1)
        self.policy = (Remembering() if recurrent else MLP(4, 2, [5])).to(dtype)
        hidden = route in ("hidden", "once")
        self.env, self.value = Hiding(ROWS, route == "once") if hidden else Nested(), value
        backend = "eager" if hidden else route
        settings = Settings(horizon=horizon, trajectories=ROWS, discount=DISCOUNT, backend=backend)
        problem = Problem(self.env, self.policy, settings, value)
        self.simulator = Simulator(problem, choose_backends(problem, RecordingCache()))
        self.key = problem.key(0, Purpose.GRADIENT)

    def vjp(self, rule, rollout=None):
        rollout, adjoint = self.simulator.vjp(self.key, rule, rollout)
        assert not self.simulator.usage.notes
        return rollout, adjoint

    def closing(self, trajectories):
        seen = trajectories.observations.clone().requires_grad_()
        values = critic(seen.flatten(0, 1)).view(seen.shape[:2])
        weights = -(DISCOUNT ** torch.arange(seen.shape[1], dtype=torch.float64))
        return torch.autograd.grad((values * weights * trajectories.alive).sum(), seen)[0]

    def loops(self, trajectories, **rule):
        generator = torch.Generator().manual_seed(self.key.integer(Stream.START))
        states = Nested().init(ROWS, generator)
        for row, noise in enumerate(trajectories.noise):
            state = tree_map(lambda x, row=row: x[row : row + 1], states)
            policy = self.policy.double()
            yield loop(policy, state, noise.double(), value=self.value, discount=DISCOUNT, **rule)

    def assert_follows(self, rollout, adjoint, tolerance=1e-11, **rule):
        for row, (loss, outputs, _) in enumerate(self.loops(rollout.trajectories(), **rule)):
            for k, found in enumerate(adjoint.cotangent):
                wanted = torch.autograd.grad(loss, [x[k] for x in outputs], retain_graph=True)
                own = found[row, : len(wanted)].double()
                torch.testing.assert_close(own, torch.cat(wanted), rtol=0, atol=tolerance)


@pytest.mark.parametrize("recurrent", [False, True])
@pytest.mark.parametrize("route", ["eager", "recorded", "native", "hidden", "once"])
def test_each_rule_equals_its_definition(route, recurrent):
    case = Case(route, recurrent)
    rollout, _ = case.vjp(BackwardRule())
    trajectories = rollout.trajectories()
    assert 0 < trajectories.alive[:, -1].sum() < ROWS
    for fields in RULES + NEED_STATE * (route in ("eager", "recorded", "native")):
        closing = case.closing(trajectories) if "truncate" in fields else ()
        rollout, adjoint = case.vjp(BackwardRule(**fields, closing=closing), rollout)
        case.assert_follows(rollout, adjoint, **fields)


@pytest.mark.parametrize("route", ["eager", "recorded", "native", "once"])
def test_truncation_without_a_value(route):
    case = Case(route, value=None)
    case.assert_follows(*case.vjp(BackwardRule(truncate=3)), truncate=3)


@pytest.mark.parametrize("route", ["eager", "recorded", "native"])
def test_states_are_recorded_before_the_change(route):
    case = Case(route, recurrent=True)
    rollout, adjoint = case.vjp(BackwardRule(decay=0.6, record_norms=True))
    found = torch.cat([*adjoint.states["body"], adjoint.states["goal"][..., None]], 2)
    assert not adjoint.states["age"].any()
    for row, (loss, _, states) in enumerate(case.loops(rollout.trajectories(), decay=0.6)):
        wanted = torch.cat(torch.autograd.grad(loss, states))
        torch.testing.assert_close(found[row, : len(wanted)], wanted)
        assert not found[row, len(wanted) :].any()


def test_a_hidden_state_records_what_the_policy_sends_to_its_observation():
    case = Case("once")
    rollout, adjoint = case.vjp(BackwardRule(record_norms=True))
    case.assert_follows(rollout, adjoint)
    trajectories = rollout.trajectories()
    seen = trajectories.observations.flatten(0, 1).requires_grad_()
    cotangent = trajectories.masked(adjoint.cotangent)[0].flatten(0, 1)
    (wanted,) = torch.autograd.grad(case.policy(seen), seen, cotangent)
    torch.testing.assert_close(adjoint.states.flatten(0, 1), wanted)


def test_a_mix_combines_with_a_rule_on_the_state():
    found = []
    for case in (Case("eager"), Case("recorded"), Case("native")):
        mix = BackwardRule(mix=case.vjp(BackwardRule())[0].trajectories().score)
        found.append(case.vjp(replace(mix, decay=0.5))[1].cotangent)
        assert not torch.allclose(found[-1][0], case.vjp(mix)[1].cotangent[0])
    torch.testing.assert_close(found[1:], found[:1] * 2)


def test_a_small_rate_does_not_underflow_on_a_hidden_state():
    case = Case("hidden", dtype=torch.float32)
    case.assert_follows(*case.vjp(BackwardRule(decay=1e-8)), tolerance=1e-4, decay=1e-8)
    with pytest.raises(UnsupportedError, match=r"use a rate of at least 0\.01"):
        Case("once").vjp(BackwardRule(decay=1e-8))


def test_a_hidden_state_is_simulated_again_only_if_its_graph_is_spent():
    for route, resets in (("hidden", 1), ("once", 3)):
        case, rollout = Case(route), None
        for rule in (BackwardRule(), BackwardRule(decay=0.5), BackwardRule(truncate=2)):
            rollout, _ = case.vjp(rule, rollout)
        with pytest.raises(UnsupportedError, match="hides its state"):
            case.vjp(BackwardRule(state_clip=1.0), rollout)
        assert case.env.resets == resets


def test_a_later_rollout_ends_the_use_of_a_stateful_graph():
    case = Case("hidden")
    rollout, _ = case.vjp(BackwardRule())
    case.simulator.rollout(case.key)
    assert case.vjp(BackwardRule(), rollout)[0] is not rollout
