"""Remedies in a window with resets, against their definitions."""

import numpy as np
import pytest
import torch
from shac import (
    DISCOUNT,
    Actor,
    Swings,
    TapedSwings,
    fill,
    flat_grad,
    gradient_of,
    make_critic,
    value_of,
)

import gradsweep

HORIZON = 7


def surprise(distribution, action):
    return -0.3 * distribution.log_prob(action).sum(1)


def by_definition(name, actor, critic):
    env, loss, weight = Swings(), 0.0, torch.ones(12, dtype=torch.float64)
    for t in range(HORIZON):
        if name == "decay(0.8)":
            env.state = 0.8 * env.state + 0.2 * env.state.detach()
        if name == "truncate(3)" and t % 3 == 0:
            env.state = env.state.detach()
        seen = env.observe()
        distribution = actor(seen.detach() if name == "detach_observation" else seen)
        action = distribution.rsample()
        _, reward, done, info = env.step(action.tanh())
        closes = done | (t == HORIZON - 1 or (name == "truncate(3)" and t % 3 == 2))
        closing = DISCOUNT * value_of(critic, info) * closes
        loss = loss - weight * (reward + surprise(distribution, action) + closing)
        weight = torch.where(done, 1.0, DISCOUNT * weight)
    rows = torch.stack([gradient_of(x, actor) for x in loss])
    if name == "trajectory_clip(3)":
        rows = rows * (3 / rows.norm(dim=1, keepdim=True)).clamp(max=1)
    return rows.mean(0)


@pytest.mark.parametrize("simulator", [Swings, TapedSwings])
@pytest.mark.parametrize(
    "name", ["decay(0.8)", "truncate(3)", "detach_observation", "trajectory_clip(3)"]
)
def test_a_remedy_equals_its_definition_with_or_without_an_analysis(name, simulator):
    torch.manual_seed(0)
    actor, critic = Actor(), make_critic()
    torch.manual_seed(1)
    wanted = by_definition(name, actor, critic)
    window = gradsweep.Window(actor, discount=DISCOUNT, every=2)
    for _ in range(2):
        actor.zero_grad()
        torch.manual_seed(1)
        fill(window, simulator(), critic, HORIZON, surprise).backward(name)
        np.testing.assert_allclose(flat_grad(actor), wanted, rtol=1e-9, atol=1e-12)


def test_a_single_backward_pass_goes_to_the_chosen_remedy():
    result = fill(gradsweep.Window(Actor()), TapedSwings(), make_critic(), 4).backward("decay(0.5)")
    assert "only once" in result.estimator_note.sel(estimator="pathwise").item()
    assert result.variance.sel(estimator=["score", "decay(0.5)"]).notnull().all()


def test_gae_takes_the_recorded_values():
    torch.manual_seed(0)
    actor, critic, env = Actor(), make_critic(), Swings()
    window, steps = gradsweep.Window(actor), []
    for _ in range(HORIZON):
        seen = env.initialize_trajectory()
        action = window.sample(seen).detach()
        _, reward, done, info = env.step(action)
        window.record(reward, done, value := value_of(critic, info).detach())
        steps.append((actor(seen).log_prob(action).sum(1), reward, done, value))
    with pytest.warns(gradsweep.GradsweepWarning, match="disconnected"):
        window.backward("gae(0.5)")

    surrogate, later = 0.0, steps[-1][3]
    for t in reversed(range(HORIZON)):
        log_prob, reward, done, value = steps[t]
        later = reward + torch.where(done, value, (value + later) / 2)
        others = (later.sum() - later) / 11
        baseline = torch.where(steps[t - 1][2], others, steps[t - 1][3]) if t else others
        surrogate = surrogate - log_prob * (later - baseline)
    np.testing.assert_allclose(flat_grad(actor), gradient_of(surrogate.mean(), actor), rtol=1e-9)


def test_a_remedy_that_needs_the_state_declines():
    window = fill(gradsweep.Window(Actor()), Swings(), make_critic(), 4)
    with pytest.raises(ValueError, match="hides its state"):
        window.backward("state_clip(3)")
