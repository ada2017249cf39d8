"""A run that has lost its store to another changes nothing in it."""

import pickle
import uuid

import pytest
from sweeps import gains, line_study, run

import gradsweep
from gradsweep.pipeline.errors import RunError
from gradsweep.pipeline.execution import runner
from gradsweep.pipeline.store import aggregate
from gradsweep.pipeline.store.chunks import Store
from gradsweep.pipeline.store.keeper import Draft
from gradsweep.pipeline.store.lock import exclusive


@pytest.fixture
def url():
    """An object store in this process's memory."""
    return f"memory://{uuid.uuid4().hex}"


def contents(url):
    store = Store(url)
    return {path: store.fs.cat_file(path) for path in store.fs.find(store.root)}


@pytest.mark.parametrize(
    ("module", "step"),
    [(runner, "initialize_store"), (runner, "aggregate"), (aggregate, "_write_arrays")],
)
def test_a_coordinator_that_wakes_too_late(tmp_path, url, one_worker, monkeypatch, module, step):
    original, left = getattr(module, step), {}

    def sweep(values):
        return run(line_study(tmp_path, sweep={"env.gain": values}), url, one_worker)

    def overtaken(*arguments):
        monkeypatch.undo()
        Store(url).delete("cells/run/lock")  # As when it expires.
        sweep([1, 2])
        left.update(contents(url))
        return original(*arguments)

    monkeypatch.setattr(module, step, overtaken)
    with pytest.raises(RunError, match="Another run has taken the store over"):
        sweep([1])
    assert contents(url) == left
    assert gains(gradsweep.open_results(url)) == [1, 2]


def test_neither_a_worker_nor_the_loser_touches_the_winners_files(url):
    first = Store(url)
    holding = exclusive(first, "first")
    holding.__enter__()
    on_worker = pickle.loads(pickle.dumps(first))
    Store(url).delete("cells/run/lock")
    with exclusive(Store(url), "second"):
        before = contents(url)
        for store in (first, on_worker):
            with pytest.raises(RunError, match="has stopped writing"):
                Draft(store, (0,)).fail("late")
            with pytest.raises(RunError, match="has stopped writing"):
                store.delete("cells/run/token")
        holding.__exit__(None, None, None)
        assert contents(url) == before
