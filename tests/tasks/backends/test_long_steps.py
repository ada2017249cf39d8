"""A step with many operations is verified on a few steps, and still gives eager's numbers."""

import pytest
from numerics import Springs, analyze, perceptron
from recordings import SMALL, Wrapped, assert_agree, assert_same

from gradsweep.envs import Ant, PlanarHopper
from gradsweep.policies import MLP
from gradsweep.tasks.backends.recording import recorder

pytestmark = pytest.mark.usefixtures("compilations")


@pytest.fixture(autouse=True)
def every_step_is_long(monkeypatch):
    monkeypatch.setattr(recorder, "OPERATIONS_TO_VERIFY", 0)
    recorder.VERIFIED.clear()


def test_only_the_first_steps_are_verified(monkeypatch):
    lengths, verify = [], recorder.verify
    monkeypatch.setattr(
        recorder, "verify", lambda step, run: (lengths.append(len(run.rewards)), verify(step, run))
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
