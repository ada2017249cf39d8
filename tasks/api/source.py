"""What the driver needs from whatever gives it trajectories."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

from torch import Tensor

from ..backends.simulator import Simulator
from ..core.actor import Actor
from ..curvature.samples import Samples
from ..estimators.batch import Batch
from ..estimators.protocol import Estimator
from ..spec.findings import Finding
from ..spec.results import Result
from ..spec.settings import Settings
from ..spec.usage import Usage
from ..stats.estimate import Estimate
from ..stats.gradient_stats import GradientStats
from ..stats.jumps import Jump


@dataclass(frozen=True)
class Passes:
    """What a block is wanted for."""

    backward: bool
    only: Estimator | None = None
    """One that takes a pass of its own, if nothing else needs any."""
    find_jumps: bool = False
    """Whether the search for jumps will follow."""
    blocks: int = 1
    """How many blocks to simulate as one batch. It is never above the source's `bundle_size`."""


@dataclass(frozen=True)
class Block:
    batch: Batch
    rows: range
    """The numbers, within the whole analysis, of the trajectories that count."""
    lengths: Tensor
    """[trajectory]: the steps up to the first end that an action may have caused."""
    usage: Callable[[], Usage]
    """What has been simulated for it so far."""
    served: Estimator | None = None
    """The estimator that took the backward pass, if pathwise did not."""
    jumps: tuple[Jump, ...] | None = None
    """If the source looked for them while it rolled out."""
    warnings: tuple[str, ...] = ()


class TrajectorySource(ABC):
    """Gives trajectories and backward passes, and says whether it can be replayed."""

    actor: Actor
    settings: Settings
    blocks = 1
    may_end = True
    """Whether an episode could end early, as far as the source can tell without its code."""
    advice: str
    """How a warning about a bad gradient ends."""

    def check(self) -> tuple[Finding, ...]:
        """The quick checks that fail."""
        return ()

    def heed(self, failures: tuple[Finding, ...]) -> None:
        """Simulate from now on as these failures require. Another worker may have found them."""
        return

    def bundle_size(self) -> int:
        """How many full blocks it can simulate as one batch."""
        return 1

    @abstractmethod
    def block(self, index: int, passes: Passes) -> Block:
        """Called inside `actor.isolated()`, which also covers the use of its batch."""

    def find_jumps(self, stats: GradientStats) -> tuple[Jump, ...] | None:
        """Those in the simulator's code, or None if that cannot be searched."""
        return stats.jumps

    def why_no_replay(self) -> str:
        """Why there can be no further rollouts, or ""."""
        return ""

    @abstractmethod
    def replaying(self) -> AbstractContextManager[Simulator]:
        """Further rollouts, on fresh noise and with other weights."""

    def own_samples(self, estimate: Estimate, direction: Tensor) -> Samples:
        """Where there is no replay, the derivatives along the direction on its own trajectories."""
        return Samples({}, failure=self.why_no_replay())

    def diagnose(self) -> Result:
        return Result({})
