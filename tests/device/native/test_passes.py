"""Whole passes of the native backend on a GPU, against the user's own code on the CPU."""

import warnings
from dataclasses import replace

import pytest
import torch
from both_devices import assert_same_numbers, perceptron, seeded
from numerics import Springs
from odd_policies import POLICIES
from random_simulators import RandomSimulator
from recordings import Wrapped
from rule_loops import Nested, Remembering, critic

import gradsweep
from gradsweep import BackwardRule
from gradsweep.tasks.backends import choice
from gradsweep.tasks.backends.choice import RecordingCache, choose_backends
from gradsweep.tasks.backends.native.step import COMPILED
from gradsweep.tasks.backends.simulator import Simulator
from gradsweep.tasks.compiler.native import operations
from gradsweep.tasks.core.problem import Problem
from gradsweep.tasks.core.randomness import Purpose
from gradsweep.tasks.core.trees import tree_map
from gradsweep.tasks.jumps import native_steps
from gradsweep.tasks.spec.settings import Settings

# Three warps, of which the last is not full.
ROWS = 70
PLACES = ("native", "cuda"), ("eager", "cpu")
EXACT = {"rtol": 1e-9, "atol": 1e-9, "equal_nan": True, "check_device": False}


def analyze(env, policy, **settings):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", gradsweep.GradsweepWarning)
        return gradsweep.analyze(env, policy, **{"horizon": 6, "trajectories": ROWS} | settings)


def simulator_of(env, policy, backend, value=None):
    settings = Settings(horizon=8, trajectories=ROWS, discount=0.9, backend=backend)
    problem = Problem(env, policy, settings, value)
    simulator = Simulator(problem, choose_backends(problem, RecordingCache()))
    return simulator, problem.key(0, Purpose.GRADIENT)


def assert_ran_natively(simulator):
    assert (simulator.usage.backends, simulator.usage.notes) == (("native",), ())


def test_every_backward_rule_with_a_memory_and_a_value():
    closing, *mix = torch.randn(3, ROWS, 8, 4, generator=torch.Generator().manual_seed(0)).double()
    mix = tuple(x[:50, :, :2] for x in mix)
    rules = [
        BackwardRule(),
        BackwardRule(decay=0.7, record_norms=True),
        BackwardRule(truncate=3, closing=closing),
        BackwardRule(truncate=2, detach_observation=True),
        BackwardRule(decay=0.8, state_clip=1.0),
        BackwardRule(mix=mix),
        BackwardRule(mix=mix, decay=0.5),
    ]
    found = {}
    for backend, device in PLACES:
        simulator, key = simulator_of(Nested(), seeded(Remembering, device), backend, critic)
        found[backend] = []
        for rule in rules:
            moved = tree_map(lambda x, device=device: x.to(device), (rule.mix, rule.closing))
            rollout, adjoint = simulator.vjp(key, replace(rule, mix=moved[0], closing=moved[1]))
            cotangent = rollout.trajectories().masked(adjoint.cotangent)
            found[backend].append((rollout.costs, cotangent, adjoint.alphas, adjoint.states))
        assert (simulator.usage.backends, simulator.usage.notes) == ((backend,), ())
    torch.testing.assert_close(found["native"], found["eager"], **EXACT)


@pytest.mark.parametrize("seed", range(3))
def test_a_random_program_with_kinks_infinities_and_nans(seed):
    found = []
    for backend, device in PLACES:
        simulator, key = simulator_of(RandomSimulator(seed), perceptron(device), backend)
        rollout, adjoint = simulator.vjp(key, BackwardRule())
        found.append((rollout.costs, *rollout.trajectories().masked(adjoint.cotangent)))
        assert (simulator.usage.backends, simulator.usage.notes) == ((backend,), ())
    torch.testing.assert_close(*found, **EXACT)
    assert not found[0][1].isfinite().all()


class Terrain(Springs):
    """Its constants are on the GPU, and it makes further tensors there."""

    def transition(self, state, action):
        heights = torch.linspace(-1, 1, 8, dtype=state.dtype, device=state.device).sin()
        cell = (3.9 * state[:, :1].tanh() + 4).long()
        swapped = action[:, torch.arange(2, device=state.device).flip(0)]
        return super().transition(state, swapped + heights[cell] * torch.ones_like(action))


