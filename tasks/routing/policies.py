"""Policies that score edges.

One is called on one instance, with `distance` `[1, cities, cities]` in units of the mean edge
(0 where there is none), the boolean `edges` of that shape, and the instance's index `instance`
`[1]`. It returns scores `[1, cities, cities]`.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ..policies import Size, checked
from ..spec.settings import Real


class EdgeScores(nn.Module):
    """One learnable score for each edge of each instance, less a multiple of the edge's length.

    The multiple is `greed` times the share of possible edges that the graph has: on a sparse graph
    a strong liking for short edges leads to dead ends.
    """

    @checked
    def __init__(self, observation_size: Size, action_size: Size, greed: Real = 8.0) -> None:
        super().__init__()
        self.greed = greed
        # Symmetric scores would be a saddle between a tour and its reverse.
        start = 0.1 * torch.randn(observation_size)
        self.scores = nn.Parameter(start.view(-1, action_size, action_size))

    def forward(self, observation: Mapping[str, Tensor]) -> Tensor:
        distance, cities = observation["distance"], self.scores.shape[-1]
        density = observation["edges"].to(distance).sum((-2, -1), True) / (cities * (cities - 1))
        return self.scores[observation["instance"]] - self.greed * density * distance


class EdgeNetwork(nn.Module):
    """Scores the edges of any graph: in each of `rounds`, an edge hears those at its two ends."""

    @checked
    def __init__(self, width: Size = 16, rounds: Size = 2) -> None:
        super().__init__()
        self.embed, self.score = nn.Linear(5, width), nn.Linear(width, 1, bias=False)
        self.own = nn.ModuleList(nn.Linear(width, width) for _ in range(rounds))
        self.ends = nn.ModuleList(nn.Linear(2 * width, 2 * width, False) for _ in range(rounds))

    def forward(self, observation: Mapping[str, Tensor]) -> Tensor:
        distance = observation["distance"]
        edges = observation["edges"][..., None].to(distance)
        out_of, into = 1 / edges.sum(-2).clamp(min=1), 1 / edges.sum(-3).clamp(min=1)
        start = torch.zeros_like(into)
        start[:, 0] = 1
        inputs = [out_of[:, :, None], into[:, None], start[:, :, None], start[:, None]]
        hidden = self.embed(torch.cat(torch.broadcast_tensors(distance[..., None], *inputs), -1))
        for own, ends in zip(self.own, self.ends, strict=True):
            live = hidden * edges
            cities = torch.cat([live.sum(-2) * out_of, live.sum(-3) * into], -1)
            tail, head = ends(cities).chunk(2, -1)
            hidden = hidden + (own(hidden) + tail[:, :, None] + head[:, None]).tanh()
        scores: Tensor = self.score(hidden)[..., 0]
        return scores
