"""The compiled policy, run again on the observations of a rollout."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ...compiler.native.contraction import Contraction, by_step
from ...compiler.native.function import flat
from ...compiler.native.graph import WEIGHTS
from ...compiler.native.kernel import Target, run
from ...compiler.native.probe import KernelProbe
from ...core.distributions import DistParams
from .ports import Ports, by_trajectory, history, named
from .step import Piece


class Activations(NamedTuple):
    """What a rollout kept, under these weights, and which of its rows are now in question."""

    ports: Ports
    weights: Tensor
    rows: range

    def fitting(self, weights: Tensor, count: int) -> Ports:
        """The tiles of `count` rows, or nothing if they must be computed again."""
        tile, lane = divmod(self.rows.start, Target(weights.dtype, weights.device).lanes)
        fits = (lane, self.rows.step, len(self.rows)) == (0, 1, count) and self.weights.equal(
            weights
        )
        return {name: x[tile:] for name, x in self.ports.items()} if fits else {}


@dataclass(frozen=True)
class NativePolicy:
    """A `CompiledPolicy`. Its last `memories` inputs are carried from step to step."""

    piece: Piece
    memories: int
    kept: Activations

    def for_rows(self, rows: range) -> Self:
        own = self.kept.rows[rows.start : rows.stop : rows.step]
        return replace(self, kept=self.kept._replace(rows=own))

    def outputs(self, inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> DistParams:
        function, (rows, steps) = self.piece.function, inputs[0].shape[:2]
        function.require_fit(inputs, function.input_types, weights, (rows, steps))
        ports, edge = [by_step(x, function.target) for x in inputs], len(inputs) - self.memories
        ports[edge:] = memory = [function.target.in_lanes(x[0]) for x in ports[edge:]]
        types = function.output_types[: len(function.output_types) - self.memories]
        types = [x._replace(shape=torch.Size([rows, *x.shape[1:]])) for x in types]
        found = [history(x, steps, function.target) for x in types]
        bound = named("", ports, found + memory) | {WEIGHTS: flat(weights)}
        with function.watching_faults(steps, rows) as faults:
            run([self.piece.stage("values", bound | faults)], range(steps), rows)
        return tuple(
            by_trajectory(x, like, rows, steps) for x, like in zip(found, types, strict=True)
        )

    def gradients(
        self,
        inputs: Sequence[Tensor],
        weights: Sequence[Tensor],
        cotangents: Sequence[DistParams],
        out: Tensor,
    ) -> None:
        piece, compiled = self.piece, self.piece.compiled

        def build() -> None:
            compiled.contraction = Contraction(piece.function, self.memories)
            rows = torch.zeros(piece.function.rows, dtype=torch.int64)
            examples = [x[rows, x.shape[1] // 2] for x in inputs]
            compiled.contraction.verify(
                KernelProbe(piece.function, examples, weights, piece.constants)
            )

        piece.function.require_fit(inputs, piece.function.input_types, weights, inputs[0].shape[:2])
        compiled.require("contraction", build)
        assert compiled.contraction is not None
        shared = piece.tables | {WEIGHTS: flat(weights)}
        activations = self.kept.fitting(shared[WEIGHTS], len(inputs[0]))
        compiled.contraction.gradients(inputs, cotangents, shared, out, activations)
