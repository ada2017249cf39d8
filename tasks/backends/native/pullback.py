"""Per-trajectory gradients by the compiled policy."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...compiler.native.contraction import Contraction
from ...compiler.native.graph import WEIGHTS
from ...compiler.native.probe import Probe, flat
from ...core.distributions import DistParams
from .step import Half


@dataclass(frozen=True)
class NativePullback:
    policy: Half
    memories: int

    def __call__(
        self,
        inputs: Sequence[Tensor],
        weights: Sequence[Tensor],
        cotangents: Sequence[DistParams],
        out: Tensor,
    ) -> None:
        policy, compiled = self.policy, self.policy.compiled

        def build() -> None:
            compiled.contraction = Contraction(policy.function, self.memories)
            rows = torch.zeros(policy.function.rows, dtype=torch.int64)
            examples = [x[rows, x.shape[1] // 2] for x in inputs]
            compiled.contraction.verify(Probe(policy.function, examples, weights, policy.constants))

        compiled.require("contraction", build)
        assert compiled.contraction is not None
        shared = policy.tables | {WEIGHTS: flat(weights)}
        compiled.contraction.gradients(inputs, cotangents, shared, out)
