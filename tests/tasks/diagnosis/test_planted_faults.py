"""Each fault fails the check that names it, and no other. Sound simulators fail none."""

import numpy as np
import pytest
import torch
from simulators import Swings, Taped, swing
from torch import nn

import gradsweep
from gradsweep import envs
from gradsweep.envs import Heaviside, Pendulum
from gradsweep.policies import MLP, CategoricalMLP
from gradsweep.tasks.diagnosis.checks import quick_failures
from gradsweep.tasks.environments import action_size, observation_size
from gradsweep.tasks.spec.settings import Settings

SMALL = {"horizon": 8, "trajectories": 16, "block": 16}


def policy_for(env, dtype=torch.float32, **options):
    torch.manual_seed(0)
    return MLP(observation_size(env), action_size(env), [8], **options).to(dtype)


def failures(checks):
    return [finding.check for finding in checks if finding.status == "failed"]


def scaled_backward(x, factor):
    return x.detach() + factor * (x - x.detach())


class UnseededWind(Swings):
    generator = np.random.default_rng(0)

    def step(self, actions):
        return super().step(actions + 0.01 * self.generator.normal())


class WearsOut(Swings):
    wear = 1.0

    def step(self, actions):
        self.wear *= 0.99
        return super().step(self.wear * actions)


class ResetCutsEveryGraph(Swings):
    def reset(self, env_ids=None):
        if env_ids is not None:
            self.state = self.state.detach()
        return super().reset(env_ids)


class ResetStopsEveryone(Swings):
    """Only falls trigger it, for it has no `env_ids`."""

    def reset(self, ids=None):
        if ids is not None:
            self.state = self.state * self.state.new_tensor([1, 1, 0, 0])
        return super().reset(ids)


class DetachedObservations(Swings):
    def observe(self, state):
        return state.detach()


class GlobalWind(Swings):
    def step(self, actions):
        return super().step(actions + 0.1 * torch.randn_like(actions))


def with_physics(physics):
    return lambda **options: Swings(physics=physics, **options)


FAULTS = {
    "a private generator": (UnseededWind, "replay"),
    "state that survives a reset": (WearsOut, "replay"),
    "a square root at 0": (with_physics(lambda x, v, f: swing(x, v, f + (0 * f).sqrt())), "finite"),
    "a mean over the batch": (
        with_physics(lambda x, v, f: swing(x, v - 0.1 * v.mean(0), f)),
        "leakage",
    ),
    "a leak in the backward pass alone": (
        with_physics(lambda x, v, f: swing(x, v, f + (f - f.detach()).roll(1, 0))),
        "leakage",
    ),
    "a reset that cuts every graph": (ResetCutsEveryGraph, "reset"),
    "a detached action": (with_physics(lambda x, v, f: swing(x, v, f.detach_())), "connected"),
    "a backward pass 10% off": (
        with_physics(lambda x, v, f: swing(x, v, scaled_backward(f, 1.1))),
        "gradient",
    ),
    "a detached state": (with_physics(lambda x, v, f: swing(x, v.detach(), f)), "gradient"),
    "detached observations": (DetachedObservations, "gradient"),
    "a tape that runs once": (with_physics(Taped.apply), "second derivative"),
    "a silently wrong double backward": (
        with_physics(lambda x, v, f: swing(x, v, f + 0.3 * Sine.apply(f))),
        "second derivative",
    ),
}


RULED_OUT = dict.fromkeys(FAULTS, "pathwise") | {
    "a private generator": "nothing",
    "state that survives a reset": "nothing",
    "a square root at 0": "nothing",
    "a backward pass 10% off": "nothing",
    "detached observations": "nothing",  # A new policy feeds little back.
    "a mean over the batch": "all",
}


class Sine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slope = x.cos()
        return x.sin()

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent * ctx.slope


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_named_with_a_remedy(fault, dtype):
    make, name = FAULTS[fault]
    env = make(num_envs=16, dtype=dtype)
    checks = gradsweep.check(env, policy_for(env, dtype), **SMALL, estimators=["score", "pathwise"])
    assert failures(checks) == [name], checks
    assert not checks.passed
    assert checks[name].remedy.split()[0] in str(checks)

    quick = quick_failures(env, policy_for(env, dtype), Settings(**SMALL))
    expected = [] if name == "second derivative" else [name]
    assert [finding.check for finding in quick] == expected
    assert [finding.rules_out for finding in quick] == [RULED_OUT[fault]] * len(expected)


def test_a_leak_at_natural_resets_is_found_by_provoking_them():
    env = ResetStopsEveryone(16, limit=3)
    assert failures(gradsweep.check(env, policy_for(env), **SMALL)) == ["reset"]


def test_a_policy_that_updates_its_statistics_is_blamed():
    class Updating(nn.Linear):
        def forward(self, x):
            self.seen += 0.1
            return super().forward(x - self.seen)

    policy = Updating(3, 1)
    policy.register_buffer("seen", torch.zeros(()))
    finding = gradsweep.check(Pendulum(), policy, **SMALL)["replay"]
    assert finding.status == "failed"
    assert "policy gives two outputs" in finding.remedy
    assert policy.seen == 0


