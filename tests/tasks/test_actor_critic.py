"""Training with a critic, against a plain loop of SHAC."""

import copy

import numpy as np
import pytest
import torch
from rule_loops import Nested, Remembering
from shac import Actor, Swings, TapedSwings
from torch import nn

import gradsweep
from gradsweep.policies import MLP
from gradsweep.tasks.api.training import Training
from gradsweep.tasks.core.randomness import BatchKey, Purpose, Stream, iteration_seed
from gradsweep.tasks.spec.settings import Settings
from gradsweep.tasks.spec.train_settings import TrainSettings

ROWS, HORIZON, LENGTH, DISCOUNT = 8, 6, 7, 0.9
SETTINGS = {"trajectories": ROWS, "horizon": HORIZON, "discount": DISCOUNT, "squash": 1}
SETTINGS |= {"check": False}
pytestmark = pytest.mark.filterwarnings("ignore::gradsweep.GradsweepWarning")


class Tips:
    """A pendulum that falls when it tips too far."""

    action_size = 2

    def init(self, n, generator):
        return 1.6 * torch.rand(n, 2, generator=generator, dtype=torch.float64) - 0.8

    def observe(self, state):
        return torch.cat([state, 5 + state[:, :1].cos()], 1)

    def transition(self, state, action):
        spin = state[:, 1] + 0.3 * (action[:, 0] + 0.5 * action[:, 1] - state[:, 0].sin())
        state = torch.stack([state[:, 0] + 0.3 * spin, spin], 1)
        return state, 2 - state.square().sum(1), state[:, 0].abs() > 0.7


def modules():
    torch.manual_seed(0)
    critic = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1))
    return MLP(3, 2, [5], std="free").double(), critic.double()


def weights(*modules):
    return torch.cat([p.detach().flatten() for x in modules for p in x.parameters()])


def plain_shac(env, actor, target, iterations, schedule):
    """Gives each row's last return and length, and how many episodes fell and timed out."""

    def draws(seed):
        key = BatchKey(seed, 0, Purpose.GRADIENT, ROWS)
        start = env.init(ROWS, torch.Generator().manual_seed(key.integer(Stream.START)))
        return start, key.normal(Stream.ACTIONS, HORIZON, 2)

    critic, state, every = copy.deepcopy(target), draws(0)[0], []
    optimizers = [torch.optim.Adam(x.parameters(), 2e-3, (0.7, 0.95)) for x in (actor, critic)]
    mean, var = env.observe(state).mean(0), torch.ones(3).double()
    age, earned, finished, counts = np.zeros(ROWS), np.zeros(ROWS), {}, np.zeros(2)

    def descend(loss, module, optimizer):
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(module.parameters(), 1.0)
        optimizer.step()

    for k in range(iterations):
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = 2e-3 + (1e-5 - 2e-3) * k / schedule
        (fresh, noise), state = draws(iteration_seed(0, k)), state.detach()
        loss, weight, steps = 0, torch.ones(ROWS).double(), []
        for t in range(HORIZON):
            every.append(env.observe(state).detach())
            seen = (env.observe(state) - mean) / (var + 1e-5).sqrt()
            centre, std = actor(seen)
            state, reward, fell = env.transition(state, (centre + std * noise[t]).tanh())
            value = target((env.observe(state) - mean) / (var + 1e-5).sqrt())[:, 0] * ~fell
            age, earned = age + 1, earned + reward.detach().numpy()
            done = fell | torch.tensor(age == LENGTH)
            closes = done | (t == HORIZON - 1)
            loss = loss - (weight * (reward + DISCOUNT * value * closes)).sum()
            weight, state = (DISCOUNT * weight).where(~done, 1), fresh.where(done[:, None], state)
            steps.append((seen.detach(), reward.detach(), value.detach(), closes))
            counts += int(fell.sum()), int((done & ~fell).sum())
            for row in done.nonzero()[:, 0].tolist():
                finished[row], earned[row], age[row] = (earned[row], age[row]), 0, 0
        descend(loss / (ROWS * HORIZON), actor, optimizers[0])

        returns = [torch.zeros(ROWS).double()]
        for _, reward, value, closes in reversed(steps):
            ahead = torch.where(closes, value, 0.05 * value + 0.95 * returns[0])
            returns.insert(0, reward + DISCOUNT * ahead)
        inputs, wanted = torch.cat([x[0] for x in steps]), torch.cat(returns[:-1])
        for x, y in 2 * list(zip(inputs.chunk(4), wanted.chunk(4), strict=True)):
            descend((critic(x)[:, 0] - y).square().mean(), critic, optimizers[1])
        for old, new in zip(target.parameters(), critic.parameters(), strict=True):
            old.data = 0.2 * old.data + 0.8 * new.data
        var, mean = torch.var_mean(torch.cat(every), 0, correction=0)
    return np.mean(list(finished.values()), 0), counts, (mean, var)


