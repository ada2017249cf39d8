"""The findings of Suh et al. 2022, smaller than in benchmarks/trust/published.py."""

import math

import numpy as np
import pytest

import gradsweep
from gradsweep.tasks.environments import BallWall, DoublePendulum, Heaviside, Pivot, Pushing
from gradsweep.tasks.policies import OpenLoop

pytestmark = pytest.mark.filterwarnings("ignore::gradsweep.GradsweepWarning")
BOTH = {"estimators": ["score", "pathwise"], "curvature": [], "check": False}
AS_PUBLISHED = {"baseline": "zero_noise", "reward_to_go": False, **BOTH}


def measure(env, action, horizon, sigma, n, **settings):
    policy = OpenLoop(env.action_size, horizon, action).double()
    sizes = {"horizon": horizon, "sigma": sigma, "trajectories": n, "block": n}
    return gradsweep.analyze(env, policy, **sizes, **AS_PUBLISHED | settings)


def test_pathwise_is_certain_and_wrong_on_a_step():
    result = measure(Heaviside(), 0.0, 1, 0.2, 4096)
    score, pathwise = result.gradient.values[:, 0]
    assert (pathwise, result.variance.sel(estimator="pathwise")) == (0, 0)
    assert score == pytest.approx(1 / (0.2 * math.sqrt(2 * math.pi)), rel=0.1)


def test_the_published_variances_of_stiff_pushing():
    env = Pushing(stiffness=1e5, damping=0.6)
    variances = [measure(env, 0.1, 30, 0.3, 1000, seed=seed).variance for seed in range(9)]
    score, pathwise = np.median(variances, 0)
    assert score == pytest.approx(1573, rel=0.06)
    assert abs(math.log10(pathwise / 2.75e7)) < 1.5


@pytest.mark.parametrize(
    ("env", "horizon", "pathwise_wins"),
    [
        (Pushing(10, 0.998), 200, True),
        (Pushing(1000, 0.998), 200, False),
        (DoublePendulum(), 32, True),
        (DoublePendulum(), 256, False),
    ],
)
def test_stiffness_and_chaos_reverse_the_order_of_the_variances(env, horizon, pathwise_wins):
    score, pathwise = measure(env, 0.1, horizon, 0.1, 64).variance.values
    assert 10 * pathwise < score if pathwise_wins else 10 * score < pathwise


def test_pathwise_stalls_behind_the_wall_where_score_still_points_over_it():
    stalled = measure(BallWall(), 0.495, 1, 0.1, 20_000).gradient.values[:, 0]
    assert stalled[0] < 0
    assert stalled[1] == pytest.approx(0, abs=abs(stalled[0]) / 5)
    before, after = (measure(BallWall(), a, 1, 0.1, 20_000).gradient[0, 0] for a in (0.84, 0.88))
    assert before < 0 < after


def test_score_stops_before_the_cliff_and_pathwise_walks_off_it():
    before, after = (measure(Pivot(), a, 1, 0.02, 20_000).gradient[:, 0] for a in (0.73, 0.75))
    assert before[0] < 0 < after[0]
    assert after[1] < -0.9
