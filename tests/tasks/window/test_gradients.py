"""A window's gradients against a self-written SHAC loop, in float64."""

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
    flat_grad,
    gradient_of,
    make_critic,
    no_bonus,
    plain_losses,
    value_of,
)
from torch import nn
from torch.distributions import Beta, Categorical

import gradsweep

HORIZON = 7


def close(found, wanted):
    np.testing.assert_allclose(found, wanted, rtol=1e-9, atol=1e-12)


def entropy(distribution, action):
    return 0.3 * distribution.entropy().sum(1)


def surprise(distribution, action):
    return -0.3 * distribution.log_prob(action).sum(1)


def sampled_entropy(distribution, action):
    return surprise(distribution, distribution.rsample())


class BetaActor(Actor):
    def forward(self, observation):
        hidden = self.trunk(observation)
        return Beta(1.5 + self.mean(hidden).exp(), 1.5 + self.log_std(hidden).exp())


CASES = {
    "shac": (Actor, no_bonus),
    "entropy": (Actor, entropy),
    "log_prob": (lambda: Actor(squashed=True), surprise),
    "sapo": (lambda: Actor(squashed=True), sampled_entropy),
    "beta": (BetaActor, entropy),
    "recurrent": (RecurrentActor, surprise),
}


@pytest.mark.parametrize("simulator", [Swings, TapedSwings])
@pytest.mark.parametrize("case", CASES)
def test_training_follows_the_plain_loop(case, simulator):
    torch.manual_seed(0)
    make, bonus = CASES[case]
    ours, critic, envs = make(), make_critic(), (simulator(), simulator())
    theirs, memory = copy.deepcopy(ours), None
    optimizers = [torch.optim.SGD(x.parameters(), 0.05) for x in (ours, theirs)]
    window = gradsweep.Window(ours, discount=DISCOUNT, every=2)
    for update in range(3):
        torch.manual_seed(update)
        result = fill(window, envs[0], critic, HORIZON, bonus).backward("pathwise")
        after = torch.get_rng_state()
        torch.manual_seed(update)
        losses, memory = plain_losses(envs[1], theirs, critic, HORIZON, bonus, memory)
        memory = memory.detach() if case == "recurrent" else None
        losses.mean().backward()

        assert after.equal(torch.get_rng_state())
        assert ("variance" in result) == (update != 1)
        close(result.loss, losses.mean().item())
        close(flat_grad(ours), flat_grad(theirs))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def test_each_row_has_the_gradients_of_the_definitions():
    torch.manual_seed(0)
    actor, critic = Actor(), make_critic()
    torch.manual_seed(1)
    window = gradsweep.Window(actor, discount=DISCOUNT, keep_gradients=True)
    result = fill(window, Swings(), critic, HORIZON, surprise).backward("score")
    torch.manual_seed(1)
    losses, _ = plain_losses(Swings(), actor, critic, HORIZON, surprise)
    pathwise = torch.stack([gradient_of(loss, actor) for loss in losses])
    close(result.pathwise_gradients, pathwise)
    close(result.variance.sel(estimator="pathwise"), pathwise.var(0).sum())

    torch.manual_seed(1)
    env, steps, weight = Swings(), [], torch.ones(12, dtype=torch.float64)
    observation = env.observe()
    for t in range(HORIZON):
        distribution = actor(observation)
        action = distribution.rsample().detach()
        observation, reward, done, info = env.step(action.tanh())
        closing = DISCOUNT * value_of(critic, info).detach() * (done | (t == HORIZON - 1))
        cost = -weight * (reward + surprise(distribution, action) + closing)
        steps.append((distribution.log_prob(action).sum(1), cost, done))
        weight = torch.where(done, 1.0, DISCOUNT * weight)
    assert sum(done.sum() for _, _, done in steps) > 12
    surrogate = later = 0.0
    for log_prob, cost, done in reversed(steps):
        later = cost.detach() + later * ~done
        surrogate = surrogate + log_prob * (later - (later.sum() - later) / 11) + cost
    score = torch.stack([gradient_of(x, actor) for x in surrogate])
    close(result.score_gradients, score)
    close(flat_grad(actor), score.mean(0))


