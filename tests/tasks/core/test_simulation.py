import math
import random

import numpy as np
import pytest
import torch
from numerics import (
    DEVICE,
    Bandit,
    Constant,
    Springs,
    analyze,
    assert_equals_loop,
    bandit,
    of,
    perceptron,
)
from torch import distributions, nn

import gradsweep
from gradsweep.tasks.api.analysis import plan_analysis
from gradsweep.tasks.backends.eager import EagerBackend
from gradsweep.tasks.core.backward import PLAIN
from gradsweep.tasks.core.problem import Problem
from gradsweep.tasks.core.randomness import Purpose
from gradsweep.tasks.spec.errors import GradsweepWarning
from gradsweep.tasks.spec.settings import Settings
from gradsweep.tasks.spec.stages import run_stages


class Clock:
    """Reward 1 a step. The episode ends on step `last`, by time-out if `timed`."""

    action_size = 1

    def __init__(self, last=math.inf, timed=False):
        self.last, self.timed = last, timed

    def init(self, n, generator):
        return {"time": torch.zeros(n, 1)}

    def observe(self, state):
        return state["time"]

    def transition(self, state, action):
        time = state["time"] + 1
        over = time[:, 0] >= self.last
        ends = (over & False, over) if self.timed else (over,)
        return {"time": time}, 1 + 0 * action[:, 0], *ends


class ExplodesAfterTheEnd(Springs):
    def transition(self, state, action):
        over = state[:, :1] > self.limit
        return super().transition(state * torch.where(over, math.inf, 1.0), action)

    def init(self, n, generator):
        return super().init(n, generator).clamp(max=self.limit)


class Returns(Constant):
    def __init__(self, build, *mean):
        super().__init__(*mean)
        self.build = build

    def forward(self, observation):
        return self.build(super().forward(observation))


def clock_loss(env, **settings):
    return analyze(env, Constant(0.0), trajectories=4, discount=0.5, **settings).loss.item()


def test_the_loss_includes_the_step_that_ends_the_episode():
    assert clock_loss(Clock(last=3), horizon=6) == -1.75


def test_reward_scale_and_warmup():
    assert clock_loss(Clock(last=3), horizon=6, reward_scale=2, warmup=1) == -3
    # The first episode ends during the warm-up, and the second has two steps left.
    assert clock_loss(Clock(last=3), horizon=6, warmup=4) == -1.5


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        (Clock(last=2), -1.5),
        (Clock(last=2, timed=True), -1.5 - 0.25 * 20),
        (Clock(), -1.875 - 0.0625 * 40),
        (Clock(last=4), -1.875),
    ],
)
def test_the_value_counts_at_time_outs_and_the_horizon_but_not_at_terminations(env, expected):
    assert clock_loss(env, horizon=4, value=lambda time: 10 * time) == expected


def test_nothing_after_the_end_counts_even_if_it_overflows():
    result = assert_equals_loop(ExplodesAfterTheEnd(limit=0.5), perceptron(), horizon=6)
    assert not result.nonfinite.any()


def test_a_saturated_squash_stays_finite():
    result = bandit(lambda a: a, 20.0, sigma=1, squash=2, trajectories=16)
    assert np.isfinite(result.gradient).all()
    assert result.loss == pytest.approx(2)


def squashed(mean):
    return distributions.TransformedDistribution(
        distributions.Normal(mean, 0.3), [distributions.TanhTransform()]
    )


def test_a_squashed_distribution_equals_the_squash_setting():
    settings = {"horizon": 2, "trajectories": 32}
    inside = analyze(Bandit(torch.square), Returns(squashed, 0.5), **settings)
    outside = analyze(Bandit(torch.square), Constant(0.5), squash=True, **settings)
    np.testing.assert_allclose(inside.gradient, outside.gradient, rtol=1e-6)
    assert inside.curvature == pytest.approx(outside.curvature.item(), rel=1e-6)


def test_categorical_actions_give_the_exact_score_gradient_and_respect_masks():
    costs = torch.tensor([0.0, 1.0, math.nan], dtype=torch.float64, device=DEVICE)
    mask = torch.tensor([0, 0, -math.inf], device=DEVICE)
    policy = Returns(lambda logits: distributions.Categorical(logits=logits + mask), 0.0, 1.0, 5.0)
    settings = {"horizon": 1, "trajectories": 8192, "block": 8192, "direction": [0, 1, 0]}
    result = analyze(Bandit(lambda a: costs[a]), policy, **settings)
    p = 1 / (1 + math.exp(-1))
    slope = p * (1 - p)
    np.testing.assert_allclose(of(result, "gradient", "score"), [-slope, slope, 0], atol=0.01)
    assert "discrete" in of(result, "estimator_note", "pathwise").item()
    assert result.recommended == "score"
    assert abs(result.curvature - slope * (1 - 2 * p)) < 4 * result.curvature_se


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda m: distributions.Laplace(m, m), 6.0),
        (lambda m: distributions.MultivariateNormal(m, torch.diag_embed(m * m)), 4.0),
    ],
)
def test_other_distributions_are_unbiased(build, expected):
    result = analyze(Bandit(torch.square), Returns(build, 1.0), horizon=1, trajectories=8192)
    assert "score_cv" not in result.estimator
    for name in ("score", "pathwise", "hybrid"):
        error = math.sqrt(of(result, "variance", name) / 8192)
        assert of(result, "gradient", name) == pytest.approx(expected, abs=4 * error)


