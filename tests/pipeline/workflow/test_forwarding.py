import pytest
from sweeps import SIM, line_study

from gradsweep.pipeline.execution.worker.build import build
from gradsweep.pipeline.workflow.load import load_workflow

SIMULATORS = """
class Base(Line):
    def __init__(self, num_envs, num_obs, device="cuda:0", no_grad=False):
        self.device = device

class Hopper(Base):  # As in rewarped
    def __init__(self, num_envs=64, **kwargs):
        super().__init__(num_envs, 11, **kwargs)

class Inherits(Hopper):
    pass

class Deeper(Inherits):
    def __init__(self, **options):
        Hopper.__init__(self, 2, **options)

def function(**kwargs):
    return Deeper(**kwargs)

class ByKeyword(Base):
    def __init__(self, **kwargs):
        super().__init__(1, 1, device="own", **kwargs)

class ByPosition(Base):
    def __init__(self, **kwargs):
        super().__init__(1, 1, "own", **kwargs)

def by_default(**kwargs):
    kwargs.setdefault("device", "own")
    return Hopper(**kwargs)

class Keeps(Base):
    def __init__(self, **kwargs):
        self.device = kwargs or "own"

def has_none(**kwargs):
    env = Line(**kwargs)
    env.device = "own"
    return env
"""


@pytest.mark.parametrize(
    ("name", "device"),
    [(name, "cpu") for name in ("Hopper", "Inherits", "Deeper", "function")]
    + [(name, "own") for name in ("ByKeyword", "ByPosition", "by_default", "Keeps", "has_none")],
)
def test_the_device_passes_through_kwargs_unless_the_factory_sets_it(name, device, tmp_path):
    (tmp_path / "sim.py").write_text(SIM + SIMULATORS)
    study = line_study(tmp_path, env={"name": f"sim.py:{name}"}, device="cpu")
    assert build(load_workflow(study).cell(0)).env.device == device
