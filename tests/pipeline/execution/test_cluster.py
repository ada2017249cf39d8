import inspect
import json
import os
import subprocess
import sys
import urllib.request
import warnings
from contextlib import ExitStack

import dask
import numpy as np
import psutil
import pytest
import torch
from distributed import Client
from sweeps import SIM, TINY, command, gains, line_study, run, wait_for

import gradsweep
from gradsweep.pipeline.errors import InputError, RunError
from gradsweep.pipeline.execution import cluster, watch
from gradsweep.pipeline.execution.cluster import (
    LocalOptions,
    local_cluster,
    replace_lost_workers,
    worker_gpus,
)

HAS_GPU = torch.cuda.is_available()


@pytest.mark.parametrize(
    ("visible", "devices", "options", "expected"),
    [
        (None, {"auto"}, {}, ["0", "1"]),
        ("3, GPU-ab12", {"cuda"}, {}, ["3", "GPU-ab12"]),
        (None, {"auto"}, {"workers_per_gpu": 2}, ["0", "1", "0", "1"]),
        (None, {"auto", "cpu"}, {"workers": 3}, ["0", "1", "0"]),
        (None, {"cpu"}, {"workers": 2}, [None, None]),
    ],
)
def test_workers_are_dealt_to_the_visible_gpus(monkeypatch, visible, devices, options, expected):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible or "")
    assert worker_gpus(devices, LocalOptions(**options), tasks=100) == expected


