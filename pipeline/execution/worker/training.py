"""One segment of a cell's training: the iterations from one saved state to the next."""

import time
from collections.abc import Mapping

from ....tasks.api.training import Training
from ...store.chunks import DamagedChunk
from ...store.history import PageWriter
from ...store.keeper import Draft
from ...store.state import TrainingState, read_training, write_training
from ...workflow import imports
from .cache import with_microbatches, worker_cache
from .guard import TaskGuard
from .job import Job

# How often the iterations so far are shown to readers, the progress bar among them.
COMMIT_SECONDS = 2.0


def train_segment(job: Job, files: Mapping[str, bytes], guard: TaskGuard) -> None:
    run, block = job.run, job.cell.settings.block
    # An expired worker's thread trains on, and would write short pages over its successor's.
    draft = Draft(run.store, job.position, is_mine=guard.is_latest)
    if not draft.is_wanted:  # After a worker's death Dask may repeat the last segment.
        return
    with guard.deadline():
        training = _training(job, files)
    history = PageWriter(draft, run.options)
    if saved := read_training(run.store, job.position, draft.record):
        training.restore(saved.content)
        _resume(history, saved, training.iteration)
    microbatches, committed = 1, (started := time.monotonic())
    while not training.finished:
        try:
            with guard.deadline():
                result, microbatches = with_microbatches(training.step, microbatches, block)
        except BaseException:
            # The state is not saved, since the optimizer may have stopped halfway through a step.
            history.commit()
            raise
        history.append(result)
        if time.monotonic() - started >= run.save_seconds and training.resumable:
            break
        if time.monotonic() - committed >= COMMIT_SECONDS:
            if not guard.is_latest():
                return
            history.commit()
            committed = time.monotonic()
    history.commit()  # First, because the state relies on the iterations before it being stored.
    write_training(draft, TrainingState(training.state(), history.iterations, history.page_rows))
    if training.finished:
        history.commit("done")


def _resume(history: PageWriter, saved: TrainingState, iterations: int) -> None:
    if saved.rows:
        for result in saved.rows[:iterations]:
            history.append_whole(result)
        return
    try:
        history.resume(iterations, saved.page_rows)
    except DamagedChunk:
        history.draft.drop_state()  # The next run starts the draft again.
        raise


def _training(job: Job, files: Mapping[str, bytes]) -> Training:
    builder, simulator, built = worker_cache.build(job, files)
    return Training(
        built.env,
        built.policy,
        built.settings,
        builder.train_settings(),
        value=built.value,
        load=imports.find,
        recordings=simulator.recordings,
    )
