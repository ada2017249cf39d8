"""Tours from edge log-probabilities `[..., cities, cities]`, and the two branches of their loss."""

import torch
from torch import Tensor

# Keeps the penalty finite where a cycle is certain.
_CYCLE_DISCOUNT = 0.99


def decode(log_p: Tensor, generator: torch.Generator | None = None) -> tuple[Tensor, Tensor]:
    """Tours `[..., cities]` from city 0 that never revisit a city, and whether each is valid.

    With a generator, each next city is drawn in proportion to its edge's probability; without
    one it is the likeliest. At a dead end a tour jumps to an unvisited city and is invalid.
    """
    *batch, cities, _ = log_p.shape
    here = torch.zeros(*batch, 1, dtype=torch.int64, device=log_p.device)
    visited = torch.zeros(*batch, cities, dtype=torch.bool, device=log_p.device)
    stops = [here]
    for _ in range(cities - 1):
        visited = visited.scatter(-1, here, True)
        choice = log_p.detach().take_along_dim(here[..., None], -2)[..., 0, :]
        if generator is not None:
            uniform = torch.rand(
                choice.shape, generator=generator, dtype=torch.float64, device="cpu"
            )
            choice = choice - (-uniform.log()).log().to(choice)  # The Gumbel-max trick.
        choice = choice.clamp(min=torch.finfo(choice.dtype).min).masked_fill(visited, -torch.inf)
        here = choice.argmax(-1, keepdim=True)
        stops.append(here)
    tours = torch.cat(stops, -1)
    arcs = log_p.detach().flatten(-2).gather(-1, tours * cities + tours.roll(-1, -1))
    return tours, arcs.isfinite().all(-1)


def log_probability(log_p: Tensor, tours: Tensor) -> Tensor:
    """The log-probability that `decode` draws each of these valid tours."""
    cities = tours.shape[-1]
    # Row t and column u are the tour's t-th and u-th cities, so the open ones lie to the right.
    ordered = log_p.take_along_dim(tours[..., :-1, None], -2).take_along_dim(
        tours[..., None, 1:], -1
    )
    visited = torch.ones(cities - 1, cities - 1, dtype=torch.bool, device=tours.device).tril(-1)
    choices = ordered.masked_fill(visited, -torch.inf).log_softmax(-1)
    return choices.diagonal(dim1=-2, dim2=-1).sum(-1)


def cycle_penalty(log_p: Tensor) -> Tensor:
    """`-log det(I - cP)`, with the edges back to city 0 masked from the probabilities P.

    It equals the sum over k of `trace((cP)^k) / k`, so it is 0 just when no cycle avoids the start.
    The usual `trace(exp(P))` weighs a cycle of k cities by 1/k!, and so cannot see a long one.
    """
    inner = log_p[..., 1:, 1:].exp()
    identity = torch.eye(inner.shape[-1], dtype=inner.dtype, device=inner.device)
    return -torch.logdet(identity - _CYCLE_DISCOUNT * inner)