@pytest.mark.parametrize("default_device", ["cpu", "cuda"])
def test_the_default_analysis(default_device):
    expected = analyze(Terrain(limit=1.5), perceptron("cpu"), backend="eager")
    COMPILED.clear()
    with torch.device(default_device):
        found = analyze(Terrain(limit=1.5), perceptron("cuda"), backend="native")
    assert (found.backend, found.backend_note) == ("native", "")
    assert_same_numbers(found, expected)


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(torch.float32, 1e-3), pytest.param(torch.float64, 1e-9, marks=pytest.mark.slow)],
)
def test_a_robot_that_lands(dtype, tolerance):
    env = gradsweep.envs.PlanarHopper(substeps=4, timestep=1 / 120)
    settings = {"horizon": 16, "trajectories": 40, "keep_gradients": True, "check": False}
    settings |= {"estimators": ["pathwise"], "curvature": ["pathwise"], "step_search": False}
    native, eager = (
        analyze(env, perceptron(device, 11, 3).to(dtype), backend=backend, **settings)
        for backend, device in PLACES
    )
    assert (native.backend, native.backend_note) == ("native", "")
    for name in "trajectory_loss", "pathwise_gradients", "curvature_by_method":
        found, expected = (torch.tensor(x[name].values).nan_to_num() for x in (native, eager))
        assert 0 <= (found - expected).norm() < tolerance * expected.norm(), name


def test_an_lstm_with_a_learned_first_memory():
    make, settings = POLICIES["LSTM cell, learned start"], {"check": False, "step_search": False}
    found, expected = (
        analyze(Springs(), seeded(make, device), backend=backend, **settings)
        for backend, device in PLACES
    )
    assert (found.backend, found.backend_note) == ("native", "")
    assert_same_numbers(found, expected)


def test_blocks_that_run_together():
    found, expected = (
        analyze(Springs(limit=1.5), perceptron(device), backend=backend, block=14)
        for backend, device in PLACES
    )
    assert (found.backend, found.backend_note) == ("native", "")
    assert_same_numbers(found, expected)


def test_the_search_for_jumps_compiles_a_long_step_there_too(monkeypatch):
    monkeypatch.setattr(choice, "OPERATIONS_FOR_NATIVE", 1)
    env = Wrapped(lambda _, a: torch.where(a > 0.2, a + 1, a))
    found, expected = (
        analyze(env, perceptron(device), backend=backend, curvature=[], step_search=False)
        for backend, device in PLACES
    )
    assert any(x.target.on_gpu for x in native_steps.FUNCTIONS.values())
    assert (found.backend, found.jump) == ("native", expected.jump)
    assert found.jump != ""


def test_a_training_with_a_critic():
    settings = {"critic": {"hidden": [4], "passes": 1}, "episode_length": 4, "iterations": 3}
    settings |= {"horizon": 3, "trajectories": 8, "discount": 0.9, "check": False}
    found, expected = (
        gradsweep.train(Springs(1.5), perceptron(device, std="free"), backend=backend, **settings)
        for backend, device in PLACES
    )
    # A backend that was asked for and declines gives a warning.
    assert "native" not in "".join(found.warnings.values)
    assert_same_numbers(found, expected)


def test_auto_does_not_take_it():
    found = analyze(Springs(), perceptron("cuda"), trajectories=2048, curvature=[], check=False)
    assert found.backend == "recorded"


def test_a_wrong_kernel_is_caught(monkeypatch):
    wrong = operations.OPERATIONS["sinh"]._replace(rules=(lambda g, y, x: 2 * g,))
    monkeypatch.setitem(operations.OPERATIONS, "sinh", wrong)
    found = analyze(Wrapped(lambda _, a: a.sinh()), perceptron("cuda"), backend="native")
    COMPILED.clear()
    assert found.backend == "recorded"
    assert "other gradients" in found.backend_note.item()


def test_a_pass_follows_the_work_on_torchs_stream():
    if torch.cuda.get_device_name() == "stand-in":
        pytest.skip("the stand-in has no streams")
    simulator, key = simulator_of(Springs(), perceptron("cuda"), "native")
    expected = simulator.rollout(key).costs
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # A kernel on another stream would start before its inputs have been written.
        torch.cuda._sleep(10**8)
        assert simulator.rollout(key).costs.equal(expected)
    assert_ran_natively(simulator)
