"""A spell of training for one cell, from its saved state to its next."""

import time
from collections.abc import Mapping

from ....tasks.api.training import Training
from ...store.records import read_training, write_result, write_training
from ...store.table import Table
from ...workflow import imports
from .guard import Attempt, describe, require_current
from .job import Job
from .workshop import in_pieces, workshop


def train_spell(job: Job, files: Mapping[str, bytes], attempt: Attempt) -> None:
    run = job.run
    with attempt.deadline():
        training = _training(job, files)
    history = Table(training.train.iterations)
    if saved := read_training(run.store, job.position):
        training.restore(saved[0])
        history.put(slice(training.iteration), saved[1])
    pieces, until = 1, time.monotonic() + run.save_seconds
    while not training.finished:
        completed = training.iteration
        try:
            with attempt.deadline():
                result, pieces = in_pieces(training.step, pieces, job.cell.settings.block)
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
    builder, built = workshop.build(job, files)
    assert job.cell.train is not None
    resolved = {
        role.removeprefix("train."): {"name": factory.target, **builder.arguments(role)}
        for role, factory in job.cell.factories.items()
        if role.startswith("train.")
    }
    train = job.cell.train.model_copy(update=resolved)
    return Training(
        built.env, built.policy, built.settings, train, value=built.value, load=imports.find
    )
