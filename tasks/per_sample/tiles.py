"""The replay of a policy with no memory, as one kernel on a fixed number of rows.

The horizon only decides how rows are grouped afterwards, and so never causes a new compilation.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends.recording.step import Recording
from ..compiler.kernel import Kernel
from ..compiler.recent import Recent
from ..core.actor import Actor
from ..core.distributions import DistParams
from ..core.trajectories import Trajectories
from ..core.trees import tensors
from .layers import Sums, contract
from .rowwise import Rowwise

POLICIES = Recent[Rowwise](8)
KERNELS = Recent[Kernel](32)
# A policy's constants are part of its key if they are no more than a normaliser's.
MOST_KEYED = 2**12


class Tiles:
    def __init__(
        self,
        actor: Actor,
        trajectories: Trajectories,
        rows: int,
        channels: int,
        compile: bool,
        step: Recording | None,
    ) -> None:
        """`step` is the policy's part of a recorded step, which tells if it has been met before."""
        if step and sum(map(Tensor.numel, step.constants)) <= MOST_KEYED:
            key = step.program.key, *actor.weights, repr([x.tolist() for x in step.constants]), rows
            policy = POLICIES.get(key, lambda: Rowwise(actor, trajectories, rows))
        else:
            policy = Rowwise(actor, trajectories, rows)
        self.rows, self.policy = rows, policy
        self.kernel = KERNELS.get(
            (policy.program.key, channels, compile), lambda: Kernel(policy.replay, compile)
        )
        self.run = self.kernel.bind([p.detach() for p in actor.weights.values()], policy.constants)

    @torch.no_grad()
    def gradients(
        self, trajectories: Trajectories, cotangents: Sequence[DistParams], out: dict[str, Tensor]
    ) -> DistParams:
        """Fill each parameter's [channel, trajectory, entry], and give the replayed heads."""
        groups = [tensors(trajectories.inputs), *cotangents]
        steps = min(trajectories.alive.shape[1], self.rows)
        heads = tuple(map(torch.empty_like, trajectories.heads))
        for first in range(0, len(trajectories), self.rows // steps):
            some = slice(first, first + self.rows // steps)
            sums = [
                Sums({name: x[k, some] for name, x in out.items()}) for k in range(len(cotangents))
            ]
            for step in range(0, trajectories.alive.shape[1], steps):
                tile = some, slice(step, step + steps)
                replayed = self._add([[x[tile] for x in group] for group in groups], sums)
                for params, part in zip(heads, replayed, strict=True):
                    params[tile] = part
            for channel in sums:
                channel.close()
        return heads

    def _add(self, groups: list[list[Tensor]], sums: list[Sums]) -> list[Tensor]:
        count, steps = groups[1][0].shape[:2]

        def by_trajectory(x: Any) -> Any:
            return x if x is None else x[: count * steps].unflatten(0, (count, steps))

        outputs = self.run(*([_padded(x.flatten(0, 1), self.rows) for x in g] for g in groups))
        heads, inputs, *channels = ([by_trajectory(x) for x in group] for group in outputs)
        for found, total in zip(channels, sums, strict=True):
            contract(self.policy.layers, inputs, found[: len(inputs)], total)
            for name, gradient in zip(self.policy.bare, found[len(inputs) :], strict=True):
                if gradient is not None:
                    total.add(name, gradient.sum(1))
        return heads


def _padded(x: Tensor, rows: int) -> Tensor:
    """With copies of the first row, which the policy is sure to accept."""
    return x if len(x) == rows else torch.cat([x, x[:1].expand(rows - len(x), *x.shape[1:])])