@pytest.mark.parametrize(
    ("policy", "settings", "message"),
    [
        (Returns(squashed, 0.0), {"squash": 1}, "twice"),
        (Returns(lambda m: (m, m - 1), 0.0), {}, "log-std"),
        (Returns(lambda m: distributions.Uniform(m, m + 1), 0.0), {}, "support"),
        (Returns(lambda m: {"mean": m}, 0.0), {}, "found dict"),
        (Constant(0.0, 0.0), {}, "takes 1 actions"),
        (Constant(0.0).requires_grad_(False), {}, "no trainable"),
        (Constant(0.0), {"direction": [1, 1]}, "1 trainable"),
        (Constant(0.0), {"horizn": 1}, "did you mean 'horizon'"),
        (Constant(0.0), {"sigma": 0}, "sigma"),
    ],
)
def test_bad_input_names_its_cause(policy, settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        analyze(Bandit(torch.square), policy, trajectories=4, **settings)


def test_a_wrong_environment_is_named():
    with pytest.raises(TypeError, match="lacks action_size"):
        analyze(object(), Constant(0.0))
    with pytest.raises(ValueError, match=r"reward needs shape \[4\]"):
        analyze(Bandit(torch.sum), Constant(0.0), trajectories=4)


class Noisy(Springs):
    def transition(self, state, action):
        push = torch.randn_like(state) + np.random.rand() + random.random()
        return super().transition(state + 0.1 * push, action)


def test_the_caller_keeps_its_policy_and_random_state():
    policy = perceptron(lambda: nn.BatchNorm1d(5)).to(DEVICE).double().eval()
    policy[0].weight.grad = torch.ones_like(policy[0].weight)
    pending = policy(torch.ones(2, 3, device=DEVICE).double()).sum()

    def snapshot():
        values = [x.tolist() for x in policy.state_dict().values()]
        flags = [(p.requires_grad, p.grad is None, vars(p)) for p in policy.parameters()]
        generators = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()
        return values, flags, policy[0].weight.grad.tolist(), generators, random.getstate()

    before = snapshot()
    with torch.inference_mode():
        first = gradsweep.analyze(Noisy(), policy, horizon=4, trajectories=8, profile=3)
    assert snapshot() == before
    pending.backward()
    torch.manual_seed(5)
    assert first.identical(gradsweep.analyze(Noisy(), policy, horizon=4, trajectories=8, profile=3))


@pytest.mark.parametrize("env", [Springs(limit=1.0), Noisy()])
def test_pieces_draw_the_same_trajectories(env):
    settings = Settings(horizon=4, trajectories=21, block=10, warmup=1, baseline="zero_noise")
    policy = perceptron().to(DEVICE).double()
    whole, split = (
        run_stages(plan_analysis(env, policy, settings, microbatches=pieces)).to_dataset()
        for pieces in (1, 3)
    )
    # Only total_propagation sets its weights by the piece.
    for name in ("loss", "gradient", "variance", "curvature_by_method"):
        first, second = (x.drop_sel(estimator="total_propagation")[name] for x in (whole, split))
        np.testing.assert_allclose(first, second, rtol=1e-6)


def test_a_longer_batch_starts_with_the_same_trajectories():
    short, long = (
        analyze(Springs(), perceptron(), horizon=3, trajectories=n, block=8, keep_gradients=True)
        for n in (8, 17)
    )
    np.testing.assert_array_equal(short.score_gradients, long.score_gradients[:8])
    assert long.sizes["trajectory"] == long.trajectory_count == 17


def test_a_reward_off_the_graph_leaves_score_and_says_so():
    with pytest.warns(GradsweepWarning, match="disconnected"):
        result = gradsweep.analyze(
            Bandit(torch.Tensor.detach), Constant(0.0), horizon=1, sigma=1, check=False
        )
    assert of(result, "gradient", "score") == pytest.approx(1, abs=0.15)
    assert np.isnan(of(result, "gradient", "pathwise")).all()
    assert "disconnected" in of(result, "estimator_note", "pathwise").item()
    assert result.direction == 1


def test_the_step_loop_reads_no_value_and_leaves_no_tensor_on_the_host():
    """Meta tensors have no values, so a synchronisation raises, as does a stray CPU tensor."""
    settings = Settings(horizon=3, warmup=1, squash=1)
    problem = Problem(Springs(limit=1.0), perceptron().to("meta"), settings, lambda x: x[:, 0])
    rollout = EagerBackend(problem).rollout(problem.start(problem.key(0, Purpose.GRADIENT)), PLAIN)
    found = *rollout.vjp(PLAIN).cotangent, *rollout.trajectories().score, rollout.loss
    assert all(x.is_meta for x in found)
