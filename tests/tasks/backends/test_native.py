"""The native backend gives the numbers of the user's own code, or says why it was not used."""

import os
import subprocess
import sys
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from numerics import Springs, analyze, flat_gradient, perceptron
from odd_policies import POLICIES
from random_simulators import RandomSimulator
from recordings import SMALL, Wrapped, assert_same

from gradsweep.tasks.backends import choice
from gradsweep.tasks.backends.native import tape
from gradsweep.tasks.backends.native.backend import NativeBackend
from gradsweep.tasks.backends.native.step import COMPILED
from gradsweep.tasks.backends.simulator import Simulator
from gradsweep.tasks.compiler.native import kernel, operations
from gradsweep.tasks.compiler.native.jacobian import Jacobian
from gradsweep.tasks.core.backward import PLAIN
from gradsweep.tasks.core.machine import cache_folder
from gradsweep.tasks.core.problem import Problem
from gradsweep.tasks.core.randomness import Purpose
from gradsweep.tasks.per_sample.replay import Replay
from gradsweep.tasks.policies import OpenLoop
from gradsweep.tasks.spec.settings import Settings

pytestmark = pytest.mark.skipif(
    os.environ.get("GRADSWEEP_TEST_DEVICE", "cpu") != "cpu", reason="runs on a CPU"
)
# Each program takes a second to compile, so only a few run by default.
PROGRAMS = int(os.environ.get("GRADSWEEP_TEST_PROGRAMS", "5"))
EXACT = {"rtol": 1e-9, "atol": 1e-9, "equal_nan": True}


def assert_native_agrees(env, policy, tolerance=1e-9, **settings):
    settings = SMALL | {"trajectories": 19} | settings
    native, eager = (analyze(env, policy, backend=x, **settings) for x in ("native", "eager"))
    assert (native.backend, native.backend_note) == ("native", "")
    assert_same(native, eager, tolerance, "")
    np.testing.assert_allclose(native.alpha, eager.alpha, 100 * tolerance, tolerance)
    return native


def simulator_of(env, policy, backend):
    problem = Problem(env, policy, Settings(horizon=6, trajectories=61, backend=backend))
    simulator = Simulator(problem, choice.choose_backends(problem, choice.RecordingCache()))
    return simulator, problem.key(0, Purpose.GRADIENT)


def first_order(simulator, key):
    """Each trajectory's costs, cotangents and gradient."""
    actor, (rollout, adjoint) = simulator.problem.actor, simulator.vjp(key, PLAIN)
    trajectories, gradients = rollout.trajectories(), torch.empty(1, 61, sum(actor.sizes)).double()
    cotangent = trajectories.masked(adjoint.cotangent)
    Replay(actor, trajectories).gradients(slice(61), [cotangent], gradients)
    return rollout.costs.detach(), *cotangent, gradients[0]


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_a_random_program_has_the_values_gradients_and_curvature_of_eager(seed):
    env, policy = RandomSimulator(seed), perceptron().double()
    (native, key), (eager, _) = (simulator_of(env, policy, x) for x in ("native", "eager"))
    expected = first_order(eager, key)
    torch.testing.assert_close(first_order(native, key), expected, **EXACT)
    finite = expected[2].isfinite().all(1)
    assert not finite.all()

    direction = torch.arange(expected[2].shape[1]).double().sin()
    jet, bends = native.jet(key, direction), {}
    torch.testing.assert_close(jet.slope[finite], expected[2][finite] @ direction, **EXACT)
    # One at a time, since a NaN in one trajectory would reach the others through the weights.
    for row in finite.nonzero()[:8, 0].tolist():
        loss = eager.run_users_code(replace(key, first=row, last=row + 1)).loss.sum()
        slope = flat_gradient(loss, policy, create_graph=True) @ direction
        bends[row] = flat_gradient(slope, policy) @ direction
    torch.testing.assert_close({row: jet.curvature[row] for row in bends}, bends, **EXACT)
    assert (native.usage.backends, native.usage.notes) == (("native",), ())


@pytest.mark.parametrize("name", ["layer called twice", "free std", "GRU cell"])
def test_a_policy(name):
    assert_native_agrees(Springs(limit=1.0), POLICIES[name]())