def test_a_gpu_whose_driver_is_too_old_is_not_used(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(cluster, "CPU_COUNT", 4)
    gpus = worker_gpus({"auto"}, LocalOptions(), tasks=100)
    assert cluster.describe_devices(gpus) == "Workers: 4 on the CPU"
    with pytest.raises(InputError, match=r"no GPU that torch can use.*update its driver"):
        worker_gpus({"cuda"}, LocalOptions(), tasks=100)


@pytest.mark.parametrize(
    ("workers", "advice"),
    [
        ([("a", "01", False), ("a", "01", False)], ["on a share a GPU and leave GPU 1 idle"]),
        ([("a", "012", False), ("a", "1", False), ("a", "1", False)], ["leave GPU 2 idle"]),
        ([("a", "01", False), ("b", "01", False)], []),
        ([("a", "01", False), ("a", "10", False), ("a", "01", False)], []),
        ([("a", "0", False), ("a", "0", False)], []),
        ([("a", "", True)], ["DASK_DISTRIBUTED__WORKER__DAEMON=False"]),
    ],
)
def test_advice_on_someone_elses_workers(one_worker, workers, advice):
    reports = [
        cluster._WorkerInfo({}, list(gpus), host, 1, daemon) for host, gpus, daemon in workers
    ]
    for expected, found in zip(advice, cluster._advice(one_worker, reports), strict=True):
        assert expected in found


def test_a_paused_worker_is_reported_and_the_run_does_not_wait_for_ever(tmp_path, monkeypatch):
    monkeypatch.setattr(watch, "PAUSED_SECONDS", 0)
    monkeypatch.setattr(watch, "STALLED_SECONDS", 0)
    addresses = {"dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    size = {"n_workers": 1, "threads_per_worker": 1, "memory_limit": "20MB"}
    config = {"distributed.worker.memory.terminate": False, "distributed.worker.daemon": True}
    with dask.config.set(config):
        client = Client(host="127.0.0.1", set_as_default=False, **size, **addresses)
    with client, warnings.catch_warnings(record=True, action="always") as warned:
        wait_for(lambda: not client.cluster.scheduler.running)
        with pytest.raises(RunError, match=r"every worker has been paused.*--memory-limit"):
            run(TINY | {"device": "cpu"}, tmp_path / "store", client)
    messages = "".join(str(warning.message) for warning in warned)
    assert ("is paused" in messages, "are daemonic" in messages) == (True, True)
    assert gradsweep.open_results(tmp_path / "store").status == "pending"


def test_no_more_workers_start_than_there_are_tasks():
    assert worker_gpus({"cpu"}, LocalOptions(), tasks=1) == [None]


def test_each_worker_process_keeps_its_gpu_through_restarts():
    def pinned():
        found = client.run(lambda: (os.getpid(), os.environ["CUDA_VISIBLE_DEVICES"]))
        return dict(found.values())

    before = dict(os.environ)
    # These GPUs are made up, so Dask must not ask the driver about them.
    blind = dask.config.set({"distributed.diagnostics.nvml": False})
    with blind, local_cluster(["3", "5"], "127.0.0.1:0") as client:
        assert inspect.getmodule(inspect.currentframe().f_back) is not None
        first = pinned()
        assert sorted(first.values()) == ["3", "5"]
        assert set(client.nthreads().values()) == {1}
        addresses = set(client.nthreads())
        psutil.Process(client.cluster.workers[0].pid).kill()
        client.cluster.sync(client.cluster.workers[1].close)

        def replaced():
            replace_lost_workers(client)  # As in a run, since a slow start ends a nanny too.
            return len(set(client.nthreads()) - addresses) == 2

        wait_for(replaced)
        second = pinned()
    assert sorted(second.values()) == ["3", "5"]
    assert not first.keys() & second.keys()
    assert dict(os.environ) == before


@pytest.mark.skipif(HAS_GPU, reason="needs a machine without a GPU")
def test_a_missing_gpu_is_refused_before_a_store_exists(tmp_path, two_workers):
    for client in (None, two_workers):
        with pytest.raises(InputError, match=r"device: is cuda, but .*no GPU"):
            run(TINY | {"device": "cuda"}, tmp_path / "store", client)
    assert not (tmp_path / "store").exists()


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
def test_a_gpu_gives_the_cpus_numbers(tmp_path):
    study = TINY | {"dtype": "float64", "sweep": {"device": ["cpu", "cuda"]}}
    result = run(study, tmp_path / "store", None)
    assert (result.status == "done").all()
    for name in ("loss", "gradient", "variance", "curvature"):
        np.testing.assert_allclose(result[name][1], result[name][0], rtol=1e-6, err_msg=name)


def test_unfit_workers_are_refused(tmp_path, one_worker, monkeypatch):
    with pytest.raises(InputError, match=r"timeout: .*these workers share yours"):
        run(TINY | {"timeout": 5}, tmp_path / "store", one_worker)
    with monkeypatch.context() as patch:
        patch.setattr(cluster, "versions", lambda: {"gradsweep": "0.0.1", "torch": "2.0"})
        with pytest.raises(InputError, match=r"worker .* has .*0\.0\.1.*; it needs"):
            run(TINY, tmp_path / "store", one_worker)
    assert not (tmp_path / "store").exists()


def test_workers_that_see_another_store_are_refused(two_workers):
    with pytest.raises(InputError, match="does not see the store memory://only-here"):
        run(TINY, "memory://only-here", two_workers)


def test_threads_of_one_worker_take_turns(tmp_path):
    alone = """
inside = []
class Alone(Line):
    def transition(self, state, action):
        inside.append(1)
        time.sleep(0.02)
        assert len(inside) == 1
        inside.pop()
        return super().transition(state, action)
"""
    (tmp_path / "sim.py").write_text(SIM + alone)
    study = line_study(tmp_path, {"name": "sim.py:Alone"}, sweep={"env.gain": [1, 2, 3, 4]})
    addresses = {"dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    client = Client(processes=False, n_workers=1, threads_per_worker=4, **addresses)
    with client, pytest.warns(UserWarning, match="not thread-safe"):
        assert gains(run(study, tmp_path / "store", client)) == [1, 2, 3, 4]


def test_the_dashboard_shows_stages_and_the_run(tmp_path, two_workers):
    run(TINY | {"name": "on show", "check": True}, tmp_path / "store", two_workers)
    scheduler = two_workers.cluster.scheduler
    (span,) = scheduler.extensions["spans"].spans_search_by_name["gradsweep", "on show"]
    stages = {group.prefix.name for group in span.traverse_groups()}
    assert stages == {"check", "rollout", "estimate", "curvature", "write"}
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    assert b"bokeh" in opener.open(two_workers.dashboard_link).read().lower()


def test_a_separate_scheduler_and_workers_that_cannot_import_the_simulator(tmp_path):
    folders = {name: tmp_path / name for name in ("study", "scheduler", "early", "late")}
    for folder in folders.values():
        folder.mkdir()
    study, address_file = folders["study"], tmp_path / "scheduler.json"
    (study / "sim.py").write_text(SIM)
    (study / "gain.txt").write_text("3")
    torch.save({"w": torch.tensor([100.0])}, study / "actor.pt")
    (study / "robot.py").write_text(
        "import os\nfrom sim import Line\n"
        "def make(table, log, gate, fault):\n"
        "    open(log, 'a').write(os.path.basename(os.getcwd()) + ' ')\n"
        "    return Line(float(open(table).read()), fault, gate=gate)"
    )
    log, gate = tmp_path / "log.txt", tmp_path / "gate.txt"
    env = {"name": "robot.py:make", "table": "gain.txt", "log": str(log), "gate": str(gate)}
    keys = {"checkpoint": "actor.pt", "sigma": 1e-4, "sweep": {"seed": [0, 1, 2, 3, 4, 5]}}
    workflow = line_study(study, env | {"fault": "hang"}, **keys)

    with ExitStack() as stack:

        def start(folder, *arguments):
            process = subprocess.Popen(arguments, cwd=folders[folder], stderr=subprocess.DEVNULL)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        dask = [sys.executable, "-m", "dask"]
        local = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard"]
        start(
            "scheduler", *dask, "scheduler", *local, "--port", "0", "--scheduler-file", address_file
        )
        wait_for(lambda: address_file.exists() and address_file.read_text().endswith("}"))
        address = json.loads(address_file.read_text())["address"]
        worker = [*dask, "worker", address, *local, "--nthreads", "1", "--no-nanny"]
        early = start("early", *worker)
        options = ["--store", tmp_path / "store", "--scheduler", address]
        coordinator = start("study", *command("run", workflow, *options))
        wait_for(log.exists)
        # From here on nothing of the study is on disk, one worker joins and the other leaves.
        study.rename(tmp_path / "gone")
        start("late", *worker)
        early.kill()
        gate.touch()
        assert coordinator.wait(180) == 0
    result = gradsweep.open_results(tmp_path / "store")
    assert gains(result) == [3] * 6
    np.testing.assert_allclose(result.loss, 300, atol=0.01)
    assert set(log.read_text().split()) == {"early", "late"}
