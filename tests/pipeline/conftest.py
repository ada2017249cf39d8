import pytest
from distributed import Client
from tornado.ioloop import PeriodicCallback

from gradsweep.pipeline.execution.cluster import local_cluster, replace_lost_workers


@pytest.fixture(scope="session")
def two_workers():
    """Real worker processes. Tests share them, because each takes seconds to import torch."""
    with local_cluster([None, None], "127.0.0.1:0") as client:
        # A run replaces lost workers only on its own cluster, and these tests kill many.
        replacing = PeriodicCallback(lambda: replace_lost_workers(client), 1000)
        client.loop.add_callback(replacing.start)
        yield client
        client.loop.add_callback(replacing.stop)


@pytest.fixture(scope="session")
def one_worker():
    """A real Dask worker inside the test's own process."""
    addresses = {"dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    size = {"n_workers": 1, "threads_per_worker": 1, "memory_limit": 0}
    options = {
        "processes": False,
        "set_as_default": False,
        "scheduler_kwargs": {"dashboard": False},
    }
    with Client(**options, **size, **addresses) as client:
        yield client
