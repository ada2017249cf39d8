import pytest

from gradsweep.tasks.backends import choice
from gradsweep.tasks.backends.recorded.backend import LOOPS
from gradsweep.tasks.compiler import kernel


@pytest.fixture
def compilations(monkeypatch):
    """Stands in for Inductor, which takes seconds a kernel, and lists what it is given."""
    modules = []
    monkeypatch.setattr(kernel, "compiled", lambda module, _: modules.append(module) or module)
    monkeypatch.setattr(choice, "_native_repays", lambda *_: False)
    LOOPS.clear()
    yield modules
    LOOPS.clear()
