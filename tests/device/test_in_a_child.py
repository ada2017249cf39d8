"""Runs each folder of tests in one child process, on a real GPU or else on the stand-in.

The stand-in must be loaded before torch, and only the end of a process stops a deadlock in C++.
To run some of those tests by hand, with no `-p` where the GPU is real:

    GRADSWEEP_TEST_DEVICE=cuda pytest -p second_device.install tests/device -k jax

The tests of generated CUDA have children of their own, with `-p second_device.host_build`.
"""

import os
import subprocess
import sys
from importlib.util import find_spec
from xml.etree import ElementTree

import pytest
import torch
from second_device.build import CannotBuild, library

SECONDS_FOR_ONE, SECONDS_FOR_ALL = 240, 900


@pytest.mark.end_to_end
@pytest.mark.timeout(SECONDS_FOR_ALL + 360)
@pytest.mark.parametrize(
    ("folder", "plugin"),
    [
        ("tests/device/on_gpu", "install"),
        ("tests/device/native", "host_build"),
        ("tests/tasks/compiler/native", "host_build"),
    ],
)
def test_on_a_gpu(folder, plugin, tmp_path, subtests, pytestconfig):
    if plugin == "host_build" and not find_spec("cuda"):
        pytest.skip("it needs the extra `cuda`")
    report = tmp_path / "report.xml"
    command = [sys.executable, "-m", "pytest", folder]
    command += [f"--junit-xml={report}", f"--basetemp={tmp_path / 'files'}", "--tb=short"]
    command += [f"--timeout={SECONDS_FOR_ONE}", "--timeout-method=thread"]
    if not torch.cuda.is_available():
        try:
            library()
        except CannotBuild as reason:
            pytest.skip(f"there is no GPU, and its stand-in cannot be built: {reason}")
        command += ["-p", f"second_device.{plugin}"]
    inherited = {name: x for name, x in os.environ.items() if not name.startswith("PYTEST_")}
    # A file, since a worker that outlived the child would hold a pipe open.
    with (tmp_path / "output").open("w") as output:
        child = subprocess.run(
            command,
            stdout=output,
            stderr=subprocess.STDOUT,
            env=inherited | {"GRADSWEEP_TEST_DEVICE": "cuda"},
            cwd=pytestconfig.rootpath,
            timeout=SECONDS_FOR_ALL,
        )
    printed = (tmp_path / "output").read_text()
    assert report.exists(), f"the child hung or crashed:\n{printed}"
    for case in ElementTree.parse(report).iter("testcase"):
        with subtests.test(case.get("name")):
            for outcome in case:
                if outcome.tag in ("failure", "error"):
                    pytest.fail(outcome.text, pytrace=False)
                if outcome.tag == "skipped":
                    pytest.skip(outcome.get("message"))
    assert child.returncode == 0, printed[-2000:]
