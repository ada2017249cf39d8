"""What a failed quick check rules out, and what must not fail one."""

from collections import namedtuple

import pytest
import torch

import gradsweep
from benchmarks.problems import planted
from benchmarks.problems.planted import Hidden, Pure, Rescaled, policy_for
from gradsweep.tasks.diagnosis.checks import quick_failures
from gradsweep.tasks.spec.settings import Settings

SMALL = {"horizon": 14, "trajectories": 16}


def quick(env, **settings):
    found = quick_failures(env, policy_for(env), Settings(**SMALL | settings))
    return [(finding.check, finding.rules_out) for finding in found]


class DetachedAtTheEnd(Pure):
    """Over three steps the cost of the actions hides all that the cut loses."""

    def cost(self, x, v, u, t):
        return super().cost(x, v, u, t) + 1000 * u.square()

    def transition(self, state, action):
        state, reward, done = super().transition(state, action)
        return state.detach(), reward, done


class DetachedAfterObserving(Hidden):
    """Its reward comes too late for the quick checks."""

    def cost(self, x, v, u, t):
        return super().cost(x, v, u, t) * (t == 13)

    def step(self, action):
        outcome = super().step(action)
        self.x, self.v = self.x.detach(), self.v.detach()
        return outcome


class AllDetached(Pure):
    def transition(self, state, action):
        return [x.detach() for x in super().transition(state, action)]


@pytest.mark.parametrize("kind", [DetachedAtTheEnd, DetachedAfterObserving, AllDetached])
def test_a_cut_at_the_end_of_the_step_rules_out_pathwise(kind):
    assert quick(kind()) == [("connected" if kind is AllDetached else "gradient", "pathwise")]


@pytest.mark.parametrize(
    ("factor", "ruled_out"),
    [(1.04, "nothing"), (0.92, "nothing"), (2.0, "pathwise"), (-1.0, "pathwise")],
)
def test_only_a_gradient_that_is_far_off_is_ruled_out(factor, ruled_out):
    class Off(Hidden):
        def force(self, x, v, u, t):
            return super().force(x, v, Rescaled.apply(u, factor), t)

    assert quick(Off()) == [("gradient", ruled_out)]


@pytest.mark.parametrize(
    "kind",
    [x for x in planted.FAULTY if x.cause in ("jump", "explosion", "precision")] + planted.SOUND,
    ids=lambda kind: kind.__name__,
)
def test_chaos_kinks_jumps_and_rounding_fail_no_quick_check(kind):
    assert [quick(kind(), seed=seed) for seed in range(3)] == [[]] * 3


class SkipsTheFloor(Pure):
    """It lands long after the three steps of the quick checks."""

    def move(self, x, v, u, t):
        v = v + 0.1 * (u - 5)
        if not u.requires_grad:  # fault
            v = torch.where(x < -2, v.abs(), v)
        return x + 0.1 * v, v


class SofterForTraining(Hidden):
    def force(self, x, v, u, t):
        stiffness = 5 if u.grad_fn is None else 1  # fault
        return u - stiffness * x


class FloorOnlyInEvaluation(Hidden):
    def move(self, x, v, u, t):
        v = v + 0.1 * (u - 5)
        if not torch.is_grad_enabled():
            v = torch.where(x < -2, v.abs(), v)  # fault
        return x + 0.1 * v, v


class ForcesByAutograd(Pure):
    def force(self, x, v, u, t):
        x = x if x.requires_grad else x.clone().requires_grad_()
        return u + torch.autograd.grad(x.cos().sum(), x, create_graph=True)[0]


def test_asking_for_a_graph_to_take_forces_is_no_fault():
    assert quick(ForcesByAutograd()) == []


@pytest.mark.parametrize("kind", [SkipsTheFloor, SofterForTraining, FloorOnlyInEvaluation])
def test_values_that_change_with_gradients_on_are_found(kind):
    env = kind()
    assert quick(env) == [("gradients on", "pathwise")]
    checks = gradsweep.check(env, policy_for(env), **SMALL)
    (failed,) = (finding for finding in checks if finding.status == "failed")
    assert failed.check == "gradients on"
    assert planted.guilty_lines(env)[0] in failed.detail
    assert "gradients on" in repr(gradsweep.diagnose(env, policy_for(env), **SMALL))


