"""What a backend offers. Any method may decline, by raising `UnsupportedError` with a reason."""

from dataclasses import dataclass
from typing import Protocol, Self

from torch import Tensor

from ..spec.errors import UnsupportedError
from .backward import Adjoint, BackwardRule
from .step import Start
from .trajectories import Trajectories


class Rollout(Protocol):
    """A simulated batch, with whatever its backend keeps for going back through it."""

    @property
    def costs(self) -> Tensor:
        """As in `Trajectories`."""

    def trajectories(self) -> Trajectories: ...

    def vjp(self, rule: BackwardRule) -> Adjoint:
        """One backward pass of each trajectory's loss, to the policy's output at every step."""


class Backend(Protocol):
    """A way to simulate. Its constructor takes the `Problem`.

    It may also have these methods. Where it lacks one, the next backend runs it.

    - `jet(start, direction)` rolls out with two forward derivatives, and gives `Derivatives`.
      `direction` has a tensor for each weight.
    - `precision(start)` gives the `Precision` in which a rollout computes, and the rollout if
      finding that took one.
    """

    @property
    def name(self) -> str: ...

    def rollout(self, start: Start, rule: BackwardRule | None) -> Rollout:
        """Run the horizon from `start`, with the policy's weights as they are now.

        `rule` is the backward pass that will follow, or None if there will be none.
        """


@dataclass(frozen=True)
class Derivatives:
    """Of each trajectory's loss, along a direction in the policy's weights."""

    slope: Tensor
    curvature: Tensor
    rollout: Rollout | None = None
    """The rollout at which they were taken, if it can be used again."""

    @classmethod
    def of_jet(cls, slope: Tensor | None, curvature: Tensor | None, rollout: Rollout) -> Self:
        """None stands for a derivative that is known to be zero."""
        if slope is None:
            raise UnsupportedError("no forward derivative reaches the loss")
        return cls(slope, slope.new_zeros(slope.shape) if curvature is None else curvature, rollout)
