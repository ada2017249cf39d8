"""The stages of one analysis, which `run_stages` runs in order and the Dask graph fans out.

    check -> rollout (per block) -> find jumps -> estimate -> pilot -> measure (per block) -> finish

With `max_trajectories`, the second to the fourth repeat while the estimate asks for further blocks.
A block's numbers depend only on the settings and its index. Blocks are merged left to right, so
any schedule gives the same bits. Everything that passes between stages is small and picklable.

The two stages for blocks take a bundle of them, which is a single block except on a GPU.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import Any, Protocol, Self, TypeVar

from .findings import Finding
from .results import Result


class Mergeable(Protocol):
    def merge(self, other: Self) -> Self:
        """This summary followed by the next block's. Neither is changed."""


Summary = TypeVar("Summary", bound=Mergeable)


class Analysis(ABC):
    """A problem that is ready to run. It stays in the process that made it.

    By default only `rollout` and `finish` do anything.
    """

    blocks: int
    curvature_blocks = 0

    def check(self) -> tuple[Finding, ...]:
        """The quick checks that fail."""
        return ()

    def bundle_size(self, failures: tuple[Finding, ...]) -> int:
        """How many blocks it can simulate as one batch."""
        return 1

    @abstractmethod
    def rollout(self, blocks: range, failures: tuple[Finding, ...] = ()) -> Mergeable: ...

    def find_jumps(self, stats: Any) -> Any:
        return None

    def estimate(self, stats: Any, failures: tuple[Finding, ...], jumps: Any) -> Any:
        return stats

    def further_blocks(self, estimate: Any) -> range:
        return range(0)

    def pilot(self, estimate: Any) -> Any:
        """The estimate, with what the blocks are to measure along its direction."""
        return estimate

    def measure(self, piloted: Any, blocks: range) -> Mergeable:
        raise IndexError("this analysis has no curvature blocks")

    @abstractmethod
    def finish(self, piloted: Any, samples: Any | None) -> Result: ...


def merge(first: Summary, second: Summary) -> Summary:
    return first.merge(second)


def bundles(blocks: range, size: int) -> list[range]:
    return [blocks[k : k + size] for k in range(0, len(blocks), size)]


def judge(analysis: Analysis, failures: tuple[Finding, ...], stats: Any) -> Any:
    """The stages between the blocks of rollouts and those of measurements."""
    estimate = analysis.estimate(stats, failures, analysis.find_jumps(stats))
    return estimate if analysis.further_blocks(estimate) else analysis.pilot(estimate)


def run_stages(analysis: Analysis, reached: Callable[[str], None] = lambda _: None) -> Result:
    """Run every stage here, one bundle in memory at a time. `reached` is told of the progress."""
    reached("the quick checks")
    failures = analysis.check()
    rollout, size = partial(analysis.rollout, failures=failures), analysis.bundle_size(failures)

    def each(what: str, stage: Callable[[range], Mergeable], blocks: range) -> Iterator[Mergeable]:
        for bundle in bundles(blocks, size):
            reached(f"{what}, block {bundle.start + 1} of {blocks.stop}")
            yield stage(bundle)
        reached(f"what follows from {what}")

    stats = reduce(merge, each("the gradients", rollout, range(analysis.blocks)))
    while blocks := analysis.further_blocks(estimate := judge(analysis, failures, stats)):
        stats = reduce(merge, each("the gradients", rollout, blocks), stats)
    due = range(analysis.curvature_blocks)
    measured = each("the curvature", partial(analysis.measure, estimate), due)
    return analysis.finish(estimate, reduce(merge, measured) if due else None)
