"""What DiffRL's dflex and rewarped do differently from other stateful simulators."""

import warnings

import pytest
import torch
from simulators import RAW, Swings, assert_matches_loops, plain_loop, swing

import gradsweep
from gradsweep.tasks.policies import MLP


def policy():
    torch.manual_seed(0)
    return MLP(4, 2, [4]).double()


class DFlex(Swings):
    """Its `done` does not tell a time-out from a fall."""

    episode_length = property(lambda self: self.length)
    progress_buf = property(lambda self: self.progress)

    def step(self, actions):
        observation, reward, done, info = super().step(actions)
        return observation, reward, done, {"obs_before_reset": info["obs_before_reset"]}


@pytest.mark.parametrize(
    ("length", "warmup", "limit"), [(3, 0, 1e9), (4, 0, 1e9), (5, 2, 1e9), (9, 0, 0.5)]
)
def test_reaching_the_episode_length_is_a_time_out_and_a_fall_is_not(length, warmup, limit):
    def value(observation):
        return 5 - observation.square().sum(-1)

    env, actor = DFlex(length=length, limit=limit), policy()
    options = {"value": value, "discount": 0.9}
    result = gradsweep.analyze(
        env, actor, horizon=4, warmup=warmup, trajectories=8, curvature=[], check=False,
        **options, **RAW,
    )  # fmt: skip
    start, progress, actions = env.episodes[0]
    loops = [
        plain_loop(
            actor, start[i, None], [a[i, None] for a in actions], env.observe,
            env.transition_of(progress[i]), **options,
        )
        for i in range(8)
    ]  # fmt: skip
    assert_matches_loops(result, loops)


class CutsAllOnReset(Swings):
    """As in rewarped, one environment's reset cuts the graph of all."""

    def reset(self, env_ids=None):
        super().reset(env_ids)
        self.state = self.state.detach()
        return self.observe(self.state)


def too_steep(position, velocity, force):
    return swing(position, velocity, 2 * force - force.detach())


def checks_of(env, **settings):
    with warnings.catch_warnings(action="ignore"):
        result = gradsweep.analyze(env, policy(), horizon=4, trajectories=16, **settings)
    return dict(line.split(": ", 1) for line in result.checks.item().splitlines())


def test_a_faulty_reset_is_marked_if_no_episode_ended_and_hides_no_other_fault():
    checks = checks_of(CutsAllOnReset(physics=too_steep))
    assert list(checks) == ["reset", "gradient"]
    assert "does not affect this result" in checks["reset"]


@pytest.mark.parametrize("env", [{"limit": 0.44}, {"length": 4}])
def test_it_is_not_marked_if_an_episode_ended_even_at_the_last_step(env):
    assert "torch.where" in checks_of(CutsAllOnReset(**env))["reset"]
