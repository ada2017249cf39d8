"""A step with many operations is verified on a few steps, and still gives eager's numbers."""

import math
import threading
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from numerics import DEVICE, Springs, analyze, perceptron
from recordings import SMALL, Wrapped, assert_agree, assert_same

from gradsweep.envs import Ant, PlanarHopper
from gradsweep.policies import MLP
from gradsweep.tasks.backends import choice
from gradsweep.tasks.backends.recording import recorder
from gradsweep.tasks.backends.recording.step import Recording
from gradsweep.tasks.compiler.native.probe import KernelProbe
from gradsweep.tasks.core.step import Carry

pytestmark = pytest.mark.usefixtures("compilations")
ON_A_CPU = pytest.mark.skipif(DEVICE != "cpu", reason="only there do kernels stand in")


@pytest.fixture(autouse=True)
def every_step_is_long(monkeypatch):
    monkeypatch.setattr(recorder, "OPERATIONS_TO_VERIFY", 0)
    recorder.VERIFIED.clear()


def test_only_the_first_steps_are_verified(monkeypatch):
    lengths, verify = [], recorder.verify
    monkeypatch.setattr(
        recorder, "verify", lambda *xs: (lengths.append(len(xs[1].rewards)), verify(*xs))
    )
    assert_agree(Springs(limit=1.0), perceptron(), 1e-9, value=lambda x: x[:, 0] ** 2, discount=0.9)
    assert lengths == [2]


def kick_at_step_four(env, action):
    env.steps += 1
    return 3 * action if env.steps == 4 else action


@pytest.mark.parametrize(
    ("change", "failure"),
    [(kick_at_step_four, "Python state"), (lambda _, a: a if a.max() > 0 else -a, "value")],
)
def test_a_refused_step_still_runs_the_whole_horizon(change, failure):
    assert_agree(Wrapped(change), perceptron(), 1e-9, failure)


def test_a_step_that_overwrites_its_start_is_not_cut_short():
    class InPlace(Springs):
        def transition(self, state, action):
            after, *outcome = super().transition(state.mul_(0.5), action)
            return after.clone(), *outcome

        def observe(self, state):
            return state.clone()

    found, plain = (analyze(InPlace(), perceptron(), backend=x, **SMALL) for x in ("auto", "eager"))
    assert_same(found, plain, 1e-9, "")
    assert "`torch.Tensor.mul_` at test_long_steps.py" in found.backend_note.item()


@pytest.mark.parametrize(("robot", "seen"), [(PlanarHopper, 11), (Ant, 37)])
def test_the_recorded_backend_takes_a_robot_with_its_curvature(robot, seen):
    env = robot(substeps=2, timestep=0.004)
    policy, settings = MLP(seen, env.action_size, [4]), SMALL | {"horizon": 3, "check": False}
    found, plain = (
        analyze(env, policy, backend=x, curvature=["pathwise"], step_search=False, **settings)
        for x in ("recorded", "eager")
    )
    assert (found.backend, found.backend_note) == ("recorded", "")
    assert_same(found, plain, 1e-9, "")


def test_another_batch_size_is_not_verified_again(monkeypatch):
    verify = mock.Mock(wraps=recorder.verify)
    monkeypatch.setattr(recorder, "verify", verify)
    assert_agree(Springs(limit=1.0), perceptron(), 1e-9, block=11)
    assert verify.call_count == 1


class Counting(Springs):
    calls = 0

    def transition(self, state, action):
        self.calls += 1  # Counting
        return super().transition(state, action)


class Locking(Springs):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()

    def transition(self, state, action):
        with self.lock:  # Locking
            return super().transition(state, action)


class Gusty(Springs):
    def transition(self, state, action):
        gust = np.random.normal()  # Gusty
        return super().transition(state, action + gust)


class Noisy(Springs):
    def transition(self, state, action):
        noise = torch.randn_like(action)  # Noisy
        return super().transition(state, action + noise)


class Outside(Springs):
    def transition(self, state, action):
        math.gain = getattr(math, "gain", 1.0) + 0.01  # No fingerprint looks into this module.
        push = action * math.gain  # Outside
        return super().transition(state, push)


