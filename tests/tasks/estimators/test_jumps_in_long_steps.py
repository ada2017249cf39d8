"""The search runs a long step as native code, and finds what it finds in the user's own."""

import re

import pytest
import torch

import gradsweep
from gradsweep.tasks.backends import choice
from gradsweep.tasks.jumps import native_steps


class Bouncing:
    """A ramp written with `where` at each substep, which is no jump, and a wall, which is one."""

    action_size = 1

    def init(self, n, generator):
        return torch.zeros(n, 1)

    def observe(self, state):
        return state

    def transition(self, state, action):
        for _ in range(8):
            state = state + 0.01 * (action - torch.where(state < 0, 5 * state, 0.0))
        cost = state[:, 0] ** 2 + 30 * (state[:, 0].detach() > 0.1)
        return state, -cost, torch.zeros(len(state), dtype=torch.bool)


class Stairs(Bouncing):
    """Each substep looks up the step of a staircase."""

    def transition(self, state, action):
        heights = torch.arange(9.0)
        for _ in range(8):
            stair = (10 * state + 4.5).clamp(0.5, 8.5).floor().long()
            state = state + 0.01 * action
        return state, state[:, 0] - heights[stair[:, 0]], torch.zeros(len(state), dtype=torch.bool)


@pytest.mark.filterwarnings("ignore::gradsweep.GradsweepWarning")
@pytest.mark.parametrize("env", [Bouncing, Stairs])
def test_native_code_finds_the_same_jumps(monkeypatch, env):
    monkeypatch.setattr(choice, "OPERATIONS_FOR_NATIVE", 0)
    native_steps.FUNCTIONS.clear()
    policy = gradsweep.policies.OpenLoop(1, horizon=8)
    found, expected = (
        gradsweep.analyze(
            env(), policy, horizon=8, trajectories=64, curvature=[], backend=backend
        ).verdict.item()
        for backend in ("auto", "eager")
    )
    assert native_steps.FUNCTIONS
    assert len(set(re.findall(r"\.py:\d+", found))) == 1
    assert found == expected
