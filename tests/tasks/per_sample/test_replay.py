"""Per-trajectory gradients and curvature equal a plain loop, whatever the policy does."""

import numpy as np
import pytest
import torch
from numerics import Constant, Springs, analyze, assert_equals_loop, loop, perceptron
from odd_policies import POLICIES, Recurrent, frozen_weight, shared_weight, two_layers
from torch import nn

from gradsweep.tasks.per_sample import replay
from gradsweep.tasks.per_sample.replay import Replay
from gradsweep.tasks.spec.errors import UnsupportedError

NEED_THE_SLOW_PATH = {
    "inner vmap",
    "branch on a value",
    "no vmap rule",
}


def decline(*_):
    raise UnsupportedError("turned off")


@pytest.mark.parametrize("backend", ["auto", "eager"])
@pytest.mark.parametrize("name", POLICIES)
def test_equals_the_loop(name, backend, monkeypatch):
    if name not in NEED_THE_SLOW_PATH:
        monkeypatch.delattr(Replay, "_one_by_one")
    torch.manual_seed(1)
    assert_equals_loop(Springs(limit=1.0), POLICIES[name](), backend=backend, discount=0.9)


@pytest.mark.parametrize("name", ["plain", "shared weight", "free std", "LSTM cell, learned start"])
def test_the_slow_path_equals_the_loop(name, monkeypatch):
    monkeypatch.setattr(Replay, "_together", decline)
    assert_equals_loop(Springs(limit=1.0), POLICIES[name]())


class Reverse(torch.autograd.Function):
    """Its backward is not the derivative of its forward, and `vmap` can run it."""

    generate_vmap_rule = True
    forward = staticmethod(lambda x: x)
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(lambda ctx, gradient: -gradient)


def test_a_hand_written_backward_in_the_policy_is_followed():
    policy = two_layers(lambda m, x: m.b(Reverse.apply(m.a(x))))
    result = analyze(Springs(), policy, horizon=5, trajectories=6, keep_gradients=True)
    _, score, pathwise = loop(Springs(), policy, horizon=5, trajectories=6)
    np.testing.assert_allclose(result.score_gradients, score, rtol=1e-9)
    np.testing.assert_allclose(result.pathwise_gradients, pathwise, rtol=1e-9)


def test_per_trajectory_copies_alone_equal_the_loop(monkeypatch):
    monkeypatch.setattr(replay.LinearCalls, "watch", lambda self, copies: None)
    monkeypatch.delattr(Replay, "_one_by_one")
    assert_equals_loop(Springs(), shared_weight())


@pytest.mark.parametrize("rows", [3, 12])
@pytest.mark.parametrize("name", ["free std", "layer called twice", "GRU cell"])
def test_several_chunks_equal_the_loop(name, rows, monkeypatch):
    monkeypatch.setattr(replay, "MOST_ROWS", {"cpu": rows, "cuda": rows})
    assert_equals_loop(Springs(limit=1.0), POLICIES[name](), trajectories=21)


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
