"""Recorded and compiled steps give the numbers of the user's own code, or are not used."""

import ctypes
import gc
import random
import threading
from functools import partial
from types import ModuleType, SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from numerics import DEVICE, Springs, analyze, assert_equals_loop, perceptron
from odd_policies import POLICIES, two_layers
from recordings import SMALL, Wrapped, assert_agree, assert_same

from gradsweep.tasks.backends import choice
from gradsweep.tasks.backends.recorded import backend
from gradsweep.tasks.backends.recording import step
from gradsweep.tasks.compiler import cuda_graphs, kernel
from gradsweep.tasks.environments import Hopper
from gradsweep.tasks.per_sample import layers
from gradsweep.tasks.policies import MLP, OpenLoop
from gradsweep.tasks.stats.gradient_stats import GradientStats


class Rough(Springs):
    """Episodes end, and some trajectories take the square root of 0."""

    def transition(self, state, action):
        state, reward, done = super().transition(state, action)
        return state, reward + ((state[:, 1] < 1) + 0 * action[:, 0]).sqrt(), done


def test_inductor_agrees_with_episode_ends_and_nonfinite_trajectories(monkeypatch):
    monkeypatch.setattr(choice, "_native_repays", lambda *_: False)
    result = assert_agree(Rough(limit=1.0), perceptron(), 1e-4, dtype=torch.float32)
    assert result.backend == "inductor"
    assert 0 < result.nonfinite.sel(estimator="pathwise") < 16


@pytest.mark.parametrize(
    ("env", "policy", "settings"),
    [
        (Rough(limit=1.0), MLP(3, 2, [4], "elu", std="state"), {"squash": 2, "discount": 0.9}),
        (Hopper(), OpenLoop(1, 6), {"baseline": "zero_noise", "warmup": 2, "block": 6}),
        (Springs(), MLP(3, 2, [4], std="free"), {"value": lambda x: x[:, 0] ** 2}),
    ],
)
def test_kernels_agree(compilations, env, policy, settings):
    assert_agree(env, policy, 1e-9, **settings)
    assert compilations


@pytest.mark.parametrize("name", ["free std", "relu", "layer norm", "LSTM cell, learned start"])
def test_kernels_equal_the_loop(compilations, name):
    assert_equals_loop(Springs(limit=1.0), POLICIES[name](), compile=True)


@pytest.mark.parametrize("settings", [{}, {"value": lambda x: x[:, 0] ** 2, "warmup": 1}])
def test_recorded_curvatures_equal_those_of_the_users_code(settings):
    recorded, eager = (
        analyze(Springs(limit=1.0), perceptron(), backend=backend, **SMALL | settings)
        for backend in ("recorded", "eager")
    )
    assert (recorded.backend, eager.backend) == ("recorded", "eager")
    np.testing.assert_allclose(recorded.curvature_by_method, eager.curvature_by_method, rtol=1e-7)


class NoisyWhenFast(torch.nn.Module):
    """Its std has no weights, so it depends on them only from the second step on."""

    def __init__(self):
        super().__init__()
        self.mean = perceptron()

    def forward(self, observation):
        return self.mean(observation), 0.2 + observation[:, :2].square()


def test_an_output_that_the_weights_reach_only_later_passes_verification():
    env, policy = Springs(), NoisyWhenFast()
    found, plain = (analyze(env, policy, backend=x, **SMALL) for x in ("recorded", "eager"))
    assert found.backend == "recorded"
    assert_same(found, plain, 1e-9, "")


def test_a_simulator_that_reads_the_policys_weights_is_not_recorded(compilations):
    policy = perceptron()
    env = Wrapped(lambda _, action: action * policy[0].bias[0])
    assert_agree(env, policy, 1e-9, "policy's weights")