def test_a_learned_first_memory():
    assert_native_agrees(Springs(limit=1.0), POLICIES["LSTM cell, learned start"]())


def test_an_open_loop_with_a_value_a_warm_up_and_a_short_last_block():
    settings = {"baseline": "zero_noise", "warmup": 2, "block": 8, "discount": 0.9, "squash": 2}
    assert_native_agrees(Springs(), OpenLoop(2, 6, 0.1), value=lambda x: x[:, 0] ** 2, **settings)


def test_float32_with_a_wide_layer_and_a_long_horizon():
    env, policy = Springs(rate=0.02), perceptron(width=37)
    assert_native_agrees(env, policy, 1e-3, dtype=torch.float32, horizon=70)


@pytest.mark.parametrize("name", ["layer called twice", "GRU cell"])
def test_activations_that_are_too_large_to_keep_are_computed_again(name, monkeypatch):
    env, policy = Springs(limit=1.0), POLICIES[name]()
    kept = assert_native_agrees(env, policy)
    monkeypatch.setattr(tape, "MOST_ACTIVATIONS", 0)
    assert assert_native_agrees(env, policy).identical(kept)


@pytest.mark.parametrize("rows", [slice(16, 45), slice(3, 20), slice(0, 61, 2)])
@pytest.mark.parametrize("shift", [0.0, 0.1])
def test_kept_activations_serve_only_their_own_rows_and_weights(rows, shift):
    policy = perceptron().double()
    simulator, key = simulator_of(Springs(limit=1.0), policy, "native")
    actor, part = simulator.problem.actor, simulator.vjp(key, PLAIN)[0].trajectories()[rows]
    found = torch.empty(1, len(part), sum(actor.sizes)).double()
    with actor.shifted(torch.full([sum(actor.sizes)], shift)):
        Replay(actor, part).gradients(slice(None), [part.score], found)
        losses = (policy(part.observations) * part.score[0]).sum((1, 2))
        expected = torch.stack([flat_gradient(x, policy) for x in losses])
    torch.testing.assert_close(found[0], expected, **EXACT)


@pytest.mark.parametrize("lost", [False, True])
def test_many_cotangents_share_a_backward_pass_for_each_output(lost, monkeypatch):
    """The last layer stops some cotangents, and must stop an infinite one too."""
    torch.manual_seed(0)
    policy = torch.nn.Sequential(*perceptron(width=24)[:2], torch.nn.Linear(24, 24))
    policy = policy.extend([torch.nn.Tanh(), torch.nn.Linear(24, 2), torch.nn.Hardtanh(-0.1, 0.1)])
    simulator, key = simulator_of(Springs(), policy.double(), "native")
    actor, batch = simulator.problem.actor, simulator.vjp(key, PLAIN)[0].trajectories()
    cotangents, stopped = torch.randn(8, 61, 6, 2).double(), batch.dist_params[0].abs() == 0.1
    assert 0 < stopped.sum() < stopped.numel()
    cotangents[0][stopped] = torch.inf if lost else 1.0
    shared = mock.create_autospec(Jacobian.stages, side_effect=Jacobian.stages)
    monkeypatch.setattr(Jacobian, "stages", shared)
    found, expected = torch.empty(2, 8, 61, sum(actor.sizes)).double()
    for out, x in (found, batch), (expected, replace(batch, compiled_policy=None)):
        Replay(actor, x).gradients(slice(61), [(x,) for x in cotangents], out)
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-9)
    assert shared.called != lost


def test_numbers_weights_and_sizes_are_inputs(monkeypatch):
    assert_native_agrees(Springs(limit=1.0), perceptron())
    monkeypatch.setattr(kernel, "library", None)
    policy = perceptron()
    torch.nn.init.normal_(policy[0].weight)
    settings = {"horizon": 9, "seed": 3, "sigma": 0.5, "trajectories": 40, "discount": 0.5}
    assert_native_agrees(Springs(limit=2, rate=0.1), policy, **settings)


