"""A policy's distribution is followed through its own methods, against closed forms."""

import math

import numpy as np
import pytest
import torch
from numerics import Bandit, Constant, Springs, analyze, of
from odd_policies import Built
from torch import distributions as D
from torch import nn

import gradsweep

N = 4096


class Returns(Constant):
    """`build` gets the parameters, with a row for each trajectory if `rows`."""

    def __init__(self, build, *mean, rows=True):
        super().__init__(*mean)
        self.build, self.rows = build, rows

    def forward(self, observation):
        return self.build(super().forward(observation) if self.rows else self.mean, observation)


class Wide(Bandit):
    def __init__(self, loss, action_size):
        self.loss, self.action_size = loss, action_size

    def transition(self, state, action):
        return state, -self.loss(action).double(), state[:, 0] > 0


def squares(action):
    return action.double().square().reshape(len(action), -1).sum(1)


def run(policy, loss=squares, width=1, **settings):
    settings = {"horizon": 1, "trajectories": N, "block": N, "curvature": []} | settings
    return analyze(Wide(loss, width), policy, **settings)


def assert_unbiased(result, loss, gradient, *estimators):
    assert abs(result.loss - loss) < 4 * result.loss_se
    for name in estimators:
        error = math.sqrt(of(result, "variance", name) / N)
        np.testing.assert_allclose(of(result, "gradient", name), gradient, atol=4 * error + 1e-9)


class Clamped(D.Normal):
    def sample(self, sample_shape=()):
        return super().sample(sample_shape).clamp(-1, 1)


class BothClamped(Clamped):
    def rsample(self, sample_shape=()):
        return super().rsample(sample_shape).clamp(-1, 1)


class Cooled(D.Normal):
    def sample(self, sample_shape=()):
        return (self.loc + super().sample(sample_shape)) / 2


class Greedy(D.Categorical):
    def sample(self, sample_shape=()):
        return self.logits.argmax(-1)


class Unsqueezed(D.Categorical):
    def sample(self, sample_shape=()):
        return super().sample(sample_shape)[:, None]


class Logistic(D.Distribution):
    """Its constructor does not take the tensors that it keeps, and it sets no `has_rsample`."""

    def __init__(self, raw):
        self.centre, self.width = raw[:, :1], raw[:, 1:].exp()

    def rsample(self, sample_shape=()):
        return self.centre + self.width * torch.rand_like(self.centre).logit()

    def log_prob(self, value):
        z = (value - self.centre) / self.width
        return -z - 2 * nn.functional.softplus(-z) - self.width.log()


class Holding:
    """No torch class, and a learned part that is no tensor."""

    def __init__(self, layer, observation):
        self.normal = lambda: D.Normal(layer(observation), 1.0)

    def sample(self):
        return self.normal().sample()

    def rsample(self):
        return self.normal().rsample()

    def log_prob(self, value):
        return self.normal().log_prob(value)


def moved(loc, scale, *before):
    base = D.Normal(torch.zeros_like(loc), 1.0)
    return D.TransformedDistribution(base, [*before, D.AffineTransform(loc, scale)])


def shared_covariance(p, x):
    return D.MultivariateNormal(p[:2].expand(len(x), 2), scale_tril=torch.diag(p[2:]))


def shared_scale(p, x):
    return D.Laplace(p[0].expand(len(x), 2), p[1])


def shared_affine(p, x):
    return moved(p[0].expand(len(x), 2), p[1])


EULER = 0.5772156649
REPARAMETERIZED = {
    "own constructor": (
        Returns(lambda p, _: Logistic(p), 1.0, 0.0),
        (1, 1 + math.pi**2 / 3, [2, 2 * math.pi**2 / 3]),
    ),
    "learned transform": (
        Returns(lambda p, _: moved(p[:, :1], p[:, 1:]), 1.0, 0.5),
        (1, 1.25, [2, 1]),
    ),
    "shared transform": (Returns(shared_affine, 1.0, 0.5, rows=False), (2, 2.5, [4, 2])),
    "gumbel": (
        Returns(lambda p, _: D.Gumbel(p, 1.0), 0.5),
        (1, (0.5 + EULER) ** 2 + math.pi**2 / 6, [1 + 2 * EULER]),
    ),
    "beta": (Returns(lambda p, _: D.Beta(p, 2.0), 2.0), (1, 0.3, [0.115])),
    "shared covariance": (
        Returns(shared_covariance, 1.0, 0.0, 0.5, 2.0, rows=False),
        (2, 5.25, [2, 0, 1, 4]),
    ),
    "shared scale": (Returns(shared_scale, 1.0, 0.5, rows=False), (2, 3, [4, 4])),
    "two normal heads": (
        Returns(lambda p, _: [D.Normal(p[:, :1], 1.0), D.Normal(p[:, 1], 0.5)], 1.0, 2.0),
        (2, 6.25, [2, 4]),
    ),
}


