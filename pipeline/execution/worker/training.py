"""One segment of a cell's training: the iterations from one saved state to the next."""

import time
from collections.abc import Mapping

from ....tasks.api.training import Training
from ...store.records import read_training, write_result, write_training
from ...store.table import Table
from ...workflow import imports
from .cache import with_microbatches, worker_cache
from .guard import TaskGuard, describe, require_current
from .job import Job


def train_segment(job: Job, files: Mapping[str, bytes], guard: TaskGuard) -> None:
    run = job.run
    with guard.deadline():
        training = _training(job, files)
    history = Table(training.train.iterations)
    if saved := read_training(run.store, job.position):
        training.restore(saved[0])
        history.put(slice(training.iteration), saved[1])
    microbatches, until = 1, time.monotonic() + run.save_seconds
    while not training.finished:
        completed = training.iteration
        try:
            with guard.deadline():
                result, microbatches = with_microbatches(
                    training.step, microbatches, job.cell.settings.block
                )
        except BaseException as error:
            # The state is not saved, since the optimizer may have stopped halfway through a step.
            write_result(run.store, job.position, history.result(completed), describe(error))
            raise
        history.put(training.iteration - 1, result)
        if time.monotonic() >= until:
            break
    so_far = history.result(training.iteration)
    require_current(run)
    write_training(run.store, job.position, training.state(), so_far)
    if training.finished:
        write_result(run.store, job.position, so_far)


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
