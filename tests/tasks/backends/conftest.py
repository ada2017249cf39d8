import pytest

from gradsweep.tasks.backends.recorded import backend as scan
from gradsweep.tasks.compiler import kernel
from gradsweep.tasks.per_sample import tiles


@pytest.fixture
def compilations(monkeypatch):
    """Stands in for Inductor, which takes seconds a kernel, and lists what it is given."""
    modules = []
    monkeypatch.setattr(kernel, "compiled", lambda module, _: modules.append(module) or module)
    scan.LOOPS.clear()
    tiles.KERNELS.clear()
    yield modules
    scan.LOOPS.clear()
    tiles.KERNELS.clear()
