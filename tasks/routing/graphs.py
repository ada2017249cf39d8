"""Batches of routing instances, and a generator of sparse ones."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Graphs:
    """`distance[k, i, j]` is the length of instance k's arc from i to j, or inf if it has none."""

    distance: Tensor

    @property
    def instances(self) -> int:
        return len(self.distance)

    @property
    def cities(self) -> int:
        return self.distance.shape[-1]

    @property
    def edges(self) -> Tensor:
        return self.distance.isfinite()

    @property
    def known_distance(self) -> Tensor:
        """With 0 for the missing arcs."""
        return torch.where(self.edges, self.distance, 0)

    @property
    def mean_edge(self) -> Tensor:
        """Each instance's unit of length: 1 if it has no arc that is longer than 0."""
        total = self.known_distance.abs().sum((-2, -1))
        return torch.where(total > 0, total / self.edges.sum((-2, -1)), 1)

    def length(self, tours: Tensor) -> Tensor:
        """Lengths `[..., instances]` of closed tours `[..., instances, cities]`; inf if invalid."""
        if tours.shape[-1] != self.cities:
            raise ValueError(f"a tour needs {self.cities} cities, found {tours.shape[-1]}")
        instance = torch.arange(self.instances, device=tours.device)[:, None]
        length = self.distance[instance, tours, tours.roll(-1, -1)].sum(-1)
        every_city = tours.sort(-1).values == torch.arange(self.cities, device=tours.device)
        return torch.where(every_city.all(-1), length, torch.inf)

    def loss(self, length: Tensor) -> Tensor:
        """The length, where an invalid tour counts as if each of its arcs were the longest."""
        longest = self.cities * self.known_distance.amax((-2, -1))
        return torch.where(length.isfinite(), length, longest)


def random_graphs(instances: int, cities: int, degree: int, generator: torch.Generator) -> Graphs:
    """Undirected graphs on uniform points of the unit square, with `degree` edges per city on
    average. Each holds a random tour, so it has a solution; its other edges are drawn uniformly."""
    points = torch.rand(instances, cities, 2, generator=generator, dtype=torch.float64)
    tour = torch.rand(instances, cities, generator=generator, dtype=torch.float64).argsort(-1)
    priority = torch.rand(instances, cities, cities, generator=generator, dtype=torch.float64)
    instance, following = torch.arange(instances)[:, None], tour.roll(-1, -1)
    priority[instance, tour.minimum(following), tour.maximum(following)] = 2
    count = min(cities * degree // 2, cities * (cities - 1) // 2)
    chosen = (1 + priority).triu(1).flatten(1).topk(count).indices
    edges = torch.zeros(instances, cities**2, dtype=torch.bool).scatter(1, chosen, True)
    edges = edges.view(instances, cities, cities)
    distance = (points[:, :, None] - points[:, None]).norm(dim=-1)
    return Graphs(torch.where(edges | edges.mT, distance, torch.inf))