def trained(env=None, iterations=3, **more):
    actor, critic = modules()
    more = {"critic": {"passes": 2}, "episode_length": LENGTH} | SETTINGS | more
    history = gradsweep.train(env or Tips(), actor, value=critic, iterations=iterations, **more)
    return actor, critic, history


@pytest.mark.parametrize("backend", ["eager", "recorded", "native"])
def test_pathwise_without_reuse_is_shac(backend):
    wanted = modules()
    finished, counts, (mean, var) = plain_shac(Tips(), *wanted, iterations=4, schedule=5)
    assert counts.min() > 3
    own = {"estimator": "pathwise", "reuse": False, "schedule": 5, "backend": backend}
    actor, critic, history = trained(iterations=4, **own)
    assert set(history.backend.values) == {backend}
    torch.testing.assert_close(weights(actor, critic), weights(*wanted), rtol=0, atol=1e-11)
    last = history.isel(iteration=-1)
    np.testing.assert_allclose([last.episode_return, last.episode_length], finished)
    seen = Tips().observe(torch.rand(4, 2).double())
    torch.testing.assert_close(actor(seen), wanted[0]((seen - mean) / (var + 1e-5).sqrt()))


@pytest.mark.parametrize(
    "estimator", ["adaptive", "hybrid", "decay(0.5)", "truncate(2)", "detach_observation"]
)
def test_a_backend_trains_as_the_users_code_does(estimator):
    own, fast = (trained(estimator=estimator, backend=x) for x in ("eager", "native"))
    assert set(fast[2].backend.values) == {"native"}
    torch.testing.assert_close(weights(*fast[:2]), weights(*own[:2]), rtol=0, atol=1e-8)
    np.testing.assert_allclose(fast[2].variance[0], own[2].variance[0])


def test_an_analysis_changes_no_update():
    seldom, always = (trained(analyze_every=k, backend="eager") for k in (20, 1))
    assert weights(*seldom[:2]).equal(weights(*always[:2]))
    assert seldom[2].variance[1:].isnull().all()
    assert always[2].variance.notnull().all()


def test_two_time_outs_of_a_row_in_one_window_are_both_valued():
    class Brief(Nested):
        def transition(self, state, action):
            *outcome, _ = super().transition(state, action)
            return *outcome, state["age"] % 2 == 0

    found = []
    for backend in ("eager", "recorded"):
        torch.manual_seed(0)
        found.append(policy := MLP(4, 2, [5]).double())
        gradsweep.train(Brief(), policy, critic=True, iterations=2, backend=backend, **SETTINGS)
    torch.testing.assert_close(*map(weights, found))


def test_a_row_that_diverges_falls_and_the_rest_goes_on():
    class Fragile(Tips):
        def transition(self, state, action):
            state, reward, fell = super().transition(state, action)
            return state / ~fell[:, None], reward / ~fell, torch.zeros_like(fell)

    actor, critic, history = trained(Fragile(), backend="recorded")
    assert all(x.isfinite().all() for m in (actor, critic) for x in m.state_dict().values())
    assert any("diverged" in text for text in history.warnings.values)


def in_jax():
    import jax_twins

    return jax_twins.JaxTwin(), jax_twins.TorchPolicy().float()


KINDS = {
    "pure": lambda: (Tips(), MLP(3, 2, [5])),
    "recurrent": lambda: (Nested(), Remembering()),
    "stateful": lambda: (Swings(ROWS), Actor()),
    "hand-written backward": lambda: (TapedSwings(ROWS), Actor()),
    "jax": in_jax,
}


