"""Edge probabilities in which each city is left once and entered once."""

import numpy as np
import torch
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components, maximum_bipartite_matching
from torch import Tensor


def sinkhorn(scores: Tensor, edges: Tensor, iterations: int = 20) -> tuple[Tensor, Tensor]:
    """Log-probabilities `[instances, cities, cities]` and whether each instance is feasible.

    Columns and rows are normalised in turn, in log space, so rows sum to 1 and columns approach
    it. Missing edges get -inf. An instance is infeasible if no choice of edges leaves and enters
    each city once: all its entries are -inf, with zero gradient, and the others are unaffected.
    """
    usable = torch.from_numpy(np.stack([_usable(mask) for mask in edges.cpu().numpy()]))
    usable = usable.to(scores.device)
    feasible = usable.flatten(1).any(1)
    # An infeasible instance runs on constants, since a row of -inf would give NaN.
    filler = torch.where(feasible, -torch.inf, 0.0).to(scores)[:, None, None]
    log_p = torch.where(usable, scores, filler)
    for _ in range(iterations):
        log_p = log_p.log_softmax(-2).log_softmax(-1)
    return torch.where(usable, log_p, -torch.inf), feasible


def _usable(edges: np.ndarray) -> np.ndarray:
    """The edges that lie in some perfect matching. Sinkhorn sends the rest to 0, but slowly."""
    match = maximum_bipartite_matching(csr_array(edges), perm_type="column")
    if (match < 0).any():
        return np.zeros_like(edges)
    # With the matching on the diagonal, an edge can be swapped in if it lies on a cycle.
    _, row_group = connected_components(csr_array(edges[:, match]), connection="strong")
    usable: np.ndarray = edges & (row_group[:, None] == row_group[match.argsort()])
    return usable