@pytest.mark.parametrize("name", REPARAMETERIZED)
def test_a_distribution_with_rsample_gives_score_and_pathwise(name):
    policy, (width, loss, gradient) = REPARAMETERIZED[name]
    result = run(policy, width=width)
    assert_unbiased(
        result, loss, gradient, "score", "pathwise", "hybrid", "total_propagation", "ivw_h"
    )
    assert "biased" not in result.warnings.item()


def test_a_shared_tensor_keeps_trajectories_apart_when_its_size_equals_the_batch():
    policy = Returns(shared_affine, 1.0, 0.5, rows=False)
    result = run(policy, width=2, trajectories=2, keep_gradients=True)
    # The loss is homogeneous of degree 2 in the parameters.
    np.testing.assert_allclose(
        result.pathwise_gradients.values @ [1.0, 0.5], 2 * result.trajectory_loss
    )


def mixture(p, _):
    logits = torch.stack([p[:, 0], torch.zeros_like(p[:, 0])], 1)
    return D.MixtureSameFamily(D.Categorical(logits=logits), D.Normal(p[:, 1:], 0.5))


def coin(logit):
    return D.Categorical(logits=torch.stack([torch.zeros_like(logit), logit], -1))


def weighted(action):
    return action[:, 0] + 3 * action[:, 1]


SCORE_ONLY = {
    "mixture": (Returns(mixture, 0.0, 1.0, 2.0), squares, 2.75, [-0.75, 1, 2]),
    "list of heads": (
        Returns(lambda p, _: [coin(p[:, 0]), coin(p[:, 1])], 0.0, 0.0),
        *(weighted, 2, [0.25, 0.75]),
    ),
    "logits of two heads": (Returns(lambda p, _: coin(p), 0.0, 0.0), weighted, 2, [0.25, 0.75]),
    "a choice and a force": (
        Returns(lambda p, _: (coin(p[:, 0]), D.Normal(p[:, 1:], 1.0)), 0.0, 1.0),
        *(weighted, 3.5, [0.25, 3]),
    ),
    "poisson": (Returns(lambda p, _: D.Poisson(p), 2.0), squares, 6, [5]),
    "a rare outcome": (
        Returns(lambda p, _: D.Bernoulli(logits=p), -5.0),
        squares,
        0.00669,
        [0.00665],
    ),
}


@pytest.mark.parametrize("name", SCORE_ONLY)
def test_any_other_distribution_gives_score(name):
    policy, cost, loss, gradient = SCORE_ONLY[name]
    result = run(policy, cost, check=True)
    assert_unbiased(result, loss, gradient, "score")
    assert "score only" in of(result, "estimator_note", "pathwise").item()
    assert result.checks == ""


def test_the_score_curvature_of_a_mixture():
    result = run(Returns(mixture, 0.0, 1.0, 2.0), curvature="score", direction=[0, 1, 0])
    value, se = result.curvature_by_method.item(), result.curvature_se_by_method.item()
    assert abs(value - 1) < 4 * se < 1.5