def training(kind, **train):
    torch.manual_seed(0)
    train = TrainSettings(critic={"hidden": [4], "passes": 1}, schedule=9, **train)
    return Training(*KINDS[kind](), Settings(**SETTINGS, backend="auto"), train)


@pytest.mark.parametrize("kind", KINDS)
def test_it_resumes_bit_for_bit(kind):
    whole, resumed = (training(kind, analyze_every=3) for _ in range(2))
    for _ in range(2):
        whole.step()
    resumed.restore(whole.state())
    for _ in range(2):
        np.testing.assert_equal(dict(resumed.step().values), dict(whole.step().values))
    assert weights(resumed.policy).equal(weights(whole.policy))


def test_a_simulator_with_no_saved_state_says_that_it_starts_afresh(monkeypatch):
    monkeypatch.delattr(Swings, "get_state")
    first, second = training("stateful"), training("stateful")
    first.step()
    assert not first.resumable
    second.restore(first.state())
    assert "started afresh" in second.step().values["warnings"]


def test_it_learns_and_its_checkpoint_gives_the_same_agent(tmp_path):
    torch.manual_seed(0)
    policy, path = MLP(3, 2, [8]), tmp_path / "agent.pt"
    own = SETTINGS | {"trajectories": 32, "optimizer": {"lr": 0.01}, "episode_length": 20}
    critic = {"hidden": [8], "passes": 2, "lr": 0.03}
    history = gradsweep.train(Tips(), policy, iterations=20, critic=critic, save=path, **own)
    assert history.mean_reward[-5:].mean() > history.mean_reward[:2].mean() + 0.15
    agent, seen = gradsweep.load_agent(path, MLP(3, 2, [8])), Tips().observe(torch.rand(9, 2) / 4)
    assert agent.policy(seen).equal(policy(seen))
    assert agent.value(seen).min() > 5
    assert agent.settings["squash"] == 1
    result = gradsweep.analyze(
        Tips(), agent.policy, value=agent.value, trajectories=16, curvature=[], **agent.settings
    )
    assert result.loss < -10

    with pytest.raises(ValueError, match="not an estimator"):
        gradsweep.train(Tips(), policy, critic=critic, estimator="adaptiv", **own)
    assert agent.policy(seen).equal(policy(seen))
    gradsweep.train(Tips(), policy, iterations=1, critic=critic, value=agent.value, **own)
    assert policy.observation_count == 21 * 32 * HORIZON


def test_a_training_with_no_critic_saves_a_checkpoint_too(tmp_path):
    policy, path = modules()[0], tmp_path / "agent.pt"
    gradsweep.train(Tips(), policy, iterations=2, curvature=[], save=path, **SETTINGS)
    agent = gradsweep.load_agent(path, modules()[0])
    assert (agent.value, agent.epoch) == (None, 2)
    assert weights(agent.policy).equal(weights(policy))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"critic": None}, "`episode_length` needs a `critic`"),
        ({"profile": 5}, "takes no `profile`"),
        ({"env": Swings(ROWS)}, "ends its own episodes"),
        ({"optimizer": "auto_adam", "schedule": 5}, "no learning rate"),
        ({"critic": {"layers": 3}}, "layers"),
    ],
)
def test_what_cannot_work_is_refused(given, message):
    with pytest.raises(ValueError, match=message):
        trained(**given)


@pytest.mark.parametrize(
    "skips", [lambda action: action.requires_grad, lambda action: torch.is_grad_enabled()]
)
def test_a_simulator_that_changes_with_gradients_on_is_trained_on_without_them(skips):
    class Drags(Tips):
        def transition(self, state, action):
            return super().transition(state if skips(action) else 0.5 * state, action)

    class AlwaysDrags(Tips):
        differentiable = False

        def transition(self, state, action):
            return super().transition(0.5 * state, action)

    found, wanted = (trained(kind(), check=True) for kind in (Drags, AlwaysDrags))
    assert "gradients on" in found[2].checks[0].item()
    torch.testing.assert_close(weights(*found[:2]), weights(*wanted[:2]))


