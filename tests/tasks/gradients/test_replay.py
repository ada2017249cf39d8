"""Per-trajectory gradients and curvature equal a plain loop, whatever the policy does."""

import pytest
import torch
from numerics import Constant, Springs, analyze, assert_equals_loop, perceptron
from torch import nn
from torch.distributions import Independent, Normal

from gradsweep.tasks.gradients import replay
from gradsweep.tasks.gradients.replay import Replay


class Built(nn.Module):
    """A policy from a function of (self, observation) and some layers."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, observation):
        return self.function(self, observation)


class Recurrent(nn.Module):
    def __init__(self, kind, learned=False):
        super().__init__()
        self.core, self.head = kind(3, 4), nn.Linear(4, 2)
        self.first = nn.Parameter(torch.randn(4), requires_grad=learned)

    def initial_state(self, n):
        state = self.first.expand(n, 4)
        return (state, state) if isinstance(self.core, nn.LSTM | nn.LSTMCell) else state

    def forward(self, observation, state):
        if isinstance(self.core, nn.LSTM):
            _, state = self.core(observation[None], (state[0][None], state[1][None]))
            state = (state[0][0], state[1][0])
        elif isinstance(self.core, nn.GRU):
            state = self.core(observation[None], state[None])[1][0]
        else:
            state = self.core(observation, state)
        return self.head(state[0] if isinstance(state, tuple) else state), state


class Cube(torch.autograd.Function):
    """No vmap rule and no forward-mode rule."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0] ** 2 * gradient


def two_layers(function, **more):
    return Built(function, a=nn.Linear(3, 3), b=nn.Linear(3, 2), **more)


def shared_weight():
    policy = two_layers(lambda m, x: m.b(m.c(m.a(x).tanh()).tanh()), c=nn.Linear(3, 3))
    policy.c.weight = policy.a.weight
    return policy


def frozen_weight():
    policy = two_layers(lambda m, x: m.b(m.a(x).tanh()), unused=nn.Linear(3, 1))
    policy.a.weight.requires_grad_(False)
    return policy


def aliased_weight():
    policy = two_layers(lambda m, x: m.b((m.a(x) + x @ m.hidden[0]).tanh()))
    policy.hidden = [policy.a.weight]
    return policy


def without_gradient(m, x):
    with torch.no_grad():
        gate = m.a(x).sigmoid()
    return m.b(gate * m.a(x))


def batch_norm_in_eval_mode():
    policy = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 2))
    policy(torch.randn(9, 3))
    return policy.eval()


def log_std():
    return nn.Parameter(torch.tensor([-1.0, -0.5]))


POLICIES = {
    "plain": perceptron,
    "shared weight": shared_weight,
    "layer called twice": lambda: two_layers(lambda m, x: m.b(m.a(m.a(x).tanh()).tanh())),
    "weight also used bare": lambda: two_layers(lambda m, x: m.b(m.a(x).tanh() @ m.a.weight)),
    "weight reached by an alias": aliased_weight,
    "frozen weight and unused head": frozen_weight,
    "no bias": lambda: nn.Linear(3, 2, bias=False),
    "free std": lambda: two_layers(lambda m, x: (m.b(x), m.s.exp()), s=log_std()),
    "std from the mean": lambda: two_layers(lambda m, x: (y := m.b(x), y.sigmoid())),
    "distribution": lambda: two_layers(
        lambda m, x: (x, x, Independent(Normal(m.b(x), m.s.exp()), 1)), s=log_std()
    ),
    "in-place activation": lambda: perceptron(lambda: nn.ELU(inplace=True)),
    "relu": lambda: perceptron(lambda: nn.ReLU(inplace=True)),
    "layer norm": lambda: perceptron(lambda: nn.Sequential(nn.LayerNorm(5), nn.SiLU(True))),
    "convolution": lambda: Built(lambda m, x: m.c(x[:, None]).tanh()[:, 0], c=nn.Conv1d(1, 2, 2)),
    "embedding": lambda: two_layers(
        lambda m, x: m.b(x + m.e((x[:, 0] > 0).long())), e=nn.Embedding(2, 3)
    ),
    "batch norm in eval mode": batch_norm_in_eval_mode,
    "batch flipped": lambda: two_layers(lambda m, x: m.b(m.a(x.flip(0)).tanh()).flip(0)),
    "batch second": lambda: two_layers(lambda m, x: m.b(torch.stack([x, x.sin()])).mean(0)),
    "batch folded": lambda: two_layers(lambda m, x: m.b(x.repeat(2, 1)).view(2, -1, 2).prod(0)),
    "layer on a parameter": lambda: two_layers(lambda m, x: m.b(x * m.a(m.a.bias))),
    "layer without gradient": lambda: two_layers(without_gradient),
    "inner vmap": lambda: two_layers(lambda m, x: torch.vmap(m.b)(x)),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(3, 2)),
    "branch on a value": lambda: two_layers(lambda m, x: m.b(x) if x.abs().max() >= 0 else None),
    "no vmap rule": lambda: two_layers(lambda m, x: m.b(Cube.apply(m.a(x).tanh()))),
    "GRU cell": lambda: Recurrent(nn.GRUCell),
    "LSTM cell, learned start": lambda: Recurrent(nn.LSTMCell, learned=True),
    "GRU": lambda: Recurrent(nn.GRU),
    "LSTM": lambda: Recurrent(nn.LSTM),
    "LSTM over the observation": lambda: Built(
        lambda m, x: m.core(x[..., None])[0][:, -1],
        core=nn.LSTM(1, 2, num_layers=2, bias=False, batch_first=True),
    ),
}
NEED_THE_SLOW_PATH = {
    "weight reached by an alias",
    "inner vmap",
    "branch on a value",
    "no vmap rule",
}


