import pytest

from gradsweep.tasks.gradients import tiles
from gradsweep.tasks.kernels import kernel, scan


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
