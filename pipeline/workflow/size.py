"""What follows from a sweep's size: whether it is refused, and whether compiling pays."""

import math
from statistics import fmean

from ...tasks.spec.settings import STEPS_THAT_REPAY_COMPILING
from ..errors import InputError
from .axes import Axis
from .grid import Workflow

MAX_CELLS = 1_000_000
MAX_RESULTS = 5_000_000

_SIZES = {"trajectories", "max_trajectories", "block", "horizon", "warmup"}
_SAME_KERNELS = {"seed", "horizon", "trajectories", "sigma", "discount", "checkpoint", "train"}


def check_cell_count(axes: list[Axis], complete: bool = True) -> None:
    cells = math.prod(len(axis.values) for axis in axes)
    if cells > MAX_CELLS:
        count = f"{cells:,}" if complete else f"at least {cells:,}"
        raise InputError(f"sweep: has {count} cells; the limit is {MAX_CELLS:,}")


def check_memory(workflow: Workflow) -> None:
    sizes = {
        axis.key: sorted(filter(None, axis.values)) for axis in workflow.axes if axis.key in _SIZES
    }
    largest = {key: values[-1] for key, values in sizes.items() if values}
    workflow.spec(largest)  # The settings know their limits, and these cells come nearest to them.
    workflow.spec(largest | {key: sizes[key][0] for key in sizes.keys() & {"block"}})
    if (results := len(workflow) * max(_iterations(workflow))) > MAX_RESULTS:
        raise InputError(
            f"train.iterations: all cells together make {results:,} results, too many to hold in "
            f"memory; the limit is {MAX_RESULTS:,}"
        )


def repays_compiling(workflow: Workflow) -> bool:
    """What `compile: auto` means. It ignores the cluster, so that any cluster gives one answer."""
    steps = fmean(workflow.values("horizon")) * fmean(workflow.values("trajectories"))
    cells_per_shape = math.prod(len(axis.values) for axis in workflow.axes if _shares_kernels(axis))
    return steps * fmean(_iterations(workflow)) * cells_per_shape >= STEPS_THAT_REPAY_COMPILING


def _shares_kernels(axis: Axis) -> bool:
    numeric = all(type(value) in (int, float) for value in axis.values)
    return axis.key.partition(".")[0] in _SAME_KERNELS or (axis.key.startswith("env.") and numeric)


def _iterations(workflow: Workflow) -> list[int]:
    return [iterations or 1 for iterations in workflow.values("train.iterations")]
