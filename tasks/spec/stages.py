"""The stages of one analysis, which `analyze` runs in order and the Dask graph fans out.

    rollout (per block) -> estimate (merge) -> curvature (per block) -> finish (merge)

With `max_trajectories`, the first two repeat for as long as the estimate asks for further blocks.
A block's numbers depend only on the settings and its index. Blocks are merged left to right, so
any schedule gives the same bits. Everything that passes between stages is small and picklable.
"""

from functools import reduce
from typing import Any, Protocol, Self, TypeVar

from .results import Result


class Mergeable(Protocol):
    def merge(self, other: Self) -> Self:
        """This summary followed by the next block's. Neither is changed."""


Summary = TypeVar("Summary", bound=Mergeable)


class Analysis(Protocol):
    """An environment, a policy and settings, ready to run. It stays in the process that made it."""

    @property
    def blocks(self) -> int: ...

    @property
    def curvature_blocks(self) -> int: ...

    def rollout(self, block: int) -> Mergeable: ...

    def estimate(self, stats: Any) -> Any: ...

    def further_blocks(self, estimate: Any) -> range: ...

    def curvature(self, estimate: Any, block: int) -> Mergeable: ...

    def finish(self, estimate: Any, samples: Any | None) -> Result: ...


def merge(first: Summary, second: Summary) -> Summary:
    return first.merge(second)


def run_stages(analysis: Analysis) -> Result:
    """Run every stage here, one block in memory at a time."""
    stats = reduce(merge, map(analysis.rollout, range(analysis.blocks)))
    while blocks := analysis.further_blocks(estimate := analysis.estimate(stats)):
        stats = reduce(merge, map(analysis.rollout, blocks), stats)
    curvatures = (analysis.curvature(estimate, k) for k in range(analysis.curvature_blocks))
    merged = reduce(merge, curvatures) if analysis.curvature_blocks else None
    return analysis.finish(estimate, merged)
