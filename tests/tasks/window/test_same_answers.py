"""A `Window` and `analyze` that are given the same trajectories give the same answers."""

import numpy as np
import pytest
import torch
from numerics import Springs, analyze, perceptron

import gradsweep

pytestmark = pytest.mark.filterwarnings("ignore::gradsweep.GradsweepWarning")
ESTIMATORS = ["score", "pathwise", "score_cv", "hybrid", "ivw", "ivw_h", "total_propagation"]
SETTINGS = {"horizon": 6, "trajectories": 96, "discount": 0.9, "curvature": []}


class Remembered(gradsweep.Estimator):
    """Hands over the trajectories of an analysis."""

    name, needs_pathwise = "remembered", False

    def cotangent(self, batch):
        self.trajectories = batch.trajectories
        return batch.score


@pytest.mark.parametrize("critic", [False, True])
@pytest.mark.parametrize(("limit", "jump"), [(np.inf, ""), (2.1, "rare"), (0.8, "common")])
def test_errors_and_verdict_are_the_same(limit, jump, critic):
    env, policy, seen = Springs(limit), perceptron().double(), Remembered()
    value = (lambda x: 3 - x.square().sum(1)) if critic else None
    settings = SETTINGS | {"estimators": [*ESTIMATORS, seen], "direction": "hybrid"}
    expected = analyze(env, policy, value=value, **settings)

    window = gradsweep.Window(policy, **settings)
    state, over = seen.trajectories.observations[:, 0], torch.zeros(96, dtype=torch.bool)
    for noise in seen.trajectories.noise.unbind(1):
        state, reward, done = env.transition(state, window.sample(state, noise=noise))
        reward, over = reward * ~over, over | done
        window.record(reward, over, value and value(state) * ~over)
    found = window.backward("hybrid")

    assert (expected.jump != "") == bool(jump)
    assert ("no error can be stated" in expected.verdict.item()) == (jump == "rare")
    for name in set(expected) - {"backend", "backend_note"}:
        if expected[name].dtype.kind == "f":
            np.testing.assert_allclose(found[name], expected[name], 1e-6, 1e-10, err_msg=name)
        else:
            np.testing.assert_array_equal(found[name], expected[name], err_msg=name)


def test_a_fall_is_a_jump_and_a_time_out_is_not():
    def verdict(next_value):
        torch.manual_seed(0)
        env, window = Springs(), gradsweep.Window(perceptron().double(), curvature=[])
        state = env.init(64, torch.default_generator)
        for t in range(4):
            state, reward, _ = env.transition(state, window.sample(state))
            done = torch.arange(64) == t
            window.record(reward, done, torch.where(done, next_value, 1.0))
        return window.backward().verdict.item()

    assert "cannot see a jump at the end of an episode, which 3 of 64" in verdict(0.0)
    assert "jump" not in verdict(1.0)