@pytest.mark.parametrize("name", POLICIES)
def test_equals_the_loop(name, monkeypatch):
    if name not in NEED_THE_SLOW_PATH:
        monkeypatch.delattr(Replay, "_one_by_one")
    torch.manual_seed(1)
    assert_equals_loop(Springs(limit=1.0), POLICIES[name](), discount=0.9)


@pytest.mark.parametrize("name", ["plain", "shared weight", "free std", "LSTM cell, learned start"])
def test_the_slow_path_equals_the_loop(name, monkeypatch):
    monkeypatch.delattr(Replay, "_together")
    assert_equals_loop(Springs(limit=1.0), POLICIES[name]())


def test_per_trajectory_copies_alone_equal_the_loop(monkeypatch):
    monkeypatch.setattr(replay.Recorder, "watching", lambda self, copies: self)
    monkeypatch.delattr(Replay, "_one_by_one")
    assert_equals_loop(Springs(), shared_weight())


def test_several_chunks_equal_the_loop(monkeypatch):
    monkeypatch.setattr(replay, "CHUNK_ROWS", {"cpu": 1, "cuda": 1})
    assert_equals_loop(Springs(limit=1.0), perceptron(), trajectories=21)


@pytest.mark.parametrize("reward_to_go", [True, False])
@pytest.mark.parametrize("baseline", ["leave_one_out", "none"])
def test_baselines_equal_the_loop(baseline, reward_to_go):
    assert_equals_loop(Springs(1.0), perceptron(), baseline=baseline, reward_to_go=reward_to_go)


def test_frozen_parameters_are_left_out_and_unused_ones_are_zero():
    result = analyze(Springs(), frozen_weight(), horizon=3, trajectories=8)
    assert list(result.tensor) == ["a.bias", "b.weight", "b.bias", "unused.weight", "unused.bias"]
    assert (result.gradient[:, -4:] == 0).all()


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (perceptron(lambda: nn.BatchNorm1d(5)), r"'1' \(BatchNorm1d\)"),
        (perceptron(lambda: nn.BatchNorm1d(5, track_running_stats=False)).eval(), "BatchNorm1d"),
        (perceptron(nn.Dropout), r"'1' \(Dropout\)"),
        (two_layers(lambda m, x: m.b(nn.functional.dropout(x))), "from call to call"),
        (two_layers(lambda m, x: m.b(x - x.mean(0))), "the rest of the batch"),
        (two_layers(lambda m, x: m.b(x) + 0.1 * torch.randn_like(x[:, :2])), "not a sample"),
    ],
)
def test_policies_with_no_gradient_of_their_own_are_refused(policy, message):
    with pytest.raises(ValueError, match=message):
        analyze(Springs(), policy, horizon=4, trajectories=8)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_torchscript_equals_the_loop():
    """Its fused graphs hide their operations from the fast routes."""

    @torch.jit.script
    def bend(x):
        return (x * 2).tanh() * x.cos() + x

    class Scripted(Springs):
        def transition(self, state, action):
            return super().transition(state, action + bend(action))

    assert_equals_loop(Scripted(), perceptron())
    assert_equals_loop(Springs(), torch.jit.script(perceptron()))


def test_an_empty_observation_and_a_direction_from_an_earlier_result():
    class Blind(Springs):
        def observe(self, state):
            return state[:, :0]

    first = assert_equals_loop(Blind(), Constant(0.1, 0.2))
    again = analyze(
        Blind(), Constant(0.1, 0.2), horizon=5, trajectories=10, direction=first.direction
    )
    assert again.curvature == pytest.approx(first.curvature.item())


def test_a_memory_with_layers_first_is_refused():
    policy = Recurrent(nn.GRU)
    policy.initial_state = lambda n: torch.zeros(1, n, 4)
    with pytest.raises(ValueError, match="trajectories first"):
        analyze(Springs(), policy, horizon=2, trajectories=4)
