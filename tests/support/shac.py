"""A small SHAC in float64: a simulator that runs on and resets, networks, and the plain loop."""

import torch
from torch import nn
from torch.distributions import Normal, TanhTransform, TransformedDistribution

DISCOUNT = 0.9


class Swings:
    """Pendulums that end when they swing too far or time out, and reset inside `step`."""

    num_actions = 2

    def __init__(self, num_envs=12, limit=1.15, length=5, seed=0):
        self.num_envs, self.limit, self.length = num_envs, limit, length
        self.generator = torch.Generator().manual_seed(seed)
        self.state, self.clock = self.fresh(), torch.arange(num_envs) % length

    def fresh(self):
        return 2 * torch.rand(self.num_envs, 2, generator=self.generator, dtype=torch.float64) - 1

    def reset(self):
        self.state, self.clock = self.fresh(), torch.zeros_like(self.clock)
        return self.observe()

    def observe(self):
        return torch.cat([self.state, self.state[:, :1].cos()], 1)

    def initialize_trajectory(self):
        self.state = self.state.detach()
        return self.observe()

    def get_state(self):
        return self.state.detach().clone(), self.clock.clone(), self.generator.get_state()

    def set_state(self, state):
        self.state, self.clock = state[0].clone(), state[1].clone()
        self.generator.set_state(state[2])

    def move(self, state, action):
        spin = state[:, 1] + 0.3 * (action[:, 0] + 0.5 * action[:, 1] - state[:, 0].sin())
        return torch.stack([state[:, 0] + 0.3 * spin, spin], 1)

    def step(self, action):
        self.state, self.clock = self.move(self.state, action), self.clock + 1
        reward = -self.state.square().sum(1) - 0.1 * action.square().sum(1)
        terminated = self.state[:, 0].abs() > self.limit
        done = terminated | (self.clock >= self.length)
        info = {"obs_before_reset": self.observe(), "terminated": terminated}
        self.state = torch.where(done[:, None], self.fresh(), self.state)
        self.clock = self.clock * ~done
        return self.observe(), reward, done, info | {"truncated": done & ~terminated}


class _Taped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, move, *inputs):
        with torch.enable_grad():
            ctx.inputs = [x.detach().requires_grad_() for x in inputs]
            ctx.output = move(*ctx.inputs)
        return ctx.output.detach()

    @staticmethod
    def backward(ctx, cotangent):
        return None, *torch.autograd.grad(ctx.output, ctx.inputs, cotangent)


class TapedSwings(Swings):
    """Like a Warp simulator, it allows one backward pass and has no second derivative."""

    def move(self, state, action):
        return _Taped.apply(super().move, state, action)


class Actor(nn.Module):
    def __init__(self, squashed=False):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(3, 6), nn.LayerNorm(6), nn.Tanh())
        self.mean, self.log_std, self.squashed = nn.Linear(6, 2), nn.Linear(6, 2), squashed
        self.double()

    def forward(self, observation):
        hidden = self.trunk(observation)
        normal = Normal(self.mean(hidden), (self.log_std(hidden) / 2 - 1).exp())
        if self.squashed:
            return TransformedDistribution(normal, [TanhTransform(cache_size=1)])
        return normal


class RecurrentActor(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.mean = nn.GRUCell(3, 4), nn.Linear(4, 2)
        self.first = nn.Parameter(torch.randn(4))
        self.double()

    def initial_state(self, rows):
        return self.first.expand(rows, 4)

    def forward(self, observation, memory):
        memory = self.cell(observation, memory)
        return Normal(self.mean(memory), 0.4), memory


def make_critic():
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1)).double()


def value_of(critic, info):
    return critic(info["obs_before_reset"])[:, 0] * ~info["terminated"]


def no_bonus(distribution, action):
    return 0.0


def plain_losses(env, actor, critic, horizon, bonus=no_bonus, memory=None):
    """Each row's loss as SHAC accumulates it, and a recurrent actor's last memory."""
    observation, loss = env.initialize_trajectory(), 0.0
    weight = torch.ones(env.num_envs, dtype=torch.float64)
    recurrent = hasattr(actor, "initial_state")
    if recurrent and memory is None:
        memory = actor.initial_state(env.num_envs)
    for t in range(horizon):
        distribution, memory = actor(observation, memory) if recurrent else (actor(observation), 0)
        action = distribution.rsample()
        extra = bonus(distribution, action)
        observation, reward, done, info = env.step(action.tanh())
        closing = DISCOUNT * value_of(critic, info) * (done | (t == horizon - 1))
        loss = loss - weight * (reward + extra + closing)
        weight = torch.where(done, 1.0, DISCOUNT * weight)
        if recurrent:
            memory = torch.where(done[:, None], actor.initial_state(env.num_envs), memory)
    return loss, memory


def fill(window, env, critic, horizon, bonus=no_bonus):
    """The same loop with a window."""
    observation = env.initialize_trajectory()
    for _ in range(horizon):
        action = window.sample(observation)
        extra = bonus(window.distribution, action)
        observation, reward, done, info = env.step(action.tanh())
        window.record(reward + extra, done, next_value=value_of(critic, info))
    return window


def flat_grad(module):
    return torch.cat([p.grad.flatten() for p in module.parameters()])


def gradient_of(loss, module):
    found = torch.autograd.grad(
        loss, list(module.parameters()), retain_graph=True, materialize_grads=True
    )
    return torch.cat([x.flatten() for x in found])
