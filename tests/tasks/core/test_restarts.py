"""A value is taken where an episode timed out, and never where the simulator has restarted it."""

import pytest
import torch

import gradsweep
from gradsweep.policies import OpenLoop

pytestmark = pytest.mark.filterwarnings("ignore::gradsweep.GradsweepWarning")

QUICK = {"horizon": 3, "trajectories": 8, "sigma": 1e-9, "curvature": [], "check": False}
REFUSAL = "restarts itself when an episode times out"


class Counter:
    """The state goes 1, 2, 3, 4. `shown(reached, late)` is what a step makes of that."""

    action_size = 1

    def __init__(self, shown, limit=3, gain=1.0):
        self.shown, self.limit, self.gain = shown, limit, gain

    def init(self, n, generator):
        return torch.ones(n, 3), torch.zeros(n, 1)

    def observe(self, state):
        return state[0]

    def transition(self, state, action):
        x, clock = state[0] + 1 + self.gain * action, state[1] + 1
        late = clock >= self.limit
        return (self.shown(x, late), clock), 0 * x[:, 0], x[:, 0] > 99, late[:, 0]


def analyze(env, value=lambda x: x[:, 0], **changes):
    policy = OpenLoop(1, 3).double()
    return gradsweep.analyze(env, policy, value=value, **QUICK | changes)


RESTARTS = {
    "to the first state": lambda x, late: torch.where(late, 1.0, x),
    "by a product": lambda x, late: ~late * x + late * 0.5,
    "to a random state": lambda x, late: torch.where(late, torch.rand_like(x), x),
    "of a part": lambda x, late: torch.where(late & (torch.arange(3) == 0), 1.0, x),
}


@pytest.mark.parametrize("kind", RESTARTS)
@pytest.mark.parametrize("changes", [{}, {"horizon": 1, "warmup": 2}, {"horizon": 5}])
def test_a_restart_is_refused(kind, changes):
    with pytest.raises(ValueError, match=REFUSAL):
        analyze(Counter(RESTARTS[kind]), **changes)


@pytest.mark.parametrize("options", [{"limit": 1}, {"gain": 0.0}])
def test_a_restart_is_seen_where_no_action_came_before_it(options):
    with pytest.raises(ValueError, match=REFUSAL):
        analyze(Counter(RESTARTS["to the first state"], **options))


@pytest.mark.parametrize(
    ("options", "loss", "gradient"),
    [({}, -4, [-1, -1, -1]), ({"limit": 1}, -2, [-1, 0, 0]), ({"gain": 0.0}, -4, [0, 0, 0])],
)
def test_without_a_restart_the_value_is_that_of_the_last_state(options, loss, gradient):
    found = analyze(Counter(lambda x, late: x, **options))
    assert found.loss.item() == pytest.approx(loss)
    assert found.gradient.sel(estimator="pathwise").values == pytest.approx(gradient)


def test_a_restart_that_no_value_sees_is_allowed():
    env = Counter(RESTARTS["to the first state"], limit=4)
    assert analyze(env).loss.item() == pytest.approx(-4)
    env.limit = 3
    assert analyze(env, value=None).loss.item() == 0
    with pytest.raises(ValueError, match=REFUSAL):
        analyze(env)


def test_a_floor_is_no_restart():
    """Half of the trajectories lie on it, and have forgotten how they came there."""
    env = Counter(lambda x, late: (x - 1).clamp(min=1.0))
    found = analyze(env, sigma=1.0, trajectories=64)
    assert found.loss.item() < -1


class Delayed(Counter):
    """An action takes effect a step later. The first row times out at once."""

    def init(self, n, generator):
        return torch.ones(n, 3), 2.0 * (torch.arange(n) == 0)[:, None], torch.zeros(n, 1)

    def transition(self, state, action):
        reached, *outcome = super().transition(state, state[2] + 0 * action)
        return (*reached, action), *outcome


def test_a_delay_is_no_restart():
    found = analyze(Delayed(lambda x, late: x), horizon=2)
    assert found.loss.item() == pytest.approx(-(2 + 7 * 3) / 8)