@pytest.mark.parametrize("loop", ["forward", "backward"])
def test_a_recording_that_torch_refuses_falls_back_with_a_warning(compilations, monkeypatch, loop):
    expected = analyze(Springs(), perceptron(), **SMALL)
    monkeypatch.setattr(backend.Loops, loop, lambda *_: torch.ones(2) + torch.ones(3))
    assert_same(analyze(Springs(), perceptron(), **SMALL), expected, 1e-9, "RuntimeError")


@pytest.mark.parametrize("error", [AttributeError, KeyError, TypeError])
@pytest.mark.parametrize(
    "route",
    [
        (backend.Loops, "forward"),
        (backend.Loops, "jets"),
        (step, "record"),
        (layers.LinearCalls, "watch"),
    ],
)
def test_a_bug_in_a_fast_route_is_not_swallowed(compilations, monkeypatch, route, error):
    monkeypatch.setattr(*route, mock.Mock(side_effect=error("planted")))
    with pytest.raises(error, match="planted"):
        analyze(Springs(), perceptron(), **SMALL)


@pytest.mark.skipif(DEVICE != "cuda", reason="needs GRADSWEEP_TEST_DEVICE=cuda")
@pytest.mark.parametrize("waits", [False, True])
def test_cuda_graphs_follow_new_weights_and_settings(compilations, waits):
    def change(env, action):
        """`matrix_exp` reads norms on the host."""
        return torch.matrix_exp(torch.diag_embed(action.sin())).sum(1) if waits else action

    cuda_graphs.GRAPHS.clear()
    for seed in range(cuda_graphs.PATIENCE + 3):
        env, policy = Wrapped(change), perceptron()
        env.limit, policy[0].bias.data = 1 + seed, policy[0].bias.data + seed / 4
        assert_agree(env, policy, 1e-8, seed=seed, sigma=0.2 + seed / 10, discount=1 - seed / 20)
    graphs = [x.graph is not None for x in cuda_graphs.GRAPHS.values()]
    assert any(graphs) == all(graphs) != waits


def test_settings_and_weights_do_not_recompile_but_code_does(compilations):
    analyze(Springs(limit=1.0), perceptron(), compile=True, **SMALL)
    count = len(compilations)
    policy = perceptron()
    torch.nn.init.normal_(policy[0].weight)
    assert_agree(Springs(limit=2, rate=0.1), policy, 1e-9, horizon=9, seed=3, sigma=0.5)
    assert len(compilations) == count
    assert_agree(Springs(), perceptron(torch.nn.Sigmoid), 1e-9)
    assert len(compilations) > count


def kick_at_step_four(env, action):
    env.steps += 1
    return 3 * action if env.steps == 4 else action


def counting_in_a_closure():
    steps = 0

    def due():
        nonlocal steps
        steps += 1
        return steps

    def change(env, action):
        return action if due() > 0 else -action

    return change


CALLS = []


def logging_in_a_global(env, action):
    CALLS.append(None)
    return action


clock = ModuleType("clock")
clock.steps = 0


def counting_on_a_module(env, action):
    clock.steps += 1
    return action


class CountingOnAClass:
    steps = 0

    def __call__(self, env, action):
        type(self).steps += 1
        return action


def written_behind_torchs_back(factory, env, action):
    outside = factory(len(action), 1, dtype=torch.uint8)
    ctypes.memset(outside.untyped_storage().data_ptr(), 2, len(action))
    return action * outside.to(action)


def with_hook(env, action):
    action = action + 0
    if action.requires_grad:
        action.register_hook(lambda gradient: gradient.clamp(-1, 1))
    return action


def filled_by_columns(env, action):
    force = torch.zeros_like(action)
    force[:, 0] = 2 * action[:, 1]
    force[:, 1] += action[:, 0].sin()
    return force @ torch.tensor([[1.0, env.rate], [0.0, 1.0]]).to(action)


