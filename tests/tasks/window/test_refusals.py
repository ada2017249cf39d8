"""Loops that would give a plausible wrong gradient, and plain misuse."""

import numpy as np
import pytest
import torch
from shac import (
    DISCOUNT,
    Actor,
    Swings,
    fill,
    flat_grad,
    gradient_of,
    make_critic,
    plain_losses,
    value_of,
)
from torch import nn

import gradsweep


@pytest.fixture
def actor():
    torch.manual_seed(0)
    return Actor()


def run(window, env=None, see=lambda x: x, act=torch.tanh, pay=lambda x: x, critic=None):
    env = env or Swings()
    observation = env.observe()
    for _ in range(4):
        observation, reward, done, info = env.step(act(window.sample(see(observation))))
        window.record(pay(reward), done, critic and critic(info))
    return window


def test_a_critic_on_the_actors_trunk_is_held_fixed(actor):
    head = nn.Linear(6, 1).double()
    torch.manual_seed(1)
    window = gradsweep.Window(actor, discount=DISCOUNT)
    with pytest.warns(gradsweep.GradsweepWarning, match="held fixed"):
        fill(window, Swings(), nn.Sequential(actor.trunk, head), 4).backward("pathwise")
    frozen = Actor()
    frozen.load_state_dict(actor.state_dict())
    torch.manual_seed(1)
    losses, _ = plain_losses(Swings(), actor, nn.Sequential(frozen.trunk, head), 4)
    np.testing.assert_allclose(flat_grad(actor), gradient_of(losses.mean(), actor), rtol=1e-9)


def test_a_graph_from_the_last_window_is_cut_at_the_start(actor):
    def second(detach):
        torch.manual_seed(1)
        env = Swings()
        run(gradsweep.Window(actor), env).backward("pathwise")
        env.state = env.state.detach() if detach else env.state
        return run(gradsweep.Window(actor), env).backward("pathwise").gradient

    with pytest.warns(gradsweep.GradsweepWarning, match="earlier window"):
        np.testing.assert_allclose(second(False), second(True), rtol=1e-12)


def test_an_encoder_outside_the_policy_is_refused_unless_it_is_frozen(actor):
    encoder = nn.Linear(3, 3).double()
    with pytest.raises(ValueError, match="Put the encoder inside the policy"):
        run(gradsweep.Window(actor), see=encoder).backward()
    run(gradsweep.Window(actor), see=encoder.requires_grad_(False)).backward()
    actor.encoder = encoder.requires_grad_(True)
    with pytest.raises(ValueError, match="an observation depends on the policy's weights"):
        run(gradsweep.Window(actor), see=encoder).backward()


def test_a_learned_simulator_is_no_encoder(actor):
    gain = nn.Parameter(torch.ones((), dtype=torch.float64))
    run(gradsweep.Window(actor), act=lambda x: gain * x).backward("pathwise")
    assert gain.grad is None


def test_a_reward_that_reaches_the_weights_is_refused(actor):
    window = run(gradsweep.Window(actor), pay=lambda x: x + actor.log_std.bias.sum())
    with pytest.raises(ValueError, match=r"window\.distribution"):
        window.backward("score")


def test_an_action_from_the_distribution_is_refused(actor):
    window = gradsweep.Window(actor)
    with pytest.raises(ValueError, match="reaches the simulator"):
        run(window, act=lambda _: window.distribution.rsample()).backward()


def test_a_policy_that_changes_inside_the_window_is_refused(actor):
    window = run(gradsweep.Window(actor))
    actor.mean.bias.data += 1e-9
    with pytest.raises(ValueError, match=r"mean\.bias changed"):
        window.backward()

    actor.register_buffer("centre", torch.zeros(3, dtype=torch.float64))
    actor.register_forward_pre_hook(lambda module, inputs: inputs[0] - module.centre)

    def update(observation):
        actor.centre += 1e-6 * observation.detach().mean(0)
        return observation

    with pytest.raises(ValueError, match=r"centre changed.*normaliser"):
        run(window, see=update).backward()


