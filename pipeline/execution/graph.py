"""One cell's Dask graph, and the function behind each of its tasks.

    check -> rollout (per block) -> merge -> estimate -> curvature (per block) -> merge -> write

The task `estimate` runs three stages: it finds jumps, estimates and pilots.

Only a worker knows how many blocks there are, because a stateful simulator sets its own size. So
each task takes its share of them and returns their summaries unmerged. These are then merged left
to right, as `analyze` does, and the bits do not depend on how the work was divided. Likewise the
task `check` says how many blocks a GPU runs as one bundle, which leaves some tasks with no share.

With `max_trajectories` a graph is one look. It starts from the failed checks and the stats that the
last look saved, and if the batch must grow again it saves its own in place of a result.

The scheduler unpickles these functions, so they import torch only when they run.
"""

import sys
from collections.abc import Callable, Mapping
from functools import cache, reduce
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from dask.task_spec import List, Task, TaskRef
from distributed import get_worker

from ...tasks.spec.findings import Finding
from ...tasks.spec.results import Result
from ...tasks.spec.stages import Analysis, bundles, judge, run_stages
from ...tasks.spec.stages import merge as merge_summaries
from ...tasks.stats.stopping import LIMIT
from ..store.state import read_stats, saved_count, write_stats
from .worker.guard import require_current
from .worker.job import Job, StageOutput

if TYPE_CHECKING:
    from .worker.cache import WorkerCache

Key = tuple[str | int, ...]
Files = Mapping[str, bytes]
Output = TypeVar("Output")

# Summaries that one task merges: enough to keep up with the rollouts, few enough to fit in memory.
FAN_IN = 16
# With this many cells of at most this many steps, each cell is one task, to save Dask's overhead.
MANY_CELLS, FEW_STEPS = 200, 2048


class Checked(NamedTuple):
    """What the task `check` tells the others."""

    failures: tuple[Finding, ...] = ()
    bundle_size: int = 1