class Hooked(Springs):
    def transition(self, state, action):  # Hooked
        if (action := action + 0).grad_fn:
            action.grad_fn.register_prehook(lambda given: (2 * given[0],))
        return super().transition(state, action)


@pytest.mark.parametrize(
    ("env", "name"),
    [
        (Counting, "calls"),
        (Locking, "lock"),
        (Gusty, "random"),
        (Noisy, "torch.randn_like"),
        (Outside, "torch.Tensor.mul"),
        (Hooked, "Hooked.transition"),
    ],
)
def test_a_decline_names_the_users_line(env, name):
    lines = Path(__file__).read_text().splitlines()
    line = 1 + next(k for k, x in enumerate(lines) if x.endswith(f"# {env.__name__}"))
    result = analyze(env(), perceptron(), curvature=[], step_search=False, check=False, **SMALL)
    assert result.backend == "eager"
    assert f"`{name}` at test_long_steps.py:{line}" in result.backend_note.item()


class DetachedAtFirst(Springs):
    def transition(self, state, action):
        after, *outcome = super().transition(state, action)
        return after if state.requires_grad else after.detach(), *outcome


def natively(env):
    own = {"curvature": [], "step_search": False, "check": False}
    return analyze(env, perceptron(), **SMALL | own | {"backend": "native"})


@pytest.fixture
def replays(monkeypatch):
    """Of a simulator that is being verified, whose kernels may stand in for it."""
    found, call = [], Recording.__call__

    def counted(recording, *inputs):
        found.extend([recording] * isinstance(recording.result[0], Carry))
        return call(recording, *inputs)

    monkeypatch.setattr(choice, "OPERATIONS_FOR_NATIVE", 0)
    monkeypatch.setattr(Recording, "__call__", counted)
    return found


@ON_A_CPU
def test_kernels_that_agree_with_the_users_code_spare_the_replay(replays):
    assert natively(Springs(limit=1.0)).backend == "native"
    assert not replays


@ON_A_CPU
def test_a_trajectory_across_a_kink_is_tried_again_nearby(replays, monkeypatch):
    adjoint, calls = KernelProbe.adjoint, []

    def wrong_at_first(*arguments):
        calls.append(found := adjoint(*arguments))
        for x in filter(torch.is_floating_point, found):
            x[0] *= 2 if len(calls) == 1 else 1
        return found

    monkeypatch.setattr(KernelProbe, "adjoint", wrong_at_first)
    assert natively(Springs(limit=100.0)).backend == "native"
    assert len(calls) >= 4  # Both steps, twice.
    assert not replays


@ON_A_CPU
def test_kernels_that_round_otherwise_leave_the_verdict_to_the_replay(replays, monkeypatch):
    adjoint = KernelProbe.adjoint
    monkeypatch.setattr(KernelProbe, "adjoint", lambda *xs: [x * (1 + 1e-8) for x in adjoint(*xs)])
    assert natively(Springs(limit=1.0)).backend == "native"
    assert replays


@ON_A_CPU
@pytest.mark.filterwarnings("ignore::gradsweep.GradsweepWarning")
@pytest.mark.parametrize(
    ("env", "fault"), [(Outside, "values"), (Hooked, "gradients"), (DetachedAtFirst, "gradients")]
)
def test_kernels_pass_no_step_that_the_replay_would_refuse(replays, env, fault):
    result = natively(env())
    assert result.backend == "eager"
    assert f"gives other {fault}" in result.backend_note.item()


def test_the_coarsest_type_is_followed_through_a_write_into_a_view():
    def through_a_buffer(state):
        buffer, table = torch.zeros_like(state), torch.ones(3, dtype=torch.bfloat16) * 2
        buffer[:, 0] = state[:, 1]
        return buffer.float().double() * table

    recording = Recording(through_a_buffer, (torch.ones(2, 3, dtype=torch.float64),), [])
    assert recording.dtypes == {torch.float64, torch.float32}
