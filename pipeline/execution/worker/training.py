"""One segment of a cell's training: the iterations from one saved state to the next."""

import time
from collections.abc import Mapping

from ....tasks.api.training import Training
from ....tasks.spec.results import Result
from ...store.chunks import DamagedChunk
from ...store.history import History
from ...store.records import BULKY
from ...store.state import STATE, SavedState, read_state, write_state
from ...workflow import imports
from .cache import with_microbatches, worker_cache
from .guard import TaskGuard
from .job import Job

# How often the iterations so far are shown to readers, the progress bar among them.
COMMIT_SECONDS = 2.0


def train_segment(job: Job, files: Mapping[str, bytes], guard: TaskGuard) -> None:
    run, block = job.run, job.cell.settings.block
    with guard.deadline():
        training = _training(job, files)
    history = History(run.store, job.position, run.options)
    if saved := read_state(run.store, job.position):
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
        if time.monotonic() - started >= run.save_seconds:
            break
        if time.monotonic() - committed >= COMMIT_SECONDS:
            history.commit()
            committed = time.monotonic()
    history.commit()  # First, because the state relies on the iterations before it being stored.
    write_state(run.store, job.position, training.state(), history.page_rows)
    if training.finished:
        history.commit("done")


def _resume(history: History, saved: SavedState, iterations: int) -> None:
    if saved.history is None:
        try:
            history.resume(iterations, saved.page_rows)
        except DamagedChunk:
            history.store.remove(STATE, history.position)  # The next run starts the cell again.
            raise
        return
    # Release 0.1.0 kept the results in the state and in one chunk for each large variable.
    for row in range(iterations):
        values = {name: rows[row] for name, rows in saved.history.values.items()}
        history.append(Result(values, saved.history.labels))
    history.commit()
    for name in BULKY:
        history.store.remove(name, history.position)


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
