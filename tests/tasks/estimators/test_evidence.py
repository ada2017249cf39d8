"""Failed checks and non-finite gradients decide what may be reported and recommended."""

import numpy as np
import pytest
import torch
from numerics import Springs, analyze, bandit, of, perceptron

import gradsweep

pytestmark = pytest.mark.filterwarnings("ignore::gradsweep.GradsweepWarning")
SMALL = {"horizon": 6, "trajectories": 64, "check": True}


class Spoilt(Springs):
    """Its values are those of `Springs`, and a share of its derivatives is missing."""

    def __init__(self, kept):
        super().__init__(rate=0.1)
        self.kept = kept

    def transition(self, state, action):
        *results, done = super().transition(state, action)
        return *(x.detach() + self.kept * (x - x.detach()) for x in results), done


class Coupled(Springs):
    def transition(self, state, action):
        state, reward, done = super().transition(state, action)
        return state, reward / reward.std(), done


class Chaos:
    action_size = 1

    def init(self, n, generator):
        return torch.rand(n, 1, generator=generator)

    def observe(self, state):
        return state

    def transition(self, state, action):
        state = (1e4 * state + action).sin()
        return state, -(state + action - 1).square()[:, 0], state[:, 0] > 2


@pytest.mark.parametrize("kept", [0.0, 0.5, -1.0])
def test_a_wrong_derivative_rules_out_all_that_is_made_from_it(kept):
    result = analyze(Spoilt(kept), perceptron(), **SMALL)
    sound = analyze(Spoilt(1.0), perceptron(), **SMALL)
    assert result.recommended == "score"
    assert result.verdict.item().startswith("the gradient check failed")
    assert result.warnings.item().startswith("gradient: ")
    for name in set(result.estimator.values) - {"score", "hybrid"}:
        assert np.isnan(of(result, "gradient", name)).all()
        assert "check failed" in of(result, "estimator_note", name).item()
    np.testing.assert_allclose(of(result, "gradient", "hybrid"), of(sound, "gradient", "score"))
    assert np.isnan([result.bias_pvalue, result.curvature_by_method[0]]).all()
    assert np.isfinite(result.best_step)


def test_a_derivative_that_is_a_little_off_is_measured_and_never_recommended():
    result = analyze(Spoilt(0.96), perceptron(), **SMALL)
    assert result.verdict.item().startswith("the gradient check failed")
    assert np.isfinite(of(result, "variance", "pathwise"))
    assert result.recommended in ("hybrid", "score_cv")
    assert analyze(Spoilt(1.0), perceptron(), **SMALL).recommended == "pathwise"


def test_training_keeps_a_failed_check_for_every_iteration():
    small = SMALL | {"iterations": 3, "curvature": []}
    history = gradsweep.train(Spoilt(-1.0), perceptron().double(), **small)
    gradient = history.gradient
    np.testing.assert_array_equal(gradient.sel(estimator="hybrid"), gradient.sel(estimator="score"))
    with pytest.raises(ValueError, match="gradient check failed"):
        gradsweep.train(Spoilt(-1.0), perceptron().double(), estimator="pathwise", **small)


def test_coupled_trajectories_leave_only_the_mean_of_pathwise():
    result = analyze(Coupled(), perceptron(), **SMALL)
    unchecked = analyze(Coupled(), perceptron(), **SMALL | {"check": False})
    assert result.recommended == "inconclusive"
    assert result.verdict.item().startswith("the leakage check failed")
    for name in ("pathwise", "hybrid"):
        np.testing.assert_allclose(
            of(result, "gradient", name), of(unchecked, "gradient", "pathwise")
        )
    assert np.isnan(of(result, "gradient", "score")).all()
    assert np.isnan([*result.variance, *result.mse, result.curvature, result.best_step]).all()


def test_hybrid_is_unbiased_where_every_pathwise_gradient_overflows():
    torch.manual_seed(0)
    policy, settings = torch.nn.Linear(1, 1), {"horizon": 24, "trajectories": 64, "curvature": []}
    result = analyze(Chaos(), policy, torch.float32, **settings)
    assert of(result, "nonfinite", "pathwise") == 64
    assert result.recommended == "score"
    assert (of(result, "alpha", "hybrid"), of(result, "nonfinite", "hybrid")) == (0, 0)
    np.testing.assert_array_equal(of(result, "gradient", "hybrid"), of(result, "gradient", "score"))
    assert of(result, "variance", "score_cv") < 1.5 * of(result, "variance", "score")

    window, env = gradsweep.Window(policy), Chaos()
    state = env.init(64, torch.default_generator)
    for _ in range(24):
        state, reward, _ = env.transition(state, window.sample(state))
        window.record(reward)
    assert window.backward("hybrid").recommended == "score"
    assert policy.weight.grad.isfinite().all()


@pytest.mark.parametrize("name", ["hybrid", "ivw", "min_variance", "aobg"])
def test_a_mixture_drops_no_trajectory_for_its_pathwise_gradient(name):
    def loss(action):  # The root's NaN reaches the gradient of the negative actions.
        return torch.where(action > 0, action.sqrt(), 10 * action.square())

    result = bandit(loss, 0.45, trajectories=256, curvature=[])
    unbiased = "score_cv" if name == "hybrid" else "score"
    assert of(result, "nonfinite", "pathwise") > 5
    assert of(result, "nonfinite", name) == 0
    assert of(result, "gradient", name) == of(result, "gradient", unbiased)
    assert of(result, "alpha", result.recommended.item()) == 0