def test_pathwise_declines_where_a_part_of_the_graph_is_missing(actor):
    critic = make_critic()
    for keywords, reason in [
        ({"critic": lambda info: value_of(critic, info).detach()}, "next_value has no gradient"),
        ({"critic": lambda info: value_of(critic, info), "pay": torch.detach}, "only the critic"),
        ({"act": torch.detach}, "disconnected"),
    ]:
        window = run(gradsweep.Window(actor), **keywords)
        with pytest.raises(gradsweep.UnsupportedError, match=reason):
            window.backward("pathwise")
    with pytest.warns(gradsweep.GradsweepWarning, match="disconnected"):
        result = window.backward("hybrid")
    np.testing.assert_allclose(flat_grad(actor), result.gradient.sel(estimator="score"))
    with torch.no_grad(), pytest.raises(ValueError, match="gradients turned off"):
        run(window).backward("pathwise")
    with pytest.warns(gradsweep.GradsweepWarning, match="carry no gradient"):
        run(window, see=torch.detach).backward("pathwise")


def test_a_loop_that_falls_back_on_the_score_by_mistake_is_told(actor):
    window, critic = gradsweep.Window(actor), make_critic()
    run(window, critic=lambda info: value_of(critic, info).detach())
    with pytest.warns(gradsweep.GradsweepWarning, match="only the score.*outside torch.no_grad"):
        window.update(torch.optim.SGD(actor.parameters()))
    with torch.no_grad():
        run(window)
    with pytest.warns(gradsweep.GradsweepWarning, match="only the score.*call clear"):
        run(window).backward()


@pytest.mark.parametrize("third", [torch.zeros(12, dtype=torch.bool), {}])
def test_a_steps_own_outputs_are_not_taken_for_a_value(actor, third):
    window = gradsweep.Window(actor)
    window.sample(Swings().observe())
    with pytest.raises(TypeError, match="its next_value is"):
        window.record(torch.ones(12), torch.zeros(12), third)


def test_calls_out_of_order(actor):
    window, observation = gradsweep.Window(actor), Swings().observe()
    with pytest.raises(RuntimeError, match="needs a sample"):
        window.record(torch.zeros(12))
    window.sample(observation)
    with pytest.raises(RuntimeError, match="called twice"):
        window.sample(observation)
    with pytest.raises(RuntimeError, match="has no record"):
        window.backward()
    window.clear()
    run(window).backward()
    with pytest.raises(RuntimeError, match="no window to go back through"):
        window.backward()


def test_wrong_arguments_lose_nothing(actor):
    window, env = gradsweep.Window(actor), Swings()
    with pytest.raises(ValueError, match="at least 2 environments"):
        window.sample(env.observe()[:1])
    with pytest.raises(ValueError, match=r"noise needs shape \[12, 2\]"):
        window.sample(env.observe(), noise=torch.zeros(12))
    _, reward, done, _ = env.step(window.sample(env.observe()))
    for arguments, name in [
        ((reward.sum(), done), "reward"),
        ((reward, done[:3]), "done"),
        ((reward, done, torch.zeros(12, 2)), "next_value"),
    ]:
        with pytest.raises(ValueError, match=rf"{name} needs shape \[12\]"):
            window.record(*arguments)
    window.record(reward[:, None], done.long())
    with pytest.raises(ValueError, match="has 12 rows"):
        window.sample(env.observe()[:5])
    with pytest.raises(ValueError, match="did you mean 'hybrid'"):
        window.backward("hybird")
    assert window.backward().loss == pytest.approx(-reward.mean().item())


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"every": 0}, "at least 1"),
        ({"warmup": 3}, "no warmup"),
        ({"baseline": "zero_noise"}, "second rollout"),
        ({"horizon": 5}, "this window's is 4"),
    ],
)
def test_settings_that_a_window_cannot_follow(actor, keywords, message):
    with pytest.raises(ValueError, match=message):
        run(gradsweep.Window(actor, **keywords)).backward()
