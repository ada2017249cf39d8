"""Stand-ins with the interfaces and state-dict keys of mineral's and DiffRL's classes."""

import torch
from torch import nn


class Trunk(nn.Module):
    def __init__(self, inputs, width):
        super().__init__()
        self.mlp = nn.Sequential(
            nn.Linear(inputs, width), nn.LayerNorm(width), nn.ELU(inplace=True)
        )

    def forward(self, x):
        return self.mlp(x)


class MineralStyleActor(nn.Module):
    def __init__(self, inputs, actions, width=6, fixed_sigma=True):
        super().__init__()
        self.actor_mlp = Trunk(inputs, width)
        self.mu = nn.Linear(width, actions)
        self.sigma = (
            nn.Parameter(-torch.rand(actions)) if fixed_sigma else nn.Linear(width, actions)
        )

    def forward(self, x):
        x = self.actor_mlp(x)
        mu = self.mu(x)
        sigma = (self.sigma(x) if isinstance(self.sigma, nn.Module) else self.sigma).exp()
        return mu, sigma, torch.distributions.Normal(mu, sigma)


class MineralStatistics(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.register_buffer("running_mean", torch.randn(size, dtype=torch.float64))
        self.register_buffer("running_var", 0.5 + torch.rand(size, dtype=torch.float64))
        self.register_buffer("running_count", torch.tensor(100.0))

    def normalize(self, x):
        return (x - self.running_mean.to(x)) / (self.running_var.to(x) + 1e-5).sqrt()


class DiffRLStyleActor(nn.Module):
    def __init__(self, inputs, actions):
        super().__init__()
        self.mu_net = nn.Sequential(nn.Linear(inputs, 6), nn.ELU(), nn.Linear(6, actions))
        self.logstd = nn.Parameter(-torch.rand(actions))

    def forward(self, obs, deterministic=False):
        mean = self.mu_net(obs)
        return mean if deterministic else mean + self.logstd.exp() * torch.randn_like(mean)


class DiffRLStatistics:
    def __init__(self, size):
        self.mean, self.var = torch.randn(size), 0.5 + torch.rand(size)

    def normalize(self, x):
        return (x - self.mean) / (self.var + 1e-5).sqrt()
