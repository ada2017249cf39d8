"""Diagnoses at points where a formula breaks down: the line, the remedy, or no finding."""

from collections import namedtuple

import pytest
import torch
from torch.nn.functional import normalize

import gradsweep
from benchmarks.problems.planted import Hidden, Pure, Rescaled, at, guilty_lines, policy_for


def diagnosed(env, **settings):
    return gradsweep.diagnose(env, policy_for(env), **{"horizon": 8, "trajectories": 32} | settings)


class HalfAngle(Pure):
    def force(self, x, v, u, t):
        square = (v * ~at(t, 3)).square()
        angle = square.sqrt()  # fault
        ratio = (angle / 2).sin() / angle  # fault
        return u - v * torch.where(square > 0, ratio, 0.5)


class Entropy(Hidden):
    """Three NaNs in a row."""

    def cost(self, x, v, u, t):
        share = x * (x > 0)
        root = share.sqrt()  # fault
        log = root.log()  # fault
        ratio = log / root  # fault
        return super().cost(x, v, u, t) + torch.where(share > 1, ratio, 0.0)


class Normalised(Hidden):
    def force(self, x, v, u, t):
        slip = v * ~at(t, 3)
        speed = (slip * slip).sqrt()  # fault
        return u - torch.where(speed > 0, slip / speed * speed.tanh(), 0.0)  # fault


@pytest.mark.parametrize("kind", [HalfAngle, Entropy, Normalised])
def test_a_nan_that_hides_another_has_a_line(kind):
    found = diagnosed(kind()).findings[0]
    assert found.cause == "nonfinite"
    assert found.source in guilty_lines(kind())
    assert "foreign" not in found.detail


class Polar(Pure):
    def force(self, x, v, u, t):
        left, _, right = torch.linalg.svd((2 + x)[:, None, None] * torch.eye(2))  # fault
        return u - (left @ right)[:, 0, 1] - x


class Axes(Hidden):
    def force(self, x, v, u, t):
        _, axes = torch.linalg.eigh((2 + x)[:, None, None] * torch.eye(3))  # fault
        return u - axes[:, 0].sum(1) * x


@pytest.mark.parametrize("kind", [Polar, Axes])
def test_repeated_values_are_named(kind):
    found = diagnosed(kind()).findings[0]
    assert (found.cause, [found.source]) == ("nonfinite", guilty_lines(kind()))
    assert "repeated values" in found.remedy


class StartsAtRest:
    """A puck with dry friction, which is pushed off steadily from step `release` on."""

    action_size, observed = 1, 4

    def __init__(self, release):
        self.release = release

    def init(self, n, generator):
        return torch.zeros(n, 4), torch.zeros(n, 1)

    def observe(self, state):
        return state[0]

    def transition(self, state, action):
        (place, speed), t = state[0].chunk(2, 1), state[1]
        push = torch.cat([action, 3 + 0 * action], 1) * (t >= self.release)
        speed = speed + 0.1 * (push - 0.5 * normalize(speed, dim=1))
        place = place + 0.1 * speed
        return (torch.cat([place, speed], 1), t + 1), -(place - 1).square().sum(1), t[:, 0] < 0


@pytest.mark.parametrize("release", [0, 2])
def test_what_no_action_reaches_is_no_cause(release):
    assert diagnosed(StartsAtRest(release), horizon=16).findings == ()


class NarrowDip(Pure):
    """As in Brax's hopper, a slope that departs from its surroundings in a very narrow range.

    Trajectory 3 takes its first action there. No difference in float32 is fine enough to see it.
    """

    def __init__(self):
        self.first_actions = {}

    def force(self, x, v, u, t):
        slip = u - self.first_actions.setdefault((u.dtype, len(u)), u.detach())
        friction = slip * slip.abs() / (slip.abs() + 1e-5)
        return super().force(x, v, torch.where(at(t, 0, 3), friction, u), t)


class DipAndFault(NarrowDip):
    def force(self, x, v, u, t):
        return super().force(x, v, Rescaled.apply(u, 1 + 2.0 * at(t, 2, 7)), t)


class DipWithoutReplay(NarrowDip):
    """It shows that the dip does fool float32."""

    def force(self, x, v, u, t):
        return super().force(x, v, u, torch.from_numpy(t.detach().numpy()))


@pytest.mark.parametrize(
    ("kind", "places"), [(NarrowDip, []), (DipAndFault, [(2, 7)]), (DipWithoutReplay, [(0, 3)])]
)
def test_a_wrong_derivative_is_reported_only_where_float64_confirms_it(kind, places):
    assert [(x.step, x.trajectory) for x in diagnosed(kind(), horizon=3).findings] == places


@pytest.mark.parametrize("loop", ["while_loop", "fori_loop"])
def test_a_jax_loop_has_the_reason_that_analyze_gives(loop):
    jax = pytest.importorskip("jax")

    State = namedtuple("State", "obs reward done")

    class Solver:
        action_size = 1

        def reset(self, key):
            return State(jax.random.normal(key, (2,)), jax.numpy.zeros(()), jax.numpy.zeros(()))

        def step(self, state, action):
            x = state.obs + action
            if loop == "while_loop":
                x = jax.lax.while_loop(lambda x: x @ x > 1, lambda x: x / 2, x)
            else:
                x = jax.lax.fori_loop(0, (x @ x).astype(int), lambda _, x: x / 2, x)
            return State(x, -x @ x, state.done)

    (reason,) = diagnosed(Solver(), horizon=2).unchecked
    assert "JAX cannot go back through the step" in reason
    assert "lax.scan" in reason
