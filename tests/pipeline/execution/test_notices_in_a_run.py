"""What takes a worker long is said once, where the run was started."""

import pytest
from sweeps import SIM, line_study

import gradsweep

SLOW = """
from gradsweep.tasks.core.notices import LOGGER

def slow(gain):
    LOGGER.warning("gradsweep is warming up")
    return Line(gain=gain)
"""


@pytest.mark.parametrize("progress", [True, False])
def test_a_notice_comes_once_or_is_silenced(tmp_path, two_workers, capfd, progress):
    (tmp_path / "sim.py").write_text(SIM + SLOW)
    study = line_study(tmp_path, {"name": "sim.py:slow"}, sweep={"env.gain": [1, 2, 3]})
    results = gradsweep.run(study, tmp_path / "store", two_workers, progress=progress)
    assert (results.status == "done").all()
    assert capfd.readouterr().err.count("gradsweep is warming up") == progress
