"""A note on the form of a state names the entry and the change."""

import pytest
import torch

import gradsweep


class Drift:
    action_size = 1

    def __init__(self, extra, then):
        self.extra, self.then = extra, then

    def init(self, n, generator):
        return {"x": torch.randn(n, 1, generator=generator), "extra": self.extra(n)}

    def observe(self, state):
        return state["x"]

    def transition(self, state, action):
        x = state["x"] + action
        return {"x": x, "extra": self.then(state["extra"])}, -x[:, 0].square(), x[:, 0] > 99


@pytest.mark.filterwarnings("ignore::gradsweep.GradsweepWarning")
@pytest.mark.parametrize(
    ("env", "note"),
    [
        (Drift(lambda n: None, lambda x: x), ""),
        (Drift(lambda n: 0, lambda x: x + 1), "a Python int. If it changes, make it a tensor"),
        (Drift(torch.arange, lambda x: x + 0.1), "state['extra'] goes from torch.int64 [8] to"),
    ],
)
def test_the_note(env, note):
    own = {"horizon": 3, "trajectories": 8, "curvature": [], "check": False, "backend": "recorded"}
    result = gradsweep.analyze(env, torch.nn.Linear(1, 1), **own)
    assert note in result.backend_note.item()
    assert result.backend == ("eager" if note else "recorded")
