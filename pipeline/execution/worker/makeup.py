"""Each worker builds a cell's objects for itself, so results merge only if those were the same."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from ...errors import CellError

# Devices round differently, as in an orthogonal initialisation.
TOLERANCE = 1e-4
_REMEDY = (
    "Let the factory draw from torch's global generator, which gradsweep seeds, or give it a fixed "
    "seed. If some workers have a GPU and some have none, `device: cpu` makes them agree"
)


@dataclass(frozen=True)
class Makeup:
    """A few numbers that tell one policy, value function and simulator from another."""

    tensors: dict[str, tuple[float, float]]
    """Each tensor's norm, and its component along a fixed direction."""
    env_drew_on_gpu: bool

    @classmethod
    def of(cls, policy: nn.Module, value: Any, env_drew_on_gpu: bool) -> Self:
        tensors = {}
        for role, module in (("policy", policy), ("value function", value)):
            if isinstance(module, nn.Module):
                for name, x in (*module.named_parameters(), *module.named_buffers()):
                    if not nn.parameter.is_lazy(x):
                        tensors[f"the {role}'s `{name}`"] = _sketch(x)
        return cls(tensors, env_drew_on_gpu)

    def require_same(self, other: Self) -> None:
        for name in {**self.tensors, **other.tensors}:
            mine, theirs = (x.tensors.get(name, (np.nan, np.nan)) for x in (self, other))
            if not np.allclose(mine, theirs, 0, TOLERANCE * mine[0]):
                raise CellError(f"ValueError: {name} differs each time that it is built. {_REMEDY}")
        if self.env_drew_on_gpu != other.env_drew_on_gpu:
            raise CellError(
                "ValueError: the simulator's factory draws other random numbers on a GPU than on a "
                "CPU, and this cell ran on both. Draw them on the CPU and then move them"
            )


def _sketch(tensor: torch.Tensor) -> tuple[float, float]:
    entries = np.nan_to_num(tensor.detach().to_dense().real.double().cpu().numpy(), True, 0, 0, 0)
    direction = np.random.default_rng(0).standard_normal(entries.size)
    return float(np.linalg.norm(entries.ravel())), float(entries.ravel() @ direction)