def test_a_step_function_has_no_usable_gradient():
    checks = gradsweep.check(Heaviside(), policy_for(Heaviside()), horizon=1)
    assert failures(checks) == ["connected"]
    assert "jumps" in checks["connected"].remedy


def test_a_diverging_simulation_fails():
    env = Swings(physics=lambda x, v, f: swing(x, 1e30 * v, f), dtype=torch.float32, limit=np.inf)
    assert "losses are NaN" in gradsweep.check(env, policy_for(env), **SMALL)["finite"].detail


def test_a_crash_names_the_users_line():
    env = Swings(physics=lambda x, v, f: x.no_such_method())
    finding = gradsweep.check(env, policy_for(env), **SMALL)["runs"]
    assert finding.status == "failed"
    assert "no_such_method" in finding.detail
    assert "test_planted_faults.py, line" in finding.detail


def test_a_remedy_that_is_followed_clears_the_failure():
    taped, detached = Swings(physics=Taped.apply), FAULTS["a detached action"][0]()
    policy = policy_for(taped)
    assert gradsweep.check(taped, policy, **SMALL, curvature=["score", "finite_difference"]).passed
    assert gradsweep.check(detached, policy, **SMALL, estimators=["score"]).passed


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", ["LQR", "Pendulum", "CartPole", "DoublePendulum"])
def test_smooth_built_ins_pass_every_check_that_applies(name, dtype):
    env = getattr(envs, name)()
    checks = gradsweep.check(env, policy_for(env, dtype), **SMALL)
    assert {f.check: f.status for f in checks if f.status != "passed"} == {"reset": "skipped"}


@pytest.mark.parametrize(
    "env",
    [
        envs.Pushing(stiffness=1e5, damping=0.6),
        envs.Hopper(stiffness=3e4),
        envs.Pivot(),
        envs.BallWall(),
        Swings(16, limit=0.6),
        GlobalWind(16, limit=0.6),
    ],
    ids=lambda env: type(env).__name__,
)
def test_kinks_stiffness_and_sound_resets_are_not_faults(env):
    policy = policy_for(env, activation="relu")
    checks = gradsweep.check(env, policy, **SMALL | {"horizon": 16})
    assert checks.passed, checks
    assert quick_failures(env, policy, Settings()) == ()
    assert isinstance(env, Swings) == (checks["reset"].status == "passed")


def test_discrete_actions_are_checked_for_leaks_only():
    class Discrete(Swings):
        def step(self, choice):
            return super().step(torch.stack([choice, 1 - choice], -1).double())

    torch.manual_seed(0)
    sound = gradsweep.check(Discrete(16), CategoricalMLP(4, 2, [4]), **SMALL)
    leaky = Discrete(16, lambda x, v, f: swing(x, v, f - f.mean(0)))
    assert (sound["leakage"].status, sound["gradient"].status) == ("passed", "skipped")
    assert failures(gradsweep.check(leaky, CategoricalMLP(4, 2, [4]), **SMALL)) == ["leakage"]


def test_analyze_records_and_warns_unless_told_not_to():
    env = ResetCutsEveryGraph(16)
    with pytest.warns(UserWarning, match="reset: ending some episodes"):
        result = gradsweep.analyze(env, policy_for(env), **SMALL)
    assert result.checks.item().startswith("reset:")
    assert gradsweep.analyze(env, policy_for(env), **SMALL, check=False).checks == ""


def test_the_quick_checks_of_a_sound_simulator_take_six_short_rollouts():
    calls = []

    class Counted(Pendulum):
        def transition(self, state, action):
            calls.append(len(action))
            return super().transition(state, action)

    assert quick_failures(Counted(), policy_for(Pendulum()), Settings(horizon=500)) == ()
    assert calls == [8] * 18


class Hanging:
    """Its reward cancels: 1 + cos(angle) near pi has few digits left in float32."""

    action_size = 1

    def __init__(self, upright):
        self.upright = upright

    def init(self, n, generator):
        return 0.01 * torch.randn(n, 1, generator=generator)

    def observe(self, state):
        return state

    def transition(self, state, action):
        state = state + 2e-4 * action
        reward = self.upright(state[:, 0]) * (1 - 0.01 * action[:, 0].square())
        return state, reward, torch.zeros(len(state), dtype=torch.bool)


@pytest.mark.parametrize(
    "upright", [lambda x: 1 + (torch.pi + x).cos(), lambda x: (1 + x.square()).sqrt() - 1]
)
def test_rounding_in_a_reward_that_cancels_is_no_wrong_gradient(upright):
    env = Hanging(upright)
    assert failures(gradsweep.check(env, policy_for(env), **SMALL)) == []
    wrong = Hanging(lambda x: upright(scaled_backward(x, 3)))
    assert "gradient" in failures(gradsweep.check(wrong, policy_for(env), **SMALL))
