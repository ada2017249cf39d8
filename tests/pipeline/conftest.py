import pytest
from distributed import Client

from gradsweep.pipeline.execution.cluster import local_cluster


@pytest.fixture(scope="session")
def two_workers():
    """Real worker processes. Tests share them, because each takes seconds to import torch."""
    with local_cluster([None, None], "127.0.0.1:0") as client:
        yield client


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
