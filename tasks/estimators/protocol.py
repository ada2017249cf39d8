"""The two kinds of estimator. A subclass of either needs only a name and one method."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from torch import Tensor

from ..core.distributions import DistParams
from ..spec.capabilities import Capabilities
from ..stats.weights import Pair
from .batch import Batch


@dataclass(frozen=True)
class StepwiseMix:
    """A cotangent that mixes score and pathwise step by step."""

    cotangent: DistParams
    alpha: float | Tensor
    """The mean weight on pathwise: one number, or one for each block."""


@runtime_checkable
class Estimator(Protocol):
    """A cotangent c on the policy's output y, for each trajectory i and step t.

    Trajectory i's gradient is the sum over t of c[i, t] · dy[i, t] / d(parameters), at fixed
    observations. The estimate is the mean over trajectories.
    """

    name: str
    unbiased: bool = False
    """If true, no bias is measured, and the others' bias may be measured against this one."""
    needs_pathwise: bool = True
    """Whether it reads `batch.pathwise` or calls `batch.vjp`."""

    def skip_reason(self, capabilities: Capabilities) -> str:
        """Why it does not apply to a problem, or ""."""
        return capabilities.no_pathwise if self.needs_pathwise else capabilities.no_score

    @abstractmethod
    def cotangent(self, batch: Batch) -> DistParams | StepwiseMix:
        """In the form of `batch.trajectories.dist_params`. It may raise `UnsupportedError`."""


@runtime_checkable
class Mixture(Protocol):
    """(1 - alpha) * base + alpha * pathwise, with one alpha for the whole batch."""

    name: str
    base: str = "score"
    """The name of an unbiased estimator."""

    def skip_reason(self, capabilities: Capabilities) -> str:
        """Why it does not apply to a problem, or ""."""
        return capabilities.no_pathwise or capabilities.no_score

    @abstractmethod
    def weight(self, pair: Pair) -> float:
        """alpha, from the moments of the two."""


AnyEstimator = Estimator | Mixture
