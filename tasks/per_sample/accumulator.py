"""Reduce per-trajectory gradients to their `Moments`, a few trajectories at a time."""

from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from ..stats.covariance import Array, RunningCovariance
from ..stats.moments import GROUPS, SKETCH, FiniteMask, Moments

SLABS = 16
LEAST_UNCENTRED = 0.05
LARGEST_SQUARE = 1e300


@dataclass(frozen=True)
class _Chunk:
    indices: Tensor
    products: Tensor
    sketches: Tensor


class Accumulator:
    """Absorbs the gradients of `blocks` equal blocks, a chunk at a time."""

    def __init__(self, sizes: list[int], first_index: int, blocks: int = 1) -> None:
        self.edges = (0, *accumulate(sizes))
        self.first_index = self.next_index = first_index
        self.blocks = blocks
        self.totals: dict[FiniteMask, RunningCovariance] = {}
        self.chunks: dict[FiniteMask, list[_Chunk]] = defaultdict(list)

    def add(self, gradients: Tensor) -> None:
        """Take [estimator, trajectory, parameter]."""
        indices = torch.arange(gradients.shape[1], device=gradients.device) + self.next_index
        self.next_index += len(indices)
        products = self._products(gradients)
        if gradients.dtype != torch.float64 and not _squares_fit(products.sum(0)):
            gradients = gradients.double()
            products = self._products(gradients)
        finite = products.sum(0).diagonal(dim1=1, dim2=2) < LARGEST_SQUARE
        if finite.all():
            self._absorb((True,) * len(gradients), gradients, products, indices)
            return
        for pattern in finite.unique(dim=0):
            rows = (finite == pattern).all(1)
            part = torch.where(pattern[:, None, None], gradients[:, rows], 0.0)
            self._absorb(tuple(pattern.tolist()), part, self._products(part), indices[rows])

    def moments(self) -> dict[FiniteMask, Moments]:
        return {key: self._finish(self.totals[key], chunks) for key, chunks in self.chunks.items()}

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
        running = RunningCovariance(count, _array(mean), _array(comoment), self.edges)
        self.totals[key] = self.totals[key].merge(running) if key in self.totals else running
        self.chunks[key].append(_Chunk(indices, products.sum(0), _sketch(gradients)))

    def _products(self, gradients: Tensor) -> Tensor:
        """[tensor, trajectory, estimator, estimator], in float64."""
        rows = gradients.transpose(0, 1)
        parts = (rows[..., a:b] for a, b in pairwise(self.edges))
        return torch.stack([part @ part.mT for part in parts]).double()

    def _finish(self, running: RunningCovariance, chunks: list[_Chunk]) -> Moments:
        sketches = torch.cat([chunk.sketches for chunk in chunks], 1).double()
        indices = torch.cat([chunk.indices for chunk in chunks])
        group_sums = (_members(indices % GROUPS, GROUPS) @ sketches).transpose(0, 1)
        size = (self.next_index - self.first_index) // self.blocks
        in_block = _members(
            (indices - self.first_index).div(size, rounding_mode="floor"), self.blocks
        )
        means = in_block @ sketches / in_block.sum(1, keepdim=True).clamp(min=1)
        centred = sketches.baddbmm_(in_block.T.expand(len(means), -1, -1), means, alpha=-1)
        centred = centred.transpose(0, 1)
        return Moments(
            running,
            _array(group_sums),
            indices.cpu().numpy() % GROUPS,
            _array(torch.cat([chunk.products for chunk in chunks])),
            _array(centred @ centred.mT),
        )


def _members(labels: Tensor, count: int) -> Tensor:
    """[label, trajectory], of 0 and 1. A product with it sums in a fixed order, also on a GPU."""
    return (labels == torch.arange(count, device=labels.device)[:, None]).double()


def _squares_fit(products: Tensor) -> bool:
    """Whether no square overflowed, and no estimator's squares are all close to underflow."""
    largest = products.diagonal(dim1=1, dim2=2).amax(0)
    return bool(((largest < 1e36) & (largest > 1e-20)).all())


def _sketch(gradients: Tensor) -> Tensor:
    """A linear map to at most `SKETCH` numbers that keeps inner products on average."""
    size = gradients.shape[2]
    if size <= SKETCH:
        return gradients.clone()
    # In slabs, so that the gradients are read once and the running sum stays in the cache.
    width = SKETCH * -(-size // (SKETCH * SLABS))
    signs = sketch_signs(size, gradients.device, gradients.dtype)
    total = gradients.new_zeros(*gradients.shape[:2], width)
    for slab, sign in zip(gradients.split(width, 2), signs.split(width), strict=True):
        total[..., : len(sign)].addcmul_(slab, sign)
    return total.view(*gradients.shape[:2], -1, SKETCH).sum(2)


@lru_cache(maxsize=2)
def sketch_signs(size: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """A gradient that is short enough is its own sketch."""
    signs = np.random.default_rng(0).choice([-1.0, 1.0], size) if size > SKETCH else np.ones(size)
    return torch.from_numpy(signs).to(device, dtype)


def _array(x: Tensor) -> Array:
    return x.cpu().numpy()
