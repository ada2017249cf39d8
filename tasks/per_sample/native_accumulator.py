"""`Accumulator`, with its passes over the gradients in C and in float64 throughout."""

from array import array
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from ..compiler.native.kernel import call
from ..compiler.native.toolchain import hand_written
from ..stats.covariance import RunningCovariance
from ..stats.moments import GROUPS, SKETCH, FiniteMask, Moments
from .accumulator import LARGEST_SQUARE, sketch_signs

Chunk = tuple[Tensor, Tensor, Tensor]
"""Some trajectories' indices, inner products and sketches."""


class NativeAccumulator:
    """Raises `UnsupportedError` if its C does not compile."""

    def __init__(self, sizes: list[int], first_index: int, real: torch.dtype) -> None:
        self.library = hand_written(__package__, "moments.c", real)
        self.edges, self.next_index, self.real = (0, *accumulate(sizes)), first_index, real
        self.signs = sketch_signs(self.edges[-1], torch.device("cpu"), real)
        self.parts: dict[FiniteMask, _Part] = {}

    def add(self, gradients: Tensor) -> None:
        """Take [estimator, trajectory, parameter]."""
        assert (gradients.dtype, gradients.shape[2]) == (self.real, self.edges[-1])
        count, rows, _ = gradients.shape
        indices = torch.arange(self.next_index, self.next_index + rows)
        self.next_index += rows
        products, sketches = self._measure(gradients)
        finite = products.diagonal(dim1=1, dim2=2) < LARGEST_SQUARE
        if finite.all():
            self._absorb((True,) * count, gradients, (indices, products, sketches))
            return
        for pattern in finite.unique(dim=0):
            own = (finite == pattern).all(1)
            part = torch.where(pattern[:, None, None], gradients[:, own], 0.0)
            self._absorb(tuple(pattern.tolist()), part, (indices[own], *self._measure(part)))

    def moments(self) -> dict[FiniteMask, Moments]:
        return {key: self._finish(part) for key, part in self.parts.items()}

    def _measure(self, gradients: Tensor) -> tuple[Tensor, Tensor]:
        count, rows, size = gradients.shape
        products = _zeros(rows, count, count)
        sketches = torch.empty(rows, count, min(size, SKETCH), dtype=torch.float64)
        call(self.library.measure, *_arguments(gradients), self.signs, products, sketches)
        return products, sketches

    def _absorb(self, key: FiniteMask, gradients: Tensor, chunk: Chunk) -> None:
        if key not in self.parts:
            self.parts[key] = _Part(gradients[:, 0], len(self.edges) - 1)
        part, edges = self.parts[key], array("q", self.edges)
        call(
            self.library.absorb, *_arguments(gradients), edges, part.origin, part.sum, part.squares
        )
        part.chunks.append(chunk)

    def _finish(self, part: "_Part") -> Moments:
        indices, products, sketches = zip(*part.chunks, strict=True)
        groups, (count, _) = torch.cat(indices) % GROUPS, part.origin.shape
        rows, size = len(groups), sketches[0].shape[2]
        offset = part.sum.numpy() / rows
        mean = part.origin.numpy() + offset
        # The sketch of the mean is the mean of the sketches, and far less to read.
        signed = np.zeros((count, -(-self.edges[-1] // size) * size))
        signed[:, : self.edges[-1]] = mean * self.signs.numpy()
        centre = torch.from_numpy(signed.reshape(count, -1, size).sum(1))
        group_sums, deviations = _zeros(GROUPS, count, size), _zeros(rows, count, count)
        for (first, last), x in zip(
            pairwise(accumulate(map(len, sketches), initial=0)), sketches, strict=True
        ):
            call(
                self.library.compare,
                *(x, len(x), count, size, groups[first:last], centre, _zeros(count, SKETCH)),
                *(group_sums, deviations[first:last]),
            )
        between = np.stack([offset[:, a:b] @ offset[:, a:b].T for a, b in pairwise(self.edges)])
        comoment = part.squares.numpy() - rows * between
        running = RunningCovariance(rows, mean, comoment, self.edges)
        arrays = group_sums, groups, torch.cat(products), deviations
        return Moments(running, *(x.numpy() for x in arrays))


class _Part:
    """Sums over the trajectories with one `FiniteMask`, measured from the first of them. So equal
    gradients have a variance of exactly 0, and centring loses at most a factor of their number."""

    def __init__(self, origin: Tensor, segments: int) -> None:
        self.origin = _zeros(*origin.shape).copy_(origin)
        self.sum, self.squares = _zeros(*origin.shape), _zeros(segments, len(origin), len(origin))
        self.chunks: list[Chunk] = []


def _arguments(gradients: Tensor) -> tuple[Tensor | int, ...]:
    """The arguments with which each pass begins."""
    gradients = gradients if gradients.stride(2) == 1 else gradients.contiguous()
    (count, rows, size), strides = gradients.shape, gradients.stride()
    return gradients, count, strides[0], rows, strides[1], size, _zeros(count, SKETCH)


def _zeros(*shape: int) -> Tensor:
    return torch.zeros(shape, dtype=torch.float64)
