"""However a run ends, its processes end, and the caller's process is as it was."""

import os
import random
import signal
import subprocess
from contextlib import contextmanager, suppress

import numpy as np
import psutil
import pytest
import torch
import xarray
from sweeps import SIM, command, line_study, run, wait_for

from gradsweep.pipeline.errors import InputError
from gradsweep.pipeline.execution.signals import deferred_stop

pytestmark = [
    pytest.mark.skipif(os.name != "posix", reason="needs process groups"),
    pytest.mark.filterwarnings("ignore::gradsweep.GradsweepWarning"),
]

PARENT = """
import subprocess

def parent(pids, fault=None):
    ways = [{}, {"start_new_session": True}, {"env": {}}]
    children = [subprocess.Popen(["/bin/sleep", "300"], **way) for way in ways]
    with open(pids, "a") as file:
        print(*(child.pid for child in children), file=file)
    return Line(fault=fault)
"""


@pytest.fixture(autouse=True)
def ctrl_c_works():
    """A background job ignores Ctrl-C, and its children would inherit that."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def parent_study(folder, faults, seeds=1):
    (folder / "sim.py").write_text(SIM + PARENT)
    (folder / "pids.txt").touch()
    env = {"name": "sim.py:parent", "pids": str(folder / "pids.txt")}
    return line_study(folder, env, sweep={"seed": [*range(seeds)], "env.fault": faults})


def subprocesses(folder):
    return list(map(int, (folder / "pids.txt").read_text().split()))


def ended(pids):
    def alive(pid):
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE

    wait_for(lambda: not any(map(alive, pids)), 20)
    return len(pids)


@contextmanager
def coordinator(study):
    options = ["--store", study.parent / "store", "--workers", 1, "--dashboard", "127.0.0.1:0"]
    arguments = command("run", study, *options)
    with psutil.Popen(arguments, stderr=subprocess.PIPE, text=True, start_new_session=True) as it:
        try:
            yield it
        finally:
            if it.poll() is None:
                it.kill()


def assert_stopped_cleanly(process):
    message = process.communicate(timeout=60)[1]
    assert (process.returncode, "Traceback" in message) == (130, False), message
    assert message.endswith("the same command resumes\n")
    return message


def test_a_killed_coordinator_ends_a_worker_that_holds_the_gil_and_its_subprocesses(tmp_path):
    with coordinator(parent_study(tmp_path, ["hang_in_c"])) as process:
        wait_for(lambda: subprocesses(tmp_path))
        family = process.children(recursive=True)
        worker = psutil.Process(subprocesses(tmp_path)[0]).parent()
        wait_for(lambda: worker.cpu_percent(0.5) == 0)
        process.kill()
        assert ended([member.pid for member in family]) >= 4


def test_sigterm_to_every_process_aggregates_and_leaves_none(tmp_path):
    # With this many cells each is one task, so the first is done when the second hangs.
    with coordinator(parent_study(tmp_path, [None, "hang"], seeds=100)) as process:
        wait_for(lambda: len(subprocesses(tmp_path)) == 6)
        wait_for((tmp_path / "store/cells/record/c.0.0").exists)
        family = process.children(recursive=True)
        for member in [process, *family]:
            if member.pid not in subprocesses(tmp_path):
                member.terminate()
        assert "Workers: 1 on " in assert_stopped_cleanly(process)
    assert ended([member.pid for member in family]) >= 7
    assert xarray.open_zarr(tmp_path / "store").status[0].values.tolist() == ["done", "pending"]


def test_subprocesses_end_with_a_worker_that_times_out(tmp_path, two_workers):
    study = parent_study(tmp_path, ["hang"])
    two_workers.run(exec, "import gradsweep.pipeline.execution.worker.cache")
    result = run(study, tmp_path / "store", two_workers, overrides=["timeout=2"])
    two_workers.wait_for_workers(2)
    assert result.error.item().startswith("Timeout")
    assert ended(subprocesses(tmp_path)) == 3


def test_ctrl_c_while_the_workers_start(tmp_path):
    def spawning():
        with suppress(psutil.Error):
            return any("spawn_main" in " ".join(child.cmdline()) for child in process.children())

    with coordinator(line_study(tmp_path)) as process:
        wait_for(spawning)
        os.killpg(process.pid, signal.SIGINT)
        assert_stopped_cleanly(process)
    assert xarray.open_zarr(tmp_path / "store").status == "pending"


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_a_signal_while_the_users_module_is_imported(tmp_path, name):
    (tmp_path / "sim.py").write_text(f"import signal\nsignal.raise_signal(signal.{name})\n{SIM}")
    with coordinator(line_study(tmp_path)) as process:
        assert_stopped_cleanly(process)
    assert not (tmp_path / "store").exists()


def test_only_a_second_ctrl_c_stops_at_once():
    survived = []

    def signalled():
        with deferred_stop():
            for number in (signal.SIGTERM, signal.SIGTERM, signal.SIGINT):
                signal.raise_signal(number)
                survived.append(number)

    with pytest.raises(KeyboardInterrupt):
        signalled()
    assert survived == [signal.SIGTERM] * 2


MEDDLING = """
import random, signal, threading, numpy
random.seed(1), numpy.random.seed(1), torch.manual_seed(1)
torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.benchmark = True
torch.backends.cudnn.allow_tf32 = False
if threading.current_thread() is threading.main_thread():
    signal.signal(signal.SIGUSR1, print)
    torch.set_grad_enabled(False)
    torch.set_num_threads(7)
    torch.set_anomaly_enabled(True)
"""


def process_state():
    backends = torch.backends
    return [
        random.getstate(),
        np.random.get_state()[1].tobytes(),
        torch.get_rng_state().tolist(),
        [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)],
        [backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32, backends.cudnn.benchmark],
        [backends.cuda.matmul.fp32_precision, backends.mkldnn.matmul.fp32_precision],
        [torch.is_anomaly_enabled(), torch.is_grad_enabled(), torch.get_num_threads()],
    ]


def test_run_leaves_the_callers_process_as_it_was(tmp_path, one_worker):
    (tmp_path / "sim.py").write_text(SIM + MEDDLING)
    before = process_state()
    assert run(line_study(tmp_path), tmp_path / "store", one_worker).status == "done"
    assert process_state() == before
    with pytest.raises(InputError, match="no such argument"):
        run(line_study(tmp_path, {"gian": 1}), tmp_path / "store", one_worker)
    assert process_state() == before
