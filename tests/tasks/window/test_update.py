"""`Window.update`, and the reuse of a window."""

import copy

import pytest
import torch
from shac import (
    DISCOUNT,
    Actor,
    RecurrentActor,
    Swings,
    TapedSwings,
    fill,
    make_critic,
    plain_losses,
)
from torch.distributions import Normal, kl_divergence
from torch.nn.utils import parameters_to_vector

import gradsweep
from gradsweep.tasks.optimizers import reuse

HORIZON = 6
pytestmark = pytest.mark.filterwarnings("ignore::gradsweep.GradsweepWarning")


def entropy(distribution, action):
    return 0.1 * distribution.entropy().sum(1)


def updated(actor, env, critic, windows=3, lr=3e-3, settings=None, **options):
    torch.manual_seed(1)
    actor = copy.deepcopy(actor)
    window = gradsweep.Window(actor, discount=DISCOUNT, curvature=[], **settings or {})
    optimizer = torch.optim.Adam(actor.parameters(), lr)
    for _ in range(windows):
        result = fill(window, env, critic, HORIZON, entropy).update(optimizer, **options)
    assert all(p.grad is None for p in actor.parameters())
    return parameters_to_vector(actor.parameters()).detach(), result


@pytest.mark.parametrize("kind", [Actor, RecurrentActor])
def test_pathwise_without_reuse_is_backward_clipping_and_a_step(kind):
    torch.manual_seed(0)
    actor, critic = kind(), make_critic()
    found, _ = updated(actor, Swings(), critic, estimator="pathwise", reuse=False, max_norm=0.1)
    torch.manual_seed(1)
    env, optimizer, memory = Swings(), torch.optim.Adam(actor.parameters(), 3e-3), None
    for _ in range(3):
        optimizer.zero_grad()
        losses, memory = plain_losses(env, actor, critic, HORIZON, entropy, memory)
        (losses.mean() / HORIZON).backward()
        assert torch.nn.utils.clip_grad_norm_(actor.parameters(), 0.1) > 0.1
        optimizer.step()
        memory = memory.detach() if kind is RecurrentActor else None
    torch.testing.assert_close(found, parameters_to_vector(actor.parameters()), rtol=0, atol=1e-12)


def test_a_hand_written_backward_gives_the_same_updates_with_or_without_an_analysis():
    torch.manual_seed(0)
    actor, critic = Actor(), make_critic()
    wanted, result = updated(actor, Swings(), critic)
    assert result.update_steps > 1
    assert "variance" not in result
    unanalysed = result.loss_se.item()
    found, result = updated(actor, TapedSwings(), critic, settings={"every": 1})
    assert result.variance.sel(estimator="adaptive") > 0
    assert result.loss_se.item() == pytest.approx(unanalysed)
    torch.testing.assert_close(found, wanted, rtol=0, atol=1e-12)


def test_reuse_stops_where_the_policy_has_moved_too_far():
    torch.manual_seed(0)
    _, result = updated(Actor(), Swings(), make_critic(), windows=1, lr=0.3)
    assert result.update_steps == 1
    assert result.update_kl > 2 * reuse.FURTHEST_KL


def test_a_reused_cotangent_is_the_gradient_of_its_surrogate():
    torch.manual_seed(0)
    mean, noise, slope = torch.randn(3, 50, 3, dtype=torch.float64)
    first = reuse.Normals(mean, torch.rand_like(mean) + 0.5)
    now = reuse.Normals(*((x + 0.1 * torch.randn_like(x)).requires_grad_() for x in first))
    sample, before, after = mean + first.std * noise, Normal(*first), Normal(*now)
    ratio = (after.log_prob(sample) - before.log_prob(sample)).sum(1, True).exp().detach()
    ratio = ratio * ((ratio > 0.2) & (ratio < 2))
    same_action = now.mean + now.std * ((sample - now.mean) / now.std).detach()
    penalty, usual = reuse.PENALTY * (slope * first.std).square().mean().sqrt(), first.std[0]
    held = kl_divergence(Normal(now.mean, first.std), before)
    held = held + kl_divergence(Normal(0, now.std), Normal(0, usual))
    held = held + reuse.WIDENING * ((now.mean - mean).detach() / now.std).square() / 2
    wanted = torch.autograd.grad((ratio * slope * same_action + penalty * held).sum(), now)
    with torch.no_grad():
        found = reuse.reused(first, now, noise, reuse.Normals(slope, slope * noise), usual)
        divergence = kl_divergence(before, after).sum(1).mean().item()
        assert reuse.kl_divergence(first, now) == pytest.approx(divergence)
    torch.testing.assert_close(tuple(found), wanted)


@pytest.mark.parametrize(("slope", "least", "most"), [(30, 0.7, 1), (0, 0, 0.3)])
def test_the_std_shrinks_far_only_where_its_noise_is_much_of_the_gradient(slope, least, most):
    class Free(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.log_std = torch.nn.Parameter(torch.zeros(1))

        def forward(self, seen):
            return 0 * seen, self.log_std.exp().expand_as(seen)

    torch.manual_seed(0)
    window = gradsweep.Window(policy := Free(), curvature=[], every=99)
    optimizer, seen = torch.optim.Adam(policy.parameters(), 0.02), torch.zeros(4096, 1)
    for _ in range(20):
        action = window.sample(seen)[:, 0]
        window.record(slope * action - action.square(), seen[:, 0] == 0, next_value=seen[:, 0])
        window.update(optimizer, "pathwise")
    assert least < policy.log_std.exp() < most


def test_a_row_that_is_not_finite_is_left_out():
    class Broken(Swings):
        def step(self, action):
            self.state = self.state.index_fill(0, torch.tensor([3]), torch.nan)
            return super().step(action)

    torch.manual_seed(0)
    found, result = updated(gradsweep.policies.MLP(3, 2, [4]).double(), Broken(), make_critic())
    assert found.isfinite().all()
    assert "1 of 12 rows are not finite" in result.warnings.item()


def test_a_weights_hook_acts_on_every_step():
    actor = Actor()
    actor.mean.weight.register_hook(torch.zeros_like)
    before, optimizer = actor.mean.weight.clone(), torch.optim.SGD(actor.parameters(), 0.01)
    fill(gradsweep.Window(actor, curvature=[]), Swings(), make_critic(), 3).update(optimizer)
    assert actor.mean.weight.equal(before)