@pytest.mark.parametrize("bonus", [entropy, surprise])
def test_unbiased_estimators_agree_with_resets_a_critic_and_a_bonus(bonus):
    torch.manual_seed(0)
    actor, env = Actor(), Swings(4096, limit=np.inf)
    names = ["score", "pathwise", "score_cv", "hybrid", "ivw_h", "total_propagation"]
    window = gradsweep.Window(actor, discount=DISCOUNT, estimators=names, curvature=[])
    result = fill(window, env, make_critic(), HORIZON, bonus).backward("hybrid")
    truth = result.sel(estimator="pathwise")
    errors = ((result.gradient - truth.gradient) ** 2).sum("parameter")
    assert (errors <= 5 * (result.variance + truth.variance) / 4096).all()
    assert (errors < 0.05 * truth.gradient_norm**2).all()
    close(flat_grad(actor), result.gradient.sel(estimator="hybrid"))


def test_grad_is_added_to_and_the_critic_gets_none():
    torch.manual_seed(0)
    actor, critic = Actor(), make_critic()
    for p in actor.parameters():
        p.grad = torch.ones_like(p)
    result = fill(gradsweep.Window(actor), Swings(), critic, 3).backward("hybrid", scale=0.25)
    close(flat_grad(actor), 1 + result.gradient.sel(estimator="hybrid") / 4)
    assert all(p.grad is None for p in critic.parameters())


def test_between_analyses_a_mixture_keeps_its_weight():
    torch.manual_seed(0)
    actor, critic = Actor(), make_critic()
    window = gradsweep.Window(actor, every=5)
    alpha = fill(window, Swings(40), critic, 4).backward("ivw").alpha.sel(estimator="ivw").item()
    actor.zero_grad()
    torch.manual_seed(1)
    fill(window, Swings(40), critic, 4).backward("ivw")
    found = flat_grad(actor)
    torch.manual_seed(1)
    whole = fill(gradsweep.Window(actor), Swings(40), critic, 4).backward("ivw").gradient
    score, pathwise = whole.sel(estimator=["score", "pathwise"]).values
    close(found, (1 - alpha) * score + alpha * pathwise)


def test_discrete_actions_and_a_numpy_simulator():
    class Chooser(nn.Linear):
        def forward(self, observation):
            return Categorical(logits=super().forward(observation))

    torch.manual_seed(0)
    actor, payoff, rows = Chooser(1, 3).double(), np.array([0.0, 1.0, 3.0]), 20_000
    window = gradsweep.Window(actor)
    action = window.sample(np.ones((rows, 1), "f4"))
    window.record(torch.tensor(payoff[action.numpy()]) - 2 * window.log_prob, np.ones(rows, bool))
    with pytest.raises(ValueError, match="the actions are discrete"):
        window.backward("pathwise")
    assert actor.weight.grad is None
    result = window.backward("hybrid")
    exact = actor(torch.ones(1, 1).double())
    truth = gradient_of(-(exact.probs @ torch.tensor(payoff) + 2 * exact.entropy()).sum(), actor)
    allowed = 9 * result.variance.sel(estimator="score").item() / rows
    assert (flat_grad(actor) - truth).square().sum() < allowed < 0.02 * truth.square().sum()


def test_a_simulator_may_overwrite_its_buffers_and_the_action():
    class Overwriting(Swings):
        def step(self, action):
            observation, reward, done, info = super().step(action.mul_(0.5).clone())
            return observation, reward, done.clone(), info

    torch.manual_seed(0)
    actor, results = Actor(), []
    for env in Swings(), Overwriting():
        torch.manual_seed(1)
        window, observation = gradsweep.Window(actor), env.observe()
        for _ in range(HORIZON):
            action, seen = window.sample(observation), observation
            observation, reward, done, _ = env.step(action / 2 if type(env) is Swings else action)
            window.record(reward, done)
            if type(env) is Overwriting:
                seen.zero_(), reward.zero_(), done.zero_()
        results.append(window.backward())
    close(results[1].gradient, results[0].gradient)