class ShuffledForces(Pure):
    """Chaotic, with forces that are summed in a new order each time, as on a GPU."""

    def __init__(self):
        self.order = torch.Generator().manual_seed(0)

    def total(self, parts):
        rows = torch.arange(len(parts)).repeat_interleave(parts.shape[1])
        order = torch.randperm(len(rows), generator=self.order)
        return parts.new_zeros(len(parts)).index_add(0, rows[order], parts.flatten()[order])

    def move(self, x, v, u, t):
        v = 0.5 * v + self.total((x[:, None] + torch.linspace(0, 1, 8)).sin()) + 0.1 * u
        return x + v, v


class ShuffledColumns(ShuffledForces):
    def total(self, parts):
        return sum(parts[:, k] for k in torch.randperm(parts.shape[1], generator=self.order))


@pytest.mark.parametrize("kind", [ShuffledForces, ShuffledColumns])
def test_a_varying_order_of_sums_is_named_and_rules_out_nothing(kind):
    env = kind()
    checks = gradsweep.check(env, policy_for(env), **SMALL)
    (failed,) = (finding for finding in checks if finding.status == "failed")
    assert (failed.check, failed.rules_out) == ("replay", "nothing")
    assert "order of a sum" in failed.remedy
    assert "right on average" in failed.remedy
    assert checks["leakage"].status == "passed"
    assert quick(env) in ([], [("replay", "nothing")])


def test_a_varying_order_of_sums_hides_no_leak():
    class Leaky(ShuffledForces):
        def move(self, x, v, u, t):
            return super().move(x - 0.3 * x.mean(), v, u, t)

    assert ("leakage", "all") in quick(Leaky())


@pytest.mark.parametrize(("noise", "drag", "ruled_out"), [(0.1, 1.0, "nothing"), (0.0, 0.5, "all")])
def test_a_reset_that_only_shifts_the_others_noise_rules_out_nothing(noise, drag, ruled_out):
    class Resets(Hidden):
        def step(self, action):
            _, reward, _, info = super().step(action)
            done = action[:, 0] > 0.4
            self.x = self.x.masked_scatter(done, torch.rand(int(done.sum())))
            self.v = self.v.where(~done, 0.0) * drag ** done.sum()
            return self.observe() + noise * torch.randn(32, 2), reward, done, info

    assert quick(Resets()) == [("reset", ruled_out)]


def test_a_crash_of_the_checks_rules_out_nothing():
    class OnlyWithAGraph(Pure):
        def force(self, x, v, u, t):
            u.retain_grad()
            return u

    assert quick(OnlyWithAGraph()) == [("quick checks", "nothing")]


@pytest.mark.parametrize("factor", [1.0, 3.0])
def test_the_simulator_is_left_in_its_current_state(factor):
    class Resumable(Hidden):
        def force(self, x, v, u, t):
            return super().force(x, v, Rescaled.apply(u, factor), t)

        def get_state(self):
            return self.x, self.v, self.t

        def set_state(self, state):
            self.x, self.v, self.t = state

    env = Resumable()
    env.reset()
    env.step(torch.ones(32, 1))
    before = torch.stack(env.get_state())
    assert quick(env, start="current") == [("gradient", "pathwise")] * (factor != 1)
    torch.testing.assert_close(torch.stack(env.get_state()), before, rtol=0, atol=0)
    assert not env.x.requires_grad


def test_a_stop_gradient_in_jax_leads_the_analysis():
    jax = pytest.importorskip("jax")
    State = namedtuple("State", "obs reward done")

    class Stopped:
        action_size = 1

        def reset(self, key):
            return State(jax.random.normal(key, (2,)), jax.numpy.zeros(()), jax.numpy.zeros(()))

        def step(self, state, action):
            x = state.obs + 0.1 * action
            return State(jax.lax.stop_gradient(x), -x @ x - 100 * action @ action, state.done)

    env = Stopped()
    with pytest.warns(UserWarning, match="none passes from one step to the next"):
        result = gradsweep.analyze(
            env, policy_for(env), horizon=4, trajectories=64, curvature=[], backend="eager"
        )
    assert result.recommended != "pathwise"
