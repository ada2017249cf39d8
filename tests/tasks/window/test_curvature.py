"""Curvature and the step, from the window itself and by replay."""

import copy

import numpy as np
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
    no_bonus,
    plain_losses,
    value_of,
)
from torch import nn

import gradsweep


def surprise(distribution, action):
    return -0.3 * distribution.log_prob(action).sum(1)


def moved(actor, offset):
    actor = copy.deepcopy(actor)
    weights = nn.utils.parameters_to_vector(actor.parameters()) + torch.as_tensor(offset)
    nn.utils.vector_to_parameters(weights, actor.parameters())
    return actor


def replayed(actor, env, critic, bonus=no_bonus, **settings):
    def step(action):
        extra = bonus(window.distribution, action)
        observation, reward, done, info = env.step(action.tanh())
        return observation, reward + extra, done, value_of(critic, info)

    window = gradsweep.Window(actor, discount=DISCOUNT, env=env, step=step, **settings)
    return window


@pytest.mark.parametrize("make", [Actor, RecurrentActor])
def test_a_smooth_window_gives_its_own_second_derivative(make):
    torch.manual_seed(0)
    actor, critic = make(), make_critic()
    direction = torch.randn(sum(p.numel() for p in actor.parameters())).tolist()
    torch.manual_seed(1)
    window = gradsweep.Window(actor, discount=DISCOUNT, direction=direction)
    result = fill(window, Swings(limit=np.inf), critic, 6, surprise).backward("pathwise")

    def loss(distance):
        policy = moved(actor, distance * result.direction.values)
        torch.manual_seed(1)
        return plain_losses(Swings(limit=np.inf), policy, critic, 6, surprise)[0].mean().item()

    assert result.curvature == pytest.approx((loss(1e-4) + loss(-1e-4) - 2 * loss(0)) / 1e-8, 1e-5)
    assert result.slope == pytest.approx((loss(1e-4) - loss(-1e-4)) / 2e-4, 1e-5)
    assert result.simulator_steps == 12 * 6


def test_no_curvature_comes_from_a_kink_or_a_hand_written_backward():
    class Clamped(Swings):
        bound = 0.2

        def move(self, state, action):
            return super().move(state, action.clamp(-self.bound, self.bound))

    class Loose(Clamped):
        bound = 2.0

    torch.manual_seed(0)
    for env, note in (Clamped(), "kink"), (TapedSwings(), "hand-written"), (Loose(), "pathwise"):
        result = fill(gradsweep.Window(Actor()), env, make_critic(), 6).backward()
        assert note in result.curvature_note.item()
        assert np.isfinite(result.curvature) == (note == "pathwise")


@pytest.mark.parametrize(
    ("make", "simulator", "shared"),
    [(Actor, TapedSwings, False), (RecurrentActor, Swings, False), (Actor, Swings, True)],
)
@pytest.mark.filterwarnings("ignore:next_value depends")
def test_a_replay_measures_the_loss_and_leaves_no_trace(make, simulator, shared):
    torch.manual_seed(0)
    actor, env = make(), simulator(1024, limit=np.inf, length=10**6)
    critic = nn.Sequential(actor.trunk, nn.Linear(6, 1).double()) if shared else make_critic()
    window, frozen = replayed(actor, env, critic, surprise), copy.deepcopy(critic)
    fill(window, env, critic, 3, surprise).backward("pathwise")
    first, memory = env.get_state(), window.memory
    fill(window, env, critic, 4, surprise)
    last, generator = env.get_state(), torch.get_rng_state()
    result = window.backward("hybrid")
    assert all(map(torch.equal, (*last, generator), (*env.get_state(), torch.get_rng_state())))

    def losses(distance):
        policy = moved(actor, -distance * result.direction.values)
        env.set_state(first)
        torch.manual_seed(2)
        return plain_losses(env, policy, frozen, 4, surprise, memory)[0].detach()

    falls, bends = losses(0) - losses(result.best_step.item()), losses(0.01) + losses(-0.01)
    bends = (bends - 2 * losses(0)) / 1e-4
    assert result.best_gain > 5 * result.best_gain_se
    assert abs(result.best_gain - falls.mean().item()) < 4 * result.best_gain_se
    assert abs(result.curvature - bends.mean().item()) < 4 * result.curvature_se
    assert result.simulator_steps > 5 * 1024 * 4


def test_a_replay_that_differs_from_the_loop_gives_no_number():
    torch.manual_seed(0)
    actor, env = Actor(), Swings()
    window = fill(gradsweep.Window(actor, env=env), env, make_critic(), 4)  # The loop has a tanh.
    with pytest.warns(gradsweep.GradsweepWarning, match="another reward at step 0"):
        result = window.backward()
    assert np.isnan([result.curvature, result.best_step]).all()
    assert actor.mean.weight.grad.any()

    window, observation = gradsweep.Window(actor, env=env, squash=1), env.initialize_trajectory()
    for _ in range(4):
        observation, reward, done, _ = env.step(window.sample(observation))
        window.record(reward, done)
    assert window.backward().best_step >= 0


def test_a_replay_needs_a_simulator_with_states():
    with pytest.raises(TypeError, match="get_state"):
        gradsweep.Window(Actor(), env=object())
    with pytest.raises(ValueError, match="finite_difference needs more rollouts"):
        gradsweep.Window(Actor(), curvature="finite_difference")
