"""Samples tours of a batch of instances, and gives each tour's own gradient."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor, nn

from ..tools.second_order import flat_products
from ..tools.selection import select_loss
from .graphs import Graphs
from .sinkhorn import sinkhorn
from .tours import cycle_penalty, decode, log_probability


class Instances(Protocol):
    """What an analysis needs of a `Routing`."""

    graphs: Graphs
    fresh: bool
    penalty: float
    sinkhorn_iterations: int

    def draw(self, generator: torch.Generator) -> Graphs: ...


@dataclass(frozen=True)
class Sample:
    """`length` is `[tours, instances]`, inf where invalid; `gradient` adds the parameters."""

    length: Tensor
    gradient: Tensor
    greedy_tour: Tensor
    greedy_length: Tensor
    feasible: Tensor


def sample(
    env: Instances,
    graphs: Graphs,
    policy: nn.Module,
    tours: int,
    baseline: str,
    generator: torch.Generator,
) -> Sample:
    parameters = [p for p in policy.parameters() if p.requires_grad]
    graphs = Graphs(graphs.distance.to(parameters[0].device))
    scores = [_scores(policy, graphs, k, parameters[0].dtype) for k in range(graphs.instances)]
    leaf = torch.cat(scores).detach().double().requires_grad_()
    log_p, feasible = sinkhorn(leaf, graphs.edges, env.sinkhorn_iterations)
    greedy_tour, _ = decode(log_p)

    # With a copy of the probabilities for each tour, one backward pass keeps the tours apart.
    copies = log_p.detach().repeat(tours, 1, 1, 1).requires_grad_()
    stops, valid = decode(copies, generator)
    length, greedy_length = graphs.length(stops), graphs.length(greedy_tour)
    advantage = length - _baseline(baseline, graphs.loss(length), graphs.loss(greedy_length))
    weight = torch.where(valid, advantage, env.penalty * graphs.mean_edge)
    loss = select_loss(
        valid.flatten(),
        lambda log_p, stops, advantage: advantage * log_probability(log_p, stops),
        lambda log_p, stops, weight: weight * cycle_penalty(log_p),
        *(tensor.flatten(0, 1) for tensor in (copies, stops, weight)),
    )
    (on_copies,) = torch.autograd.grad(loss.sum(), copies)
    on_scores = flat_products(log_p, [leaf], on_copies).view_as(copies)
    gradients = [
        flat_products(own, parameters, on_scores[:, k, None]) for k, own in enumerate(scores)
    ]
    gradient = torch.stack(gradients, 1).double()
    return Sample(*(t.cpu() for t in (length, gradient, greedy_tour, greedy_length, feasible)))


def _scores(policy: nn.Module, graphs: Graphs, k: int, dtype: torch.dtype) -> Tensor:
    own = Graphs(graphs.distance[k, None])
    distance = (own.known_distance / own.mean_edge).to(dtype)
    index = torch.tensor([k], device=distance.device)
    remedy = "use edge_scores, edge_network, or a module that maps their observation to scores"
    try:
        scores = policy({"distance": distance, "edges": own.edges, "instance": index})
    except torch.OutOfMemoryError:
        raise
    except (TypeError, RuntimeError) as error:
        raise ValueError(f"the policy cannot score edges: {remedy} ({error})") from error
    if not isinstance(scores, Tensor) or scores.shape != distance.shape:
        raise ValueError(f"a routing policy must return shape {list(distance.shape)}: {remedy}")
    if not scores[own.edges].isfinite().all():
        raise ValueError(f"the policy gives NaN or infinite scores to edges of instance {k}")
    if not scores.requires_grad:
        raise ValueError("the policy's scores do not depend on its trainable parameters")
    return scores


def _baseline(kind: str, loss: Tensor, greedy_loss: Tensor) -> Tensor:
    """Invalid tours count too, so a valid one is reinforced the more, the rarer validity is."""
    if kind == "leave_one_out":
        return (loss.sum(0) - loss) / (len(loss) - 1)
    return greedy_loss if kind == "zero_noise" else torch.zeros_like(loss)
