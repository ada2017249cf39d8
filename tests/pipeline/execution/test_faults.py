"""Workers that crash or hang, and coordinators that are interrupted or killed."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import xarray
from sweeps import cli, command, gains, line_study, run, simulated, snapshot, wait_for

import gradsweep
from gradsweep.pipeline.errors import InputError, RunError

pytestmark = pytest.mark.filterwarnings("ignore::gradsweep.GradsweepWarning")

POSIX = pytest.mark.skipif(os.name != "posix", reason="needs process groups")


def causes(result):
    return [error.partition("\n")[0] for error in result.error.values.flat]


@pytest.mark.slow
def test_a_segfault_fails_its_own_cell_and_no_other(tmp_path, two_workers):
    envs = [{"name": "sim.py:Line", "gain": gain} for gain in range(1, 25)]
    envs[3]["fault"] = "segfault"
    # With this setting Dask gives up on every task that was queued on the dead worker.
    scheduler, allowed = (
        two_workers.cluster.scheduler,
        two_workers.cluster.scheduler.allowed_failures,
    )
    scheduler.allowed_failures = 0
    try:
        result = run(line_study(tmp_path, sweep={"env": envs}), tmp_path / "store", two_workers)
    finally:
        scheduler.allowed_failures = allowed
        two_workers.wait_for_workers(2)
    assert result.status.values.tolist() == ["done"] * 3 + ["failed"] + ["done"] * 20
    assert gains(result)[4:] == list(range(5, 25))
    assert causes(result)[3].startswith("WorkerDied: 3 workers died in rollout 0")


def test_a_hung_cell_is_stopped_and_can_be_retried(tmp_path, two_workers):
    gate = tmp_path / "gate.txt"
    study = line_study(tmp_path, {"gate": str(gate)}, sweep={"env.fault": [None]})
    run(study, tmp_path / "store", two_workers)
    study = line_study(tmp_path, {"gate": str(gate)}, sweep={"env.fault": [None, "hang"]})
    result = run(study, tmp_path / "store", two_workers, overrides=["timeout=2"])
    assert causes(result) == ["", "Timeout: rollout 0 passed the timeout of 2 s"]
    gate.touch()
    assert gains(run(study, tmp_path / "store", two_workers)) == [1, 1]
    two_workers.wait_for_workers(2)


def test_the_timeout_ends_a_process_that_holds_the_gil():
    script = """
import ctypes, types
from gradsweep.pipeline.execution.worker import guard
guard.GRACE_SECONDS = 0.1
job = types.SimpleNamespace(run=types.SimpleNamespace(id="", timeout=0.5), position=())
with guard.TaskGuard(job, "rollout 0").deadline():
    ctypes.PyDLL(None).sleep(600)
"""
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=120)
    assert (ended.returncode, ended.stderr[:7]) == (1, b"Timeout")


@POSIX
def test_ctrl_c_keeps_finished_cells_and_the_same_command_resumes(tmp_path, one_worker):
    log, gate, store = tmp_path / "log.txt", tmp_path / "gate.txt", tmp_path / "store"
    envs = [{"name": "sim.py:Line", "gain": k, "log": str(log), "gate": str(gate)} for k in (1, 2)]
    envs[1]["fault"] = "hang"
    study = line_study(tmp_path, sweep={"env": envs})
    arguments = command(
        "run", study, "--store", store, "--workers", 2, "--dashboard", "127.0.0.1:0"
    )
    # A background job ignores Ctrl-C, and its children would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with psutil.Popen(
        arguments, stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as first:
        try:
            wait_for(lambda: (store / "cells/record/c.0").exists() and "2" in log.read_text())
            assert "1 done, 1 pending, 0 failed of 2 cells" in cli("status", store).stdout
            assert gradsweep.open_results(store).status.values.tolist() == ["done", "pending"]
            before = snapshot(store)
            with pytest.raises(InputError, match="another run is writing"):
                run(study, store, one_worker)
            assert snapshot(store) == before

            family = [first, *first.children(recursive=True)]
            sockets = [c for p in family for c in p.net_connections() if c.status == "LISTEN"]
            assert {socket.laddr.ip for socket in sockets} == {"127.0.0.1"}

            os.killpg(first.pid, signal.SIGINT)
            message = first.communicate(timeout=60)[1]
        finally:
            if first.poll() is None:
                os.killpg(first.pid, signal.SIGKILL)
    assert (first.returncode, "Traceback" in message) == (130, False), message
    assert "Dashboard: http://127.0.0.1:" in message
    wait_for(lambda: not any(p.is_running() and p.status() != "zombie" for p in family[1:]), 20)
    assert xarray.open_zarr(store).status.values.tolist() == ["done", "pending"]
    simulated(log)
    gate.touch()
    assert gains(run(study, store, one_worker)) == [1, 2]
    assert simulated(log) == {2}


def test_a_task_that_outlives_its_run_writes_nothing(tmp_path, one_worker, monkeypatch):
    """After a coordinator is killed, its tasks go on while the next run takes the store."""
    store = tmp_path / "store"
    (tmp_path / "usurper.py").write_text(
        "import sim\ndef make():\n"
        f"    open({str(store / 'cells/run/token')!r}, 'w').write('another run')\n"
        "    return sim.Line()"
    )
    monkeypatch.setattr("gradsweep.pipeline.execution.graph.MANY_CELLS", 1)
    with pytest.raises(RunError, match="does not see this run"):
        run(line_study(tmp_path, {"name": "usurper.py:make"}), store, one_worker)
    assert gradsweep.open_results(store).status == "pending"


@POSIX
@pytest.mark.slow
def test_random_kills_of_workers_and_coordinators_change_nothing():
    ended = subprocess.run(
        [sys.executable, "-m", "benchmarks.sweeps.faults", "--kills=2", "--studies=new_axis"],
        cwd=Path(__file__).parents[3],
        capture_output=True,
        text=True,
    )
    assert ended.returncode == 0, ended.stderr
    assert "identical to an undisturbed run's" in ended.stdout
