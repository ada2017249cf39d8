"""Stateful simulators, with the actors that their users bring, against a plain loop."""

import copy
import random

import numpy as np
import pytest
import torch
from foreign_actors import DiffRLStatistics, DiffRLStyleActor, MineralStatistics, MineralStyleActor
from simulators import RAW, Swings, Taped, assert_matches_loops, plain_loop
from torch import nn

import gradsweep
from gradsweep import Normalized
from gradsweep.tasks.actors import MineralActor
from gradsweep.tasks.policies import MLP, OpenLoop

pytestmark = pytest.mark.filterwarnings("ignore::gradsweep.GradsweepWarning")


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.GRUCell(4, 3), nn.Linear(3, 2)

    def initial_state(self, n):
        return self.head.weight.new_zeros(n, 3)

    def forward(self, observation, memory):
        memory = self.cell(observation, memory)
        return self.head(memory), memory


def mlp():
    return MLP(4, 2, [5])


def encoded():
    encoder = {"obs": nn.Linear(2, 3), "speed": nn.Identity()}
    return Normalized(MineralStyleActor(5, 2), {"obs": MineralStatistics(2)}, encoder=encoder)


def critic(observation):
    parts = observation.values() if isinstance(observation, dict) else [observation]
    return -sum(part.square().sum(-1, keepdim=True) for part in parts)


ENDS = {"limit": 0.5, "length": 5}
CASES = {
    "plain": ({}, mlp, {}),
    "resets": (ENDS, mlp, {"discount": 0.9}),
    "a tape that runs once": ({**ENDS, "physics": Taped.apply}, mlp, {}),
    "dict observations": ({**ENDS, "as_dict": True}, encoded, {"value": critic}),
    "mineral": (
        ENDS,
        lambda: Normalized(MineralStyleActor(4, 2, fixed_sigma=False), MineralStatistics(4)),
        {"squash": 1, "reward_scale": 0.1, "value": critic, "discount": 0.9},
    ),
    "built-in mineral": (ENDS, lambda: MineralActor(4, 2, [5, 4]), {"squash": 2}),
    "DiffRL": (
        ENDS,
        lambda: Normalized(DiffRLStyleActor(4, 2), DiffRLStatistics(4)),
        {"squash": 1},
    ),
    "recurrent": (ENDS, lambda: Normalized(Recurrent(), MineralStatistics(4)), {}),
    "open loop": (ENDS, lambda: OpenLoop(2, 6, 0.1), {}),
}


def first_blocks(episodes, count):
    """The first rollout from each start. The checks come before them, with fewer steps, and
    baselines and curvature come back to the same starts."""
    by_start = {}
    for episode in (x for x in episodes if len(x[2]) >= 6):
        by_start.setdefault(episode[0].sum().item(), episode)
    return list(by_start.values())[:count]


def loops(env, policy, episodes, **settings):
    return [
        plain_loop(
            policy,
            states[[i]],
            [action[[i]] for action in actions[:6]],
            env.observe,
            env.transition_of(int(progress[i])),
            **settings,
        )
        for states, progress, actions in episodes
        for i in range(env.num_envs)
    ]


@pytest.mark.parametrize("case", CASES)
def test_each_trajectory_equals_the_loop(case):
    options, make_policy, settings = CASES[case]
    torch.manual_seed(0)
    env, policy = Swings(**options), make_policy().double()
    result = gradsweep.analyze(env, policy, horizon=6, trajectories=13, **RAW, **settings)
    assert_matches_loops(result, loops(env, policy, first_blocks(env.episodes, 2), **settings)[:13])
    assert result.checks == ""


def test_warm_up_starts_from_visited_states_and_passes_no_gradient():
    torch.manual_seed(0)
    env, policy = Swings(**ENDS), mlp().double()
    settings = {"horizon": 6, "trajectories": 8, "warmup": 7, "value": critic}
    result = gradsweep.analyze(env, policy, check=False, **RAW, **settings)
    states, progress, _ = env.episodes[0]
    assert len(progress.unique()) > 1
    assert states.abs().max() > 0.5
    assert_matches_loops(result, loops(env, policy, env.episodes[:1], value=critic))


