"""The `routing` built-in: where its instances come from."""

from pathlib import Path
from typing import Annotated

import torch
from pydantic import Field
from torch import nn

from ..policies import Size, checked
from ..spec.settings import Real, Settings, Whole
from .analysis import RoutingAnalysis
from .graphs import Graphs, random_graphs
from .policies import EdgeScores
from .tsplib import MOST_CITIES, read_tsplib


class Routing:
    """Find a short tour of a graph that may lack edges: a TSPLIB `file`, or generated `instances`.

    Generated graphs have `cities` cities (20), `degree` edges per city on average (4) and at least
    one tour. They depend on `instance_seed` alone, unless `fresh` draws a new batch for every
    block. An invalid tour's cycle penalty is weighted by `penalty` mean edge lengths.
    """

    differentiable = False

    @checked
    def __init__(
        self,
        file: Path | None = None,
        cities: Annotated[Whole, Field(ge=3, le=MOST_CITIES)] | None = None,
        degree: Annotated[Whole, Field(ge=2)] | None = None,
        instances: Size = 1,
        instance_seed: Annotated[Whole, Field(ge=0)] = 0,
        fresh: bool = False,
        penalty: Annotated[Real, Field(ge=0)] = 1.0,
        sinkhorn_iterations: Size = 20,
    ) -> None:
        self.fresh, self.penalty, self.sinkhorn_iterations = fresh, penalty, sinkhorn_iterations
        self._shape = (instances, cities or 20, degree or 4)
        if file is None:
            self.graphs = self.draw(torch.Generator().manual_seed(instance_seed))
        elif cities or degree or instances != 1 or instance_seed or fresh:
            raise ValueError(
                "`file` gives the instance, so leave out cities, degree, instances, instance_seed "
                "and fresh, which are for generated ones"
            )
        else:
            self.graphs = read_tsplib(file)

    @property
    def action_size(self) -> int:
        return self.graphs.cities

    @property
    def observation_size(self) -> int:
        return self.graphs.distance.numel()

    def draw(self, generator: torch.Generator) -> Graphs:
        with torch.device("cpu"):  # Where the generator is, whatever the default.
            return random_graphs(*self._shape, generator)

    def analysis(self, policy: nn.Module, settings: Settings) -> RoutingAnalysis:
        if isinstance(policy, EdgeScores):
            if self.fresh:
                raise ValueError(
                    "edge_scores learns a table for fixed instances; with `fresh`, use edge_network"
                )
            if policy.scores.shape != self.graphs.distance.shape:
                raise ValueError(
                    f"the policy scores {list(policy.scores.shape)} edges, but the instances "
                    f"have {list(self.graphs.distance.shape)}"
                )
        return RoutingAnalysis(self, policy, settings)
