"""A pure simulator gives the same numbers, however it holds its state."""

from dataclasses import InitVar, dataclass
from types import SimpleNamespace

import pytest
import torch

import gradsweep

pytestmark = pytest.mark.filterwarnings("ignore::gradsweep.GradsweepWarning")

QUICK = {"horizon": 4, "trajectories": 8, "check": False}


@dataclass(frozen=True, slots=True)
class Pose:
    x: torch.Tensor
    v: torch.Tensor


@dataclass
class Derived:
    x: torch.Tensor
    v: InitVar[torch.Tensor]

    def __post_init__(self, v):
        self.v = v


class Slider:
    """`make(x=..., v=...)` gives the first state, and `then(state, x=..., v=...)` the next."""

    action_size = 1

    def __init__(self, make=dict, then=None):
        self.make, self.then = make, then or (lambda state, **parts: make(**parts))

    def init(self, n, generator):
        x, v = 0.3 * torch.randn(2, n, generator=generator)
        return self.make(x=x, v=v)

    def observe(self, state):
        parts = [state[k] if isinstance(state, dict) else getattr(state, k) for k in "xv"]
        return torch.stack(parts, 1)

    def transition(self, state, action):
        x, v = self.observe(state).unbind(1)
        v = v + action[:, 0]
        return self.then(state, x=x + 0.3 * v, v=v), 1 - x.square(), x.abs() > 0.6


def assigned(state, **parts):
    state.update(parts)
    return state


FORMS = {
    "a dataclass": Slider(Pose),
    "an attribute that is no field": Slider(Derived),
    "keys in another order": Slider(then=lambda state, x, v: {"v": v, "x": x}),
    "entries that are assigned": Slider(then=assigned),
}


def policy():
    torch.manual_seed(0)
    return torch.nn.Linear(2, 1).double()


def analyze(env, backend="eager"):
    estimators = ["pathwise", "truncate(2)"]
    return gradsweep.analyze(
        env, policy(), warmup=4, estimators=estimators, curvature=[], backend=backend, **QUICK
    )


@pytest.mark.parametrize("form", FORMS)
def test_it_is_recorded_and_restarted_like_a_plain_dict(form):
    found = analyze(FORMS[form], "recorded")
    assert found.backend == "recorded"
    assert found.gradient.values == pytest.approx(analyze(Slider()).gradient.values, rel=1e-9)


def test_a_dataclass_trains_like_a_dict():
    found, wanted = (
        gradsweep.train(env, policy(), critic=True, iterations=2, analyze_every=2, **QUICK).loss
        for env in (Slider(Pose), Slider())
    )
    assert found.equals(wanted)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (Slider(SimpleNamespace), "state is a SimpleNamespace, whose tensors"),
        (Slider(lambda **parts: parts | {"g": torch.ones(3)}), r"state\['g'\] has shape \[3\]"),
        (Slider(then=lambda state, **parts: parts | {"u": parts["v"]}), r"returns state\['u'\]"),
    ],
)
def test_a_state_whose_rows_cannot_restart_is_refused(env, message):
    with pytest.raises((TypeError, ValueError), match=message):
        analyze(env)


def test_an_info_is_not_taken_for_a_time_out():
    class Informs(Slider):
        def transition(self, state, action):
            return *super().transition(state, action), {}

    with pytest.raises(TypeError, match=r"truncated needs shape \[8\], found dict"):
        analyze(Informs())