def test_a_used_simulator_gives_the_numbers_of_a_fresh_one_and_the_generators_are_untouched():
    env, policy = Swings(**ENDS), mlp().double()
    settings = {"horizon": 6, "trajectories": 16}
    gradsweep.analyze(env, policy, horizon=3, trajectories=8, seed=5)
    before = torch.get_rng_state(), copy.deepcopy(np.random.get_state()), random.getstate()
    used = gradsweep.analyze(env, policy, **settings)
    assert torch.equal(before[0], torch.get_rng_state())
    np.testing.assert_equal(before[1], np.random.get_state())
    assert before[2] == random.getstate()
    assert used.identical(gradsweep.analyze(Swings(**ENDS), policy, **settings))


def test_a_call_inside_a_training_step_leaves_its_gradients_alone():
    policy = mlp()
    policy(torch.ones(1, 4)).sum().backward()
    before = [p.grad.clone() for p in policy.parameters()]
    with torch.no_grad():
        result = gradsweep.analyze(Swings(), policy, horizon=4, trajectories=8)
    assert np.isfinite(result.variance.sel(estimator="pathwise"))
    torch.testing.assert_close([p.grad for p in policy.parameters()], before, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("methods", [None, ["pathwise"]])
def test_a_tape_that_runs_once_gives_the_right_curvature_or_none(dtype, methods):
    torch.manual_seed(0)
    policy = mlp().to(dtype)
    settings = {"horizon": 8, "trajectories": 64, "direction": "pathwise"}
    exact = gradsweep.analyze(Swings(64, dtype=dtype), policy, **settings, curvature=["pathwise"])
    taped = gradsweep.analyze(
        Swings(64, Taped.apply, dtype=dtype), policy, **settings, curvature=methods
    )
    if methods is None or np.isfinite(taped.curvature):
        assert taped.curvature.item() == pytest.approx(exact.curvature.item(), rel=0.02)


def test_an_actor_that_samples_by_itself_is_refused():
    with pytest.raises(ValueError, match="not a sample"):
        gradsweep.analyze(Swings(), DiffRLStyleActor(4, 2), horizon=4, trajectories=8)


@pytest.mark.parametrize("form", ["five values", "info"])
def test_a_termination_on_the_last_allowed_step_gets_no_terminal_value(form):
    class Falls(Swings):
        def step(self, actions):
            seen, reward, _, _ = super().step(actions)
            yes = torch.ones(8, dtype=torch.bool)
            if form == "five values":
                return seen, 0 * reward, yes, yes, {"final_obs": seen}
            return seen, 0 * reward, yes, {"terminated": yes, "truncated": yes, "final_obs": seen}

    assert gradsweep.analyze(Falls(), mlp(), horizon=2, trajectories=8, value=critic).loss == 0


def test_a_numpy_simulator_gets_the_score_gradient():
    class Target:
        num_envs, num_actions, differentiable = 256, 1, False

        def reset(self):
            return np.zeros((256, 1))

        def step(self, action):
            return self.reset(), -((np.asarray(action)[:, 0] - 1) ** 2), np.ones(256, bool), {}

    result = gradsweep.analyze(Target(), OpenLoop(1, 1), horizon=1, sigma=0.5)
    assert result.gradient.sel(estimator="score").item() == pytest.approx(-2, abs=0.4)


def test_entries_of_an_observation_that_are_not_numbers_pass_through():
    class Labelled(Swings):
        def observe(self, state):
            return {"obs": state, "robot": "ant", "image": None}

    policy, settings = MineralActor(4, 2, [3]), {"horizon": 3, "trajectories": 8}
    labelled, plain = (gradsweep.analyze(env, policy, **settings) for env in (Labelled(), Swings()))
    np.testing.assert_allclose(labelled.gradient, plain.gradient, rtol=1e-5)