def test_a_time_out_with_no_last_observation_is_refused():
    class Hides(Swings):
        def step(self, action):
            *outcome, info = super().step(action)
            return *outcome, {"truncated": info["truncated"]}

    with pytest.raises(ValueError, match="obs_before_reset"):
        trained(Hides(ROWS), episode_length=1000)


def test_the_critic_soon_reaches_large_returns(tmp_path):
    own = SETTINGS | {"reward_scale": 100, "iterations": 12, "critic": {"hidden": [16]}}
    gradsweep.train(Tips(), MLP(3, 2, [4]), save=tmp_path / "agent.pt", **own)
    agent = gradsweep.load_agent(tmp_path / "agent.pt", MLP(3, 2, [4]))
    assert agent.value(Tips().observe(torch.zeros(1, 2))) > 100  # Half of one step's reward.


def test_the_early_falls_are_not_the_return_of_a_policy_that_no_longer_falls():
    class Settles(Swings):
        steps = 0

        def step(self, action):
            seen, reward, *_ = super().step(action)
            self.steps += 1
            return seen, reward, torch.full((ROWS,), self.steps == 8), {}

    history = gradsweep.train(Settles(ROWS), Actor(), critic=True, iterations=3, **SETTINGS)
    np.testing.assert_equal(history.episode_length.values, [np.nan, 8, np.nan])


def test_a_step_that_writes_into_its_state_trains_like_one_that_does_not():
    class Clocked(Tips):
        def __init__(self, tick):
            self.tick = tick

        def init(self, n, generator):
            return super().init(n, generator), torch.zeros(n)

        def observe(self, state):
            return super().observe(state[0])

        def transition(self, state, action):
            reached, reward, fell = super().transition(state[0], action)
            return (reached, clock := self.tick(state[1], 1)), reward + clock, fell

    found, wanted = (trained(Clocked(x))[2].loss for x in (torch.Tensor.add_, torch.add))
    np.testing.assert_allclose(found, wanted)


def test_a_first_contact_force_is_no_divergence():
    class Lands(Tips):
        def observe(self, state):
            return torch.cat([state, 5000 * (state[:, :1] > 7.5)], 1)

        def transition(self, state, action):
            return state + 1 + 0 * action, action[:, 0], state[:, 0] > 99

    history = trained(Lands(), iterations=2, episode_length=12)[2]
    assert history.episode_length[-1] == 12


def test_a_draw_that_is_kept_on_the_simulator_is_refused():
    class Keeps(Tips):
        def init(self, n, generator):
            self.goal = torch.randn(n, generator=generator)
            return super().init(n, generator)

    with pytest.raises(ValueError, match="'goal'"):
        trained(Keeps())


def test_an_interrupted_training_saves_what_it_has_learned(tmp_path):
    def interrupt(gradient, calls=iter(range(9))):  # noqa: B008
        if next(calls) in (2, 4):
            raise KeyboardInterrupt
        return gradient

    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            trained(iterations=9, reuse=False, transform=interrupt, save=tmp_path / "agent.pt")
    saved = {x.name: gradsweep.load_agent(x, modules()[0]).epoch for x in tmp_path.iterdir()}
    assert saved == {"agent.pt": 2, "agent-unfinished.pt": 1}


def test_the_frozen_layers_of_a_critic_stay_as_they_are():
    actor, critic = modules()
    critic[0].requires_grad_(False)
    before = [weights(x) for x in critic[::2]]
    gradsweep.train(Tips(), actor, value=critic, critic=True, iterations=2, **SETTINGS)
    assert [weights(x).equal(y) for x, y in zip(critic[::2], before, strict=True)] == [True, False]


def test_it_says_why_no_fast_backend_ran():
    history = trained(iterations=1, episode_length=HORIZON - 1)[2]
    assert "shorter than a window" in history.backend_note.item()


@pytest.mark.parametrize(
    ("env", "given", "message"),
    [
        (Swings(ROWS + 1), {}, "num_envs is 9"),
        (Tips(), {"critic": nn.Linear(3, 1)}, "as `value`"),
        (Tips(), {"value": nn.Linear(3, 2).double()}, "one number for each"),
    ],
)
def test_a_slip_is_named(env, given, message):
    with pytest.raises(ValueError, match=message):
        gradsweep.train(env, modules()[0], **SETTINGS | {"critic": True} | given)
