"""What is kept of the per-trajectory gradients, in float64 and with no n-by-parameters array.

Means, variances and covariances are exact. Standard errors, cross-validation and the bias test need
to compare trajectories with each other. For them, trajectories are dealt into `GROUPS` groups, and
each group's sum is kept, folded into `SKETCH` numbers with random signs if it is longer than that.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache, reduce
from itertools import accumulate, pairwise
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..stats.covariance import Array, RunningCovariance

GROUPS = 32
SKETCH = 512
SLABS = 16
LEAST_UNCENTRED = 0.05

FiniteMask = tuple[bool, ...]
"""Which channels are finite. Trajectories are sorted by it, so a NaN costs only its own channel."""


@dataclass(frozen=True)
class Moments:
    spread: RunningCovariance
    group_sums: Array
    """[group, channel, sketch]"""
    groups: NDArray[np.int64]
    """[trajectory]"""
    products: Array
    """[trajectory, channel, channel]: inner products of a trajectory's gradients."""
    deviations: Array
    """The same for its sketch's deviations from the block's mean."""

    def merge(self, other: Self) -> Self:
        return type(self)(
            self.spread.merge(other.spread),
            self.group_sums + other.group_sums,
            np.concatenate([self.groups, other.groups]),
            np.concatenate([self.products, other.products]),
            np.concatenate([self.deviations, other.deviations]),
        )


@dataclass(frozen=True)
class _Chunk:
    indices: Tensor
    products: Tensor
    sketches: Tensor


class Accumulator:
    """Absorbs one block's gradients, a chunk at a time."""

    def __init__(self, sizes: list[int], first_index: int) -> None:
        self.edges = (0, *accumulate(sizes))
        self.next_index = first_index
        self.spreads: dict[FiniteMask, RunningCovariance] = {}
        self.chunks: dict[FiniteMask, list[_Chunk]] = defaultdict(list)

    def add(self, gradients: Tensor) -> None:
        """Take [channel, trajectory, parameter]."""
        indices = torch.arange(gradients.shape[1], device=gradients.device) + self.next_index
        self.next_index += len(indices)
        products = self._products(gradients)
        if gradients.dtype != torch.float64 and not _squares_fit(products.sum(0)):
            gradients = gradients.double()
            products = self._products(gradients)
        finite = products.sum(0).diagonal(dim1=1, dim2=2) < 1e300
        if finite.all():
            self._absorb((True,) * len(gradients), gradients, products, indices)
            return
        for pattern in finite.unique(dim=0):
            rows = (finite == pattern).all(1)
            part = torch.where(pattern[:, None, None], gradients[:, rows], 0.0)
            self._absorb(tuple(pattern.tolist()), part, self._products(part), indices[rows])

    def moments(self) -> dict[FiniteMask, Moments]:
        return {key: _finish(self.spreads[key], chunks) for key, chunks in self.chunks.items()}

    def _absorb(
        self, key: FiniteMask, gradients: Tensor, products: Tensor, indices: Tensor
    ) -> None:
        count, total = len(indices), products.sum(1)
        mean = gradients.mean(1).double()
        comoment = total - count * self._products(mean[:, None])[:, 0]
        # Centring takes three more passes over memory, so it is done only if digits are at stake.
        if (comoment < total * LEAST_UNCENTRED).diagonal(dim1=1, dim2=2).any():
            # Measured from one of them, equal gradients have a variance of exactly 0.
            centred = gradients - gradients[:, :1]
            offset = centred.mean(1, keepdim=True)
            mean = (gradients[:, :1].double() + offset)[:, 0]
            comoment = self._products(centred.sub_(offset)).sum(1)
        spread = RunningCovariance(count, _array(mean), _array(comoment), self.edges)
        self.spreads[key] = self.spreads[key].merge(spread) if key in self.spreads else spread
        self.chunks[key].append(_Chunk(indices, products.sum(0), _sketch(gradients)))

    def _products(self, gradients: Tensor) -> Tensor:
        """[tensor, trajectory, channel, channel], in float64."""
        rows = gradients.transpose(0, 1)
        parts = (rows[..., a:b] for a, b in pairwise(self.edges))
        return torch.stack([part @ part.mT for part in parts]).double()


def _finish(spread: RunningCovariance, chunks: list[_Chunk]) -> Moments:
    sketches = torch.cat([chunk.sketches for chunk in chunks], 1).double()
    groups = torch.cat([chunk.indices for chunk in chunks]) % GROUPS
    members = (groups == torch.arange(GROUPS, device=groups.device)[:, None]).double()
    group_sums = (members @ sketches).transpose(0, 1)
    centred = sketches.sub_(sketches.mean(1, keepdim=True)).transpose(0, 1)
    return Moments(
        spread,
        _array(group_sums),
        groups.cpu().numpy(),
        _array(torch.cat([chunk.products for chunk in chunks])),
        _array(centred @ centred.mT),
    )


def pooled(moments: dict[FiniteMask, Moments], channels: list[int]) -> Moments | None:
    """The moments of the trajectories on which all of `channels` are finite."""
    parts = [moments[key] for key in sorted(moments) if all(key[k] for k in channels)]
    return reduce(Moments.merge, parts) if parts else None


def _squares_fit(products: Tensor) -> bool:
    """Whether no square overflowed, and no channel's squares are all close to underflow."""
    largest = products.diagonal(dim1=1, dim2=2).amax(0)
    return bool(((largest < 1e36) & (largest > 1e-20)).all())


def _sketch(gradients: Tensor) -> Tensor:
    """A linear map to at most `SKETCH` numbers that keeps inner products on average."""
    size = gradients.shape[2]
    if size <= SKETCH:
        return gradients.clone()
    # In slabs, so that the gradients are read once and the running sum stays in the cache.
    width = SKETCH * -(-size // (SKETCH * SLABS))
    signs = _signs(size, gradients.device, gradients.dtype)
    total = gradients.new_zeros(*gradients.shape[:2], width)
    for slab, sign in zip(gradients.split(width, 2), signs.split(width), strict=True):
        total[..., : len(sign)].addcmul_(slab, sign)
    return total.view(*gradients.shape[:2], -1, SKETCH).sum(2)


@lru_cache(maxsize=2)
def _signs(size: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    return torch.from_numpy(np.random.default_rng(0).choice([-1.0, 1.0], size)).to(device, dtype)


def _array(x: Tensor) -> Array:
    return x.cpu().numpy()
