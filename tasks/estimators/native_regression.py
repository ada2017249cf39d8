"""The regressions of `regression.py` in C, for batches that the native backend simulated."""

import torch
from torch import Tensor

from ..compiler.native.kernel import call
from ..compiler.native.toolchain import hand_written
from ..core.declining import Attempt
from ..core.trajectories import Trajectories
from .regression import HANDICAPS, PENALTIES, Regressions

# No CPU's vectors make a longer chunk of rows.
CHUNK = 32


def regressions_for(trajectories: Trajectories) -> Regressions:
    if trajectories.compiled_policy:
        with Attempt():
            return NativeRegressions()
    return Regressions()


class NativeRegressions(Regressions):
    def __init__(self) -> None:
        self.library = hand_written(__package__, "regression.c", torch.float64)

    def standardized(self, x: Tensor, fitted: Tensor, limit: float) -> Tensor:
        found = x.new_empty(x.shape)
        call(self.library.standardize, *_plain(x, fitted), *x.shape, x.new_tensor(limit), found)
        return found

    def coefficients(
        self, features: Tensor, fitted: Tensor, targets: Tensor
    ) -> tuple[Tensor, Tensor]:
        weights = self._fit(features, fitted, targets, targets.shape[1], None)
        return weights[..., :-1], weights[..., -1:]

    def residuals(self, features: Tensor, fitted: Tensor, *targets: Tensor) -> tuple[Tensor, ...]:
        joined, group = torch.cat(targets, 1), targets[0].shape[1]
        found = joined.new_empty(joined.shape)
        self._fit(features, fitted, joined, group, found)
        return tuple(found.split(group, 1))

    def _fit(
        self, features: Tensor, fitted: Tensor, targets: Tensor, group: int, left: Tensor | None
    ) -> Tensor:
        (steps, size, rows), count = features.shape, targets.shape[1]
        work = (2 * size + count + 4) * (rows + CHUNK)
        work += (len(PENALTIES) + 1) * size * (size + count + 1)
        weights = features.new_empty(steps, count, size + 1)
        arguments: list[Tensor | int] = [
            *_plain(features, fitted, targets),
            *(steps, size, rows, count, group),
            *features.new_tensor([PENALTIES, HANDICAPS]),
            len(PENALTIES),
            weights,
            0 if left is None else left,
            features.new_empty(work),
        ]
        call(self.library.ridge, *arguments)
        return weights


def _plain(*arrays: Tensor) -> list[Tensor]:
    """The C trusts their types and sizes."""
    assert {(x.dtype, x.shape[::2]) for x in arrays} == {(torch.float64, arrays[0].shape[::2])}
    return [x.contiguous() for x in arrays]
