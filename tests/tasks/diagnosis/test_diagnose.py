"""Each planted fault is the one finding, at its own step and line. Sound simulators have none."""

import pytest
import torch

import gradsweep
from benchmarks.problems import planted

SMALL = {"horizon": 14, "trajectories": 32}


def diagnosed(env, **settings):
    return gradsweep.diagnose(env, planted.policy_for(env), **SMALL | settings)


@pytest.mark.parametrize("kind", planted.FAULTY, ids=lambda kind: kind.__name__)
def test_a_planted_fault_is_the_only_finding(kind):
    env = kind()
    (found,) = diagnosed(env).findings
    assert found.cause == env.cause
    if env.when is not None:
        assert abs(found.step - env.when) <= (env.cause == "explosion")
    assert env.row in (None, found.trajectory)
    assert env.entry in (None, found.entry)
    if lines := planted.guilty_lines(env):
        assert found.source in lines
    assert found.source == "" or found.source.startswith("planted.py:")


@pytest.mark.parametrize("kind", planted.SOUND, ids=lambda kind: kind.__name__)
def test_a_sound_simulator_has_no_finding(kind):
    found = diagnosed(kind(), horizon=10)
    assert found.findings == ()
    assert repr(found) == "No fault found."


def test_the_callers_objects_are_left_alone():
    env = planted.FarFromTheOrigin()
    policy = planted.policy_for(env)
    weights = [(x, x.detach().clone()) for x in policy.parameters()]
    generator = torch.get_rng_state()
    gradsweep.diagnose(env, policy, horizon=3, trajectories=16)
    assert torch.get_rng_state().equal(generator)
    for now, (same, values) in zip(policy.parameters(), weights, strict=True):
        assert now is same
        assert now.grad is None
        assert now.dtype == torch.float32
        assert now.equal(values)
