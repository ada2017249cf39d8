"""Mixed precision and fused operations give the right curvature, or NaN with a reason."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import gradsweep
from gradsweep.tasks.environments import Pendulum, observation_size

pytestmark = [
    pytest.mark.filterwarnings("ignore::gradsweep.GradsweepWarning"),
    pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning"),
]
HESSIAN = {"eigenvalues": 1, "trace_probes": 64, "action_hessian": True}


class Bowl:
    """The cost is a², for an observation that never changes."""

    action_size = 1

    def __init__(self, observation=(1.0,), cast=lambda action, t: action):
        self.observation, self.cast = torch.tensor(observation), cast

    def init(self, n, generator):
        return torch.cat([torch.zeros(n, 1), self.observation.expand(n, -1)], 1)

    def observe(self, state):
        return state[:, 1:]

    def transition(self, state, action):
        cost = self.cast(action, state[0, 0]).square()[:, 0]
        state = torch.cat([state[:, :1] + 1, state[:, 1:]], 1)
        return state, -cost, torch.zeros(len(state), dtype=torch.bool)


class Gain(nn.Linear):
    def __init__(self, run=lambda x, w: x @ w, dtype=torch.float32, weight=0.7):
        super().__init__(1, 1, bias=False, dtype=dtype)
        nn.init.constant_(self.weight, weight)
        self.run = run

    def forward(self, x):
        return self.run(x, self.weight)


def autocast(dtype):
    return lambda x, w: torch.autocast("cpu", dtype)(torch.matmul)(x, w).float()


def analyze(env, policy, **settings):
    defaults = {"horizon": 4, "trajectories": 64, "check": False}
    return gradsweep.analyze(env, policy, **(defaults | settings))


def assert_unresolved(result, reason):
    assert result.curvature_method == "unresolved"
    assert reason in result.curvature_note.item()
    for name in ("curvature", "curvature_by_method", "slope", "step_size", "hessian_trace"):
        assert np.isnan(result[name]).all(), name
    assert np.isnan(result.hessian_eigenvalues).all()
    assert np.isnan(result.action_hessian).all()


@pytest.mark.parametrize(
    ("policy", "name"),
    [
        (Gain(autocast(torch.bfloat16)), "bfloat16"),
        (Gain(autocast(torch.float16)), "float16"),
        (Gain(lambda x, w: x @ w.half().float()), "float16"),
        (Gain(lambda x, w: x @ torch.zeros(1, 1).bfloat16().add_(w).float()), "bfloat16"),
        (Gain(dtype=torch.bfloat16), "bfloat16"),
    ],
)
def test_a_policy_in_16_bits_has_a_gradient_but_no_curvature(policy, name):
    result = analyze(Bowl(), policy, trajectories=1024, **HESSIAN)
    assert_unresolved(result, f"the policy computes in {name}")
    assert result.gradient.sel(estimator="pathwise").item() == pytest.approx(8 * 0.7, rel=0.05)


@pytest.mark.parametrize("methods", [[], ["pathwise"]])
def test_the_hessian_notices_16_bits_by_itself(methods):
    result = analyze(Bowl(), Gain(autocast(torch.bfloat16)), curvature=methods, **HESSIAN)
    assert np.isnan([result.curvature, result.hessian_trace]).all()
    assert "bfloat16" in result.warnings.item()


@pytest.mark.parametrize(
    "cast", [lambda a, t: a.bfloat16().float(), lambda a, t: a.bfloat16().float() if t > 4 else a]
)
def test_a_simulator_in_16_bits_leaves_the_score_curvature(cast):
    result = analyze(Bowl(cast=cast), Gain(weight=0.1), horizon=6, trajectories=4096, **HESSIAN)
    assert result.curvature_method == "score"
    assert (
        "the simulator or the value function computes in bfloat16" in result.curvature_note.item()
    )
    assert abs(result.curvature - 12) < 3 * result.curvature_se
    assert np.isnan(result.hessian_trace)


def test_a_critic_in_16_bits_is_noticed():
    def value(observation):
        return observation.half().square().sum(1).float()

    env = Pendulum()
    result = analyze(env, nn.Linear(observation_size(env), 1), value=value)
    assert "computes in float16" in result.curvature_note.item()
    assert np.isnan(result.curvature_by_method.drop_sel(method="score")).all()


def test_the_callers_autocast_is_suspended():
    with torch.autocast("cpu", torch.bfloat16):
        result = analyze(Bowl(), Gain(), **HESSIAN)
        assert torch.is_autocast_enabled("cpu")
    assert [result.curvature, result.hessian_trace] == pytest.approx([8, 8], rel=1e-5)


@pytest.mark.parametrize("sigma", [0.3, 1e-3, 1e-5])
@pytest.mark.parametrize("methods", [None, ["finite_difference"]])
def test_a_float32_island_is_right_or_unresolved(sigma, methods):
    policy = Gain(lambda x, w: (x.float() @ w.float()).double(), torch.float64)
    result = analyze(Bowl(), policy, sigma=sigma, curvature=methods)
    error = abs(result.curvature_by_method - 8)
    assert not (error > 0.16 + 4 * result.curvature_se_by_method).any()
    if sigma == 0.3 or result.curvature_method == "pathwise":
        assert result.curvature.item() == pytest.approx(8, rel=0.02)
    else:
        assert "partly in float32" in result.curvature_note.item()


def test_constants_in_16_bits_do_not_count():
    policy = Gain(lambda x, w: (x * torch.ones(1).half() * (w > 0).bfloat16()) @ w)
    assert analyze(Bowl(), policy).curvature.item() == pytest.approx(8, rel=1e-5)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(2, 1, 2, 0.0, "gelu", 1.0, batch_first=True)

    def forward(self, x):
        return self.layer(torch.stack([x, x.cos()], 1))[:, 0, :1]


def dense_hessian(policy, x):
    """Of the mean's square, by differences of the gradient."""
    policy, rows = copy.deepcopy(policy), []
    for p in policy.parameters():
        for entry in p.data.view(-1):
            sides = []
            for step in (1e-6, -2e-6, 1e-6):
                entry += step
                gradient = torch.autograd.grad(policy(x).square().sum(), policy.parameters())
                sides.append(torch.cat([part.flatten() for part in gradient]))
            rows.append((sides[0] - sides[1]) / 2e-6)
    return torch.stack(rows).numpy()


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.utils.weight_norm(nn.Linear(2, 1)),
        lambda: parametrizations.weight_norm(nn.Linear(2, 1)),
        lambda: nn.Sequential(nn.Linear(2, 1), nn.Hardsigmoid()),
        lambda: Attention().eval(),
    ],
)
def test_fused_operations_have_the_right_second_derivatives(build):
    torch.manual_seed(0)
    policy, x = build().double(), (1.0, -0.5)
    with torch.no_grad():
        policy(torch.tensor([x]).double())  # The old weight_norm can be copied only after this.
    dense = dense_hessian(policy, torch.tensor([x]).double())
    settings = {"horizon": 1, "trajectories": 4, "sigma": 1e-7, "curvature": ["pathwise"]}
    result = analyze(Bowl(x), policy, **settings, **HESSIAN)
    v = result.direction.values
    found = [result.curvature, result.hessian_trace, result.hessian_eigenvalues[0]]
    expected = [v @ dense @ v, dense.trace(), np.linalg.eigvalsh(dense)[-1]]
    assert [x.item() for x in found] == pytest.approx(expected, rel=1e-4)
    assert result.action_hessian.item() == pytest.approx(2)


@pytest.mark.parametrize("methods", [[], ["pathwise"]])
def test_a_wrong_double_backward_that_is_out_of_reach_is_noticed(methods):
    class Fused(nn.Module):
        def __init__(self):
            super().__init__()
            self.v, self.g = nn.Parameter(torch.tensor([[3.0, 4]])), nn.Parameter(torch.ones(1, 1))

        def forward(self, x):
            return x @ torch.ops.aten._weight_norm_interface(self.v, self.g, 0)[0].T

    result = analyze(Bowl((1.0, 0.0)), Fused(), curvature=methods, **HESSIAN)
    assert np.isnan([result.curvature, result.hessian_trace]).all()
    assert "not symmetric" in result.warnings.item()


def test_a_missing_double_backward_leaves_the_hessian_unresolved():
    bag = Gain(lambda x, w: nn.functional.embedding_bag(torch.zeros(len(x), 1).long(), w))
    result = analyze(Bowl(), bag, curvature=[], **HESSIAN)
    assert np.isnan(result.hessian_trace)
    assert "_embedding_bag_backward" in result.warnings.item()
    assert analyze(Bowl(), bag).curvature.item() == pytest.approx(8, rel=0.02)
