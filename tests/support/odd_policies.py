"""Policies that do odd things with their weights and their batch dimension."""

import torch
from numerics import perceptron
from torch import nn
from torch.distributions import Independent, Normal


class Built(nn.Module):
    """A policy from a function of (self, observation) and some layers."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, observation):
        return self.function(self, observation)


class Recurrent(nn.Module):
    def __init__(self, kind, learned=False):
        super().__init__()
        self.core, self.head = kind(3, 4), nn.Linear(4, 2)
        self.first = nn.Parameter(torch.randn(4), requires_grad=learned)

    def initial_state(self, n):
        state = self.first.expand(n, 4)
        return (state, state) if isinstance(self.core, nn.LSTM | nn.LSTMCell) else state

    def forward(self, observation, state):
        if isinstance(self.core, nn.LSTM):
            _, state = self.core(observation[None], (state[0][None], state[1][None]))
            state = (state[0][0], state[1][0])
        elif isinstance(self.core, nn.GRU):
            state = self.core(observation[None], state[None])[1][0]
        else:
            state = self.core(observation, state)
        return self.head(state[0] if isinstance(state, tuple) else state), state


class Cube(torch.autograd.Function):
    """No vmap rule and no forward-mode rule."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0] ** 2 * gradient


def two_layers(function, **more):
    return Built(function, a=nn.Linear(3, 3), b=nn.Linear(3, 2), **more)


def shared_weight():
    policy = two_layers(lambda m, x: m.b(m.c(m.a(x).tanh()).tanh()), c=nn.Linear(3, 3))
    policy.c.weight = policy.a.weight
    return policy


def frozen_weight():
    policy = two_layers(lambda m, x: m.b(m.a(x).tanh()), unused=nn.Linear(3, 1))
    policy.a.weight.requires_grad_(False)
    return policy


def aliased_weight():
    policy = two_layers(lambda m, x: m.b((m.a(x) + x @ m.hidden[0]).tanh()))
    policy.hidden = [policy.a.weight]
    return policy


def without_gradient(m, x):
    with torch.no_grad():
        gate = m.a(x).sigmoid()
    return m.b(gate * m.a(x))


def batch_norm_in_eval_mode():
    policy = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 2))
    policy(torch.randn(9, 3))
    return policy.eval()


def log_std():
    return nn.Parameter(torch.tensor([-1.0, -0.5]))


POLICIES = {
    "plain": perceptron,
    "shared weight": shared_weight,
    "layer called twice": lambda: two_layers(lambda m, x: m.b(m.a(m.a(x).tanh()).tanh())),
    "weight also used bare": lambda: two_layers(lambda m, x: m.b(m.a(x).tanh() @ m.a.weight)),
    "weight reached by an alias": aliased_weight,
    "frozen weight and unused head": frozen_weight,
    "no bias": lambda: nn.Linear(3, 2, bias=False),
    "free std": lambda: two_layers(lambda m, x: (m.b(x), m.s.exp()), s=log_std()),
    "std from the mean": lambda: two_layers(lambda m, x: (y := m.b(x), y.sigmoid())),
    "distribution": lambda: two_layers(
        lambda m, x: (x, x, Independent(Normal(m.b(x), m.s.exp()), 1)), s=log_std()
    ),
    "in-place activation": lambda: perceptron(lambda: nn.ELU(inplace=True)),
    "relu": lambda: perceptron(lambda: nn.ReLU(inplace=True)),
    "layer norm": lambda: perceptron(lambda: nn.Sequential(nn.LayerNorm(5), nn.SiLU(True))),
    "convolution": lambda: Built(lambda m, x: m.c(x[:, None]).tanh()[:, 0], c=nn.Conv1d(1, 2, 2)),
    "embedding": lambda: two_layers(
        lambda m, x: m.b(x + m.e((x[:, 0] > 0).long())), e=nn.Embedding(2, 3)
    ),
    "batch norm in eval mode": batch_norm_in_eval_mode,
    "batch flipped": lambda: two_layers(lambda m, x: m.b(m.a(x.flip(0)).tanh()).flip(0)),
    "batch second": lambda: two_layers(lambda m, x: m.b(torch.stack([x, x.sin()])).mean(0)),
    "batch folded": lambda: two_layers(lambda m, x: m.b(x.repeat(2, 1)).view(2, -1, 2).prod(0)),
    "layer on a parameter": lambda: two_layers(lambda m, x: m.b(x * m.a(m.a.bias))),
    "layer without gradient": lambda: two_layers(without_gradient),
    "inner vmap": lambda: two_layers(lambda m, x: torch.vmap(m.b)(x)),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(3, 2)),
    "branch on a value": lambda: two_layers(lambda m, x: m.b(x) if x.abs().max() >= 0 else None),
    "no vmap rule": lambda: two_layers(lambda m, x: m.b(Cube.apply(m.a(x).tanh()))),
    "GRU cell": lambda: Recurrent(nn.GRUCell),
    "LSTM cell, learned start": lambda: Recurrent(nn.LSTMCell, learned=True),
    "GRU": lambda: Recurrent(nn.GRU),
    "LSTM": lambda: Recurrent(nn.LSTM),
    "LSTM over the observation": lambda: Built(
        lambda m, x: m.core(x[..., None])[0][:, -1],
        core=nn.LSTM(1, 2, num_layers=2, bias=False, batch_first=True),
    ),
}