def cell_graph(job: Job, files: Mapping[str, Any], submission: int) -> tuple[dict[Key, Task], Key]:
    """The graph and its last key. `files` maps digests to futures of the files' contents."""
    graph: dict[Key, Task] = {}
    settings = job.cell.settings
    sent = Task(None, dict, List(*(List(name, TaskRef(file.key)) for name, file in files.items())))

    def add(function: Callable[..., Any], number: int, *arguments: object) -> Key:
        # Keys must be new: for one that it still holds, Dask returns the old result or error.
        key: Key = (function.__name__, job.run.id, submission, *job.position, number)
        references = (TaskRef(item) if isinstance(item, tuple) else item for item in arguments)
        graph[key] = Task(key, function, job, sent, *references)
        return key

    def folded(parts: list[Key]) -> list[Key]:
        while len(parts) > FAN_IN:
            parts[:FAN_IN] = [add(merge, len(graph), len(graph), *parts[:FAN_IN])]
        return parts

    if job.cell.train:
        return graph, add(train, 0)
    count = -(-settings.trajectories // settings.block)
    small = count == 1 and settings.trajectories * settings.horizon <= FEW_STEPS
    if small and job.run.cells >= MANY_CELLS and not job.grows:
        return graph, add(all_stages, 0)
    new = count * len(job.batches)
    may_bundle = count > 1 and job.cell.device != "cpu"
    checked = add(check, 0) if settings.check or may_bundle else StageOutput(Checked())
    parts = [add(saved_stats, 0)] if job.saved else []
    parts = folded(parts + [add(rollout, k, k, new, checked) for k in range(new)])
    if job.grows:
        parts = [add(merge, len(graph), len(graph), *parts)]
    estimated = add(estimate, 0, checked, *parts)
    count = 1 if settings.curvature == () else count
    curvatures = folded([add(curvature, k, k, count, checked, estimated) for k in range(count)])
    if job.grows:
        return graph, add(write_look, 0, checked, parts[0], estimated, *curvatures)
    return graph, add(write, 0, estimated, *curvatures)


def saved_stats(job: Job, files: Files) -> StageOutput:
    return StageOutput([stats for _, stats in read_stats(job.draft(), job.stamp, job.saved)])


def check(job: Job, files: Files) -> StageOutput:
    def work(analysis: Analysis) -> StageOutput:
        saved = read_stats(job.draft(), job.stamp, job.saved) if job.saved else []
        failures = saved[0][0] if saved else analysis.check()
        return StageOutput(Checked(failures, analysis.bundle_size(failures)))

    return _stage(job, files, "check", work)


def rollout(job: Job, files: Files, part: int, parts: int, checked: StageOutput) -> StageOutput:
    def work(analysis: Analysis) -> StageOutput:
        blocks = range(job.batches.start * analysis.blocks, job.batches.stop * analysis.blocks)
        failures, size = checked.open()
        share = _share(bundles(blocks, size), part, parts)
        return StageOutput([analysis.rollout(bundle, failures) for bundle in share])

    return _stage(job, files, f"rollout {part}", work, checked)


def merge(job: Job, files: Files, number: int, *parts: StageOutput) -> StageOutput:
    return _stage(job, files, f"merge {number}", lambda _: StageOutput(_merged(parts)), *parts)


def estimate(job: Job, files: Files, checked: StageOutput, *parts: StageOutput) -> StageOutput:
    def work(analysis: Analysis) -> StageOutput:
        return StageOutput(judge(analysis, checked.open().failures, _merged(parts)[0]))

    return _stage(job, files, "estimate", work, checked, *parts)


def curvature(
    job: Job, files: Files, part: int, parts: int, checked: StageOutput, estimated: StageOutput
) -> StageOutput:
    def work(analysis: Analysis) -> StageOutput:
        if analysis.further_blocks(estimated.open()):
            return StageOutput([])
        due = bundles(range(analysis.curvature_blocks), checked.open().bundle_size)
        share = _share(due, part, parts)
        return StageOutput([analysis.measure(estimated.open(), bundle) for bundle in share])

    return _stage(job, files, f"curvature {part}", work, estimated)


def write(job: Job, files: Files, estimated: StageOutput, *parts: StageOutput) -> None:
    def work(analysis: Analysis) -> None:
        _write(job, analysis.finish(estimated.open(), next(iter(_merged(parts)), None)))

    _stage(job, files, "write", work, estimated, *parts)


def write_look(
    job: Job,
    files: Files,
    checked: StageOutput,
    stats: StageOutput,
    estimated: StageOutput,
    *parts: StageOutput,
) -> None:
    count = job.batches.stop * job.cell.settings.trajectories

    def work(analysis: Analysis) -> None:
        # After a worker's death Dask may repeat a look that has already been saved.
        draft = job.draft()
        saved = saved_count(draft.store, job.position, draft.record, job.stamp)
        if not draft.is_wanted or saved != job.saved:
            return
        result = None
        if not analysis.further_blocks(estimated.open()):
            result = analysis.finish(estimated.open(), next(iter(_merged(parts)), None))
        require_current(job.run)
        if undecided := result is None or result.values.get("stop_reason") == LIMIT:
            write_stats(draft, job.stamp, count, (checked.open().failures, stats.open()[0]))
        if result is None:
            draft.save({"status": "pending", "trajectories": count})
        else:
            limit = job.cell.settings.max_trajectories
            draft.finish(result, job.run.options, limit, keep_state=undecided)

    _stage(job, files, "write", work, stats, estimated, *parts)


def all_stages(job: Job, files: Files) -> None:
    _stage(job, files, "the cell", lambda analysis: _write(job, run_stages(analysis)))


def train(job: Job, files: Files) -> None:
    """One segment of the iterations. The task is submitted again until the training is done."""
    with _worker_cache().task(job, "training") as guard:
        from .worker.training import train_segment

        train_segment(job, files, guard)


def choose_device(job: Job, files: Files) -> str:
    with _worker_cache().task(job, "choosing the device") as guard, guard.deadline():
        return _worker_cache().device(job, files)


def _stage(
    job: Job, files: Files, name: str, work: Callable[[Analysis], Output], *inputs: StageOutput
) -> Output:
    with _worker_cache().task(job, name) as guard, guard.deadline():
        return _worker_cache().stage(job, files, work, inputs)


@cache
def _worker_cache() -> "WorkerCache":
    # Dask's threads sample messages with `random`, which would shift a running task's numbers. So
    # Dask keeps the module that it has, and the tasks and the user's code import a new copy. That
    # is safe only in a process that a nanny started, and before the tasks' code is imported.
    if get_worker().nanny and "gradsweep.tasks.core.randomness" not in sys.modules:
        del sys.modules["random"]
    from .worker.cache import worker_cache

    return worker_cache


def _write(job: Job, result: Result) -> None:
    require_current(job.run)
    job.draft().finish(result, job.run.options)


def _share(work: list[range], part: int, parts: int) -> list[range]:
    return work[part * len(work) // parts : (part + 1) * len(work) // parts]


def _merged(parts: tuple[StageOutput, ...]) -> list[Any]:
    """One summary in a list, or none if no part had a block."""
    summaries = [summary for part in parts for summary in part.open()]
    return [reduce(merge_summaries, summaries)] if summaries else []