@pytest.mark.parametrize(
    ("change", "failure"),
    [
        (kick_at_step_four, "Python state"),
        (counting_in_a_closure(), "Python state"),
        (logging_in_a_global, "Python state"),
        (counting_on_a_module, "Python state"),
        (CountingOnAClass(), "Python state"),
        (lambda env, a: a + torch.empty_like(a).zero_(), "not initialised"),
        (lambda env, a: a + torch.randn_like(a), "random"),
        (lambda env, a: a + np.random.rand(), "random"),
        (lambda env, a: a if random.random() < 0.999 else -a, "random"),
        (lambda env, a: a if a.max() > 0 else -a, "reads a tensor's value"),
        (lambda env, a: a + torch.as_tensor(a.detach().cpu().numpy()).to(a), "numpy"),
        (lambda env, a: a + torch.no_grad()(torch.sin)(a), "without gradients"),
        (partial(written_behind_torchs_back, torch.zeros), "could hide"),
        (lambda env, a: a.as_strided(a.shape, (2, 0)), "lies in memory"),
        (with_hook, "register_hook"),
        (filled_by_columns, ""),
    ],
)
def test_code_that_cannot_be_recorded_falls_back_with_one_warning(compilations, change, failure):
    assert_agree(Wrapped(change), perceptron(), 1e-9, failure)


def test_other_threads_and_the_collector_do_not_change_the_route(compilations, request):
    """Else the last bits of a result would depend on what Dask does meanwhile."""
    record = step.record

    def busy(*arguments, **options):
        thread = threading.Thread(target=random.random)
        thread.start()
        thread.join()
        return record(*arguments, **options)

    def count(*_):
        collections.append(None)

    collections, thresholds = [], gc.get_threshold()
    request.addfinalizer(lambda: (gc.set_threshold(*thresholds), gc.callbacks.remove(count)))
    gc.callbacks.append(count)
    gc.set_threshold(1, 10**9)
    with mock.patch.object(step, "record", busy):
        assert_agree(Springs(), perceptron(), 1e-9)


@pytest.mark.parametrize("change", [filled_by_columns, kick_at_step_four])
def test_an_analysis_is_freed_without_the_collector(compilations, request, change):
    def alive():
        return sum(
            type(x) in (Wrapped, GradientStats, backend.RecordedRollout) for x in gc.get_objects()
        )

    analyze(Wrapped(change), perceptron(), **SMALL)  # torch's lazy imports keep their stack.
    request.addfinalizer(gc.enable)
    gc.disable()
    before = alive()
    analyze(Wrapped(change), perceptron(), **SMALL)
    assert alive() == before


def test_a_policys_numbers_are_not_carried_to_the_next_analysis():
    """The change is too small for the replay's own check to see."""
    for gain in (1.0, 1 + 1e-8):
        torch.manual_seed(0)
        assert_equals_loop(Springs(), two_layers(lambda m, x, gain=gain: m.b(gain * m.a(x))))


def test_a_counter_inside_a_wrapper_is_noticed(compilations):
    inner = Wrapped(kick_at_step_four)
    methods = {name: getattr(inner, name) for name in ("init", "observe", "transition")}
    wrapper = SimpleNamespace(action_size=2, inner=inner, **methods)
    assert_agree(wrapper, perceptron(), 1e-9, "Python state")


def test_a_writing_simulator_equals_the_loop():
    assert_equals_loop(Wrapped(filled_by_columns), perceptron())


def test_a_failing_compiler_falls_back_with_one_warning(compilations, monkeypatch):
    monkeypatch.setattr(kernel, "compiled", mock.Mock(side_effect=RuntimeError("no compiler")))
    assert_agree(Springs(), perceptron(), 1e-9, "no compiler")


def test_tensors_that_init_leaves_behind_are_not_carried_to_the_next_block(compilations):
    class Randomized(Springs):
        def init(self, n, generator):
            self.rate = torch.rand((), generator=generator)
            return super().init(n, generator)

    result = assert_agree(Randomized(), perceptron(), 1e-9, block=8)
    assert result.curvature_note == "pathwise: finite differences agree"