def test_a_distribution_that_holds_a_layer_gives_score_and_says_why_no_more():
    policy = Built(lambda m, x: Holding(m.layer, x), layer=nn.Linear(1, 1))
    nn.init.ones_(policy.layer.bias)
    result = run(policy)
    assert_unbiased(result, 2, [0, 2], "score")
    assert "not tensors" in of(result, "estimator_note", "pathwise").item()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda p, _: Clamped(p[:, :1], 1.0), "pile up"),
        (lambda p, _: Clamped(0 * p[:, :1], 1.0), "pile up"),
        (lambda p, _: Cooled(p[:, :1], 1.0), "do not follow"),
        (lambda p, _: Greedy(logits=p), "do not follow"),
        (lambda p, _: Unsqueezed(logits=p), "first and apart"),
        (lambda p, _: D.Laplace(p[0], 1.0), "each trajectory has its own"),
        (lambda p, _: D.Laplace(p, 1.0), "takes 1 actions"),
    ],
)
def test_a_distribution_that_contradicts_itself_is_refused(build, message):
    with pytest.raises(ValueError, match=message):
        run(Returns(build, 0.8, 0.0), trajectories=4)


@pytest.mark.parametrize(
    ("policy", "dtype", "loss", "gradient"),
    [
        (Returns(lambda p, _: BothClamped(p, 1.0), 0.8), torch.float64, 0.6275, [0.2455]),
        (Returns(lambda p, _: D.Beta(p[:, :1], p[:, 1:]), 0.37, 0.08), torch.float32, 0.7769, None),
        (Returns(lambda p, _: moved(p, 1.0, D.TanhTransform()), 1.0), torch.float64, 1.3943, [2]),
    ],
)
def test_a_biased_score_is_withheld_and_pathwise_is_not_blamed(policy, dtype, loss, gradient):
    result = run(policy, dtype=dtype, curvature=None)
    assert_unbiased(result, loss, gradient, *(["pathwise", "hybrid"] if gradient else []))
    assert "score would be biased" in result.warnings.item()
    assert np.isnan(of(result, "gradient", "score")).all()
    assert np.isnan([result.bias_pvalue, result.curvature_by_method.sel({"method": "score"})]).all()
    assert "is biased" not in result.verdict.item()


@pytest.mark.parametrize("name", ["TanhNormal", "TruncatedNormal", "IndependentNormal"])
def test_torchrls_distributions_give_estimators_that_agree(name):
    kind = getattr(pytest.importorskip("torchrl.modules"), name)
    policy = Returns(lambda p, _: kind(p[:, :1], p[:, 1:]), 0.4, 0.6)
    result = run(policy, dtype=torch.float32, trajectories=512, block=512)
    assert result.bias_pvalue > 0.01
    assert of(result, "gradient_norm", "pathwise") > 0.1


@pytest.mark.parametrize("horizon", [3, 5])
def test_a_feedback_policy_with_its_own_distribution_has_no_false_bias(horizon):
    torch.manual_seed(0)
    policy = Built(lambda m, x: D.Laplace(m.a(x), m.s.exp()), a=nn.Linear(3, 2))
    policy.s = nn.Parameter(torch.full((2,), -1.5))
    result = analyze(Springs(), policy, horizon=horizon, trajectories=512, check=True)
    assert result.bias_pvalue > 0.01
    assert result.curvature_method == "pathwise"


def test_the_checks_pass_logits_of_several_heads_and_find_a_leak():
    policy = Returns(lambda p, _: D.Categorical(logits=p.view(-1, 2, 3)), *[0.0] * 6)
    sound, leaky = Wide(weighted, 3), Wide(lambda a: weighted(a).roll(1), 3)
    assert gradsweep.check(sound, policy, horizon=2, trajectories=8).passed
    assert gradsweep.check(leaky, policy, horizon=2, trajectories=8)["leakage"].status == "failed"


@pytest.mark.parametrize(
    ("extra", "named"),
    [
        ({"std": nn.Parameter(torch.ones(2))}, "'std'"),
        ({"exploration": nn.Parameter(torch.ones(1, 2))}, "'exploration'"),
        ({"log_std": nn.Linear(3, 2)}, "'log_std.weight'"),
        ({"critic": nn.Linear(3, 1)}, None),
    ],
)
def test_a_std_that_the_policy_keeps_for_itself_is_named(extra, named):
    scale = nn.Parameter(torch.ones(2))
    policy = Built(lambda m, x: m.scale * m.a(x), a=nn.Linear(3, 2), scale=scale, **extra)
    text = analyze(Springs(), policy, horizon=2, trajectories=8).warnings.item()
    assert named in text if named else text == ""
    assert "'scale'" not in text