def test_auto_decides_from_the_size_of_the_problem():
    def first(width=4, **settings):
        problem = Problem(Springs(), perceptron(width=width), Settings(**settings))
        return choice.choose_backends(problem, choice.RecordingCache())[0]

    assert isinstance(first(), NativeBackend)
    assert isinstance(first(trajectories=4, compile=True), NativeBackend)
    assert not isinstance(first(trajectories=4), NativeBackend)
    assert not isinstance(first(choice.WEIGHTS_FOR_NATIVE), NativeBackend)


@pytest.fixture
def nothing_compiled():
    COMPILED.clear()
    yield
    COMPILED.clear()


def assert_declines(env, reason):
    found = analyze(env, perceptron(), backend="native", **SMALL)
    assert found.backend == "recorded"
    assert found.backend_note.item().count(reason) == 1
    assert_same(found, analyze(env, perceptron(), backend="eager", **SMALL), 1e-9, reason)


def test_a_step_that_does_not_suit_it_takes_the_next_backend():
    assert_declines(Wrapped(lambda _, a: a.cummax(1).values), "Tensor.cummax` at test_native.py")
    assert_declines(Wrapped(lambda _, a: a - a.mean(0).detach()), "mixes trajectories")


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        ("no-such-cc", "not found"),
        ("false", "failed"),
        ('"gcc -O1', "CC is not a command"),
        ("gcc \\", "CC is not a command"),
    ],
)
def test_without_a_compiler_the_next_backend_runs(nothing_compiled, monkeypatch, command, reason):
    monkeypatch.setenv("CC", command)
    assert_declines(Wrapped(lambda _, a: a.sinh()), reason)


@pytest.mark.parametrize("command", ["env cc", "nice -n 1 cc -g0"])
def test_the_compiler_may_follow_a_launcher(monkeypatch, command):
    """As in CC="ccache gcc"."""
    monkeypatch.setenv("CC", command)
    exec(FILL)


def test_the_cache_needs_no_user_id_and_shuns_a_folder_open_to_all(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "getuid")
    monkeypatch.setenv("GRADSWEEP_CACHE", str(tmp_path))
    assert cache_folder() == tmp_path
    tmp_path.chmod(0o777)
    assert cache_folder() != tmp_path


@pytest.mark.parametrize("backend", ["native", "recorded", "eager"])
def test_an_index_past_a_table_in_a_later_block_raises_the_error_of_torch(backend):
    ground = torch.linspace(-1, 1, 8).double()
    env = Wrapped(lambda _, a: torch.where(ground[(a.abs() * 2).long()] > 0, -a, a))
    settings = {"horizon": 6, "block": 8, "sigma": 1.1, "backend": backend}
    settings |= {"curvature": [], "estimators": ["pathwise"]}
    assert analyze(env, perceptron(), trajectories=8, **settings).backend == backend
    with pytest.raises(IndexError, match="out of bounds"):
        analyze(env, perceptron(), trajectories=1024, **settings)


def test_a_wrong_kernel_is_caught(nothing_compiled, monkeypatch):
    wrong = operations.OPERATIONS["sinh"]._replace(rules=(lambda g, y, x: 2 * g,))
    monkeypatch.setitem(operations.OPERATIONS, "sinh", wrong)
    assert_declines(Wrapped(lambda _, a: a.sinh()), "other gradients")


FILL = """
import torch
from gradsweep.tasks.compiler.native.emitter import emit
from gradsweep.tasks.compiler.native.toolchain import library
assert library(emit({}), torch.float32).step(None, 0, 0, None) == 0
"""


def test_two_processes_fill_one_cache_and_a_damaged_entry_is_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setenv("GRADSWEEP_CACHE", str(tmp_path))
    forked = FILL.replace("assert", "import os; child = os.fork()\nassert")
    forked += "assert not child or os.wait()[1] == 0"
    subprocess.run([sys.executable, "-c", forked], check=True)
    (entry,) = tmp_path.glob("*/*")
    whole = entry.read_bytes()
    entry.write_bytes(whole[: len(whole) // 2])
    exec(FILL)
    assert [x.read_bytes() for x in tmp_path.glob("*/*")] == [whole]
