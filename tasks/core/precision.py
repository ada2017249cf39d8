"""The precision in which a rollout runs, which can be below that of the policy's parameters."""

from dataclasses import dataclass
from typing import Self

import torch


def coarsest(*dtypes: torch.dtype) -> torch.dtype:
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)


def too_coarse(dtype: torch.dtype) -> str:
    """The name of a type that has too few digits for second derivatives, or ""."""
    coarse = torch.finfo(dtype).eps > torch.finfo(torch.float32).eps
    return str(dtype).removeprefix("torch.") if coarse else ""


@dataclass(frozen=True)
class Precision:
    """The coarsest types on the way from the parameters to the policy's output, and to the loss."""

    policy: torch.dtype = torch.float64
    loss: torch.dtype = torch.float64

    def merge(self, other: Self) -> Self:
        return type(self)(coarsest(self.policy, other.policy), coarsest(self.loss, other.loss))

    def skip_reason(self, method: str) -> str:
        """Why rounding rules out a curvature method, or ""."""
        if name := too_coarse(self.policy):
            return f"the policy computes in {name}, which is too coarse; run it in float32"
        if method != "score" and (name := too_coarse(self.loss)):
            return (
                f"the simulator or the value function computes in {name}, which is too coarse; "
                "run it in float32"
            )
        return ""
