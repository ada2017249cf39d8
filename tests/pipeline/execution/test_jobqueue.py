"""The manual's recipe for Slurm, and its workers on dask-jobqueue's local flavour."""

import shlex
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import dask
import docs_page
import pytest
import xarray
from distributed import Client
from distributed.cli.dask_worker import main as dask_worker
from sweeps import run, save

dask_jobqueue = pytest.importorskip("dask_jobqueue")

pytestmark = pytest.mark.filterwarnings("ignore:the workers are daemonic")

PAGE = Path(__file__).parents[3] / "docs/cluster.md"
LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "dashboard": False}
STUDY = {"env": "sim.py:Expiring", "policy": "linear", "horizon": 2, "block": 8, "check": False}
STUDY |= {"backend": "eager", "estimators": ["score", "pathwise", "hybrid"]}
TRAIN = {"iterations": 70, "optimizer": "adam", "curvature_every": 100}

# A ticket names the number of the rollout, within its process, in which a worker is to expire.
SIM = """
import itertools, pathlib, time
from distributed import get_worker
from gradsweep.envs import LQR

rollouts = itertools.count()

class Expiring(LQR):
    def init(self, n, generator):
        folder = pathlib.Path(FOLDER)
        slowly = folder / "slowly"  # The work then outlasts the first workers.
        if slowly.exists() and time.time() - slowly.stat().st_mtime < 120:
            time.sleep(5)
        for ticket in folder.glob(f"ticket.{next(rollouts)}.*"):
            ticket.unlink()
            worker = get_worker()
            worker.loop.add_callback(worker.close_gracefully)  # All that --lifetime does.
            time.sleep(600)
        return super().init(n, generator)
"""


@pytest.fixture(scope="module")
def recipe():
    """The options that the recipe gives to its cluster and to `adapt`."""
    (fence,) = (x for x in docs_page.fences(PAGE) if x.title == "on_slurm.py")
    with (
        mock.patch("gradsweep.run"),  # First, since that imports code which needs the real Client.
        mock.patch("dask_jobqueue.SLURMCluster") as cluster,
        mock.patch("distributed.Client"),
    ):
        exec(fence.text, {})
    return cluster.call_args.kwargs, cluster.return_value.adapt.call_args.kwargs


def test_the_job_script(recipe):
    with dask_jobqueue.SLURMCluster(**recipe[0] | {"scheduler_options": LOOPBACK}) as cluster:
        lines = cluster.job_script().strip().splitlines()
    asked = {line.removeprefix("#SBATCH ") for line in lines if line.startswith("#SBATCH")}
    assert asked >= {"-p gpu", "--gres=gpu:1", "-t 01:00:00", "--cpus-per-task=1", "--mem=32G"}
    assert "export DASK_DISTRIBUTED__WORKER__DAEMON=False" in lines
    given = dask_worker.make_context("worker", shlex.split(lines[-1])[3:]).params
    assert (given["nthreads"], given["memory_limit"], given["nanny"]) == (1, "0", True)
    lifetime = [dask.utils.parse_timedelta(given[x]) for x in ("lifetime", "lifetime_stagger")]
    assert lifetime == [50 * 60, 5 * 60]


@contextmanager
def local_jobs(recipe, jobs, *arguments):
    """A local job is one command, so it has no prologue."""
    from dask_jobqueue.local import LocalCluster

    options = {name: recipe[0][name] for name in ("cores", "memory")}
    local = ["--host=127.0.0.1", "--dashboard-address=127.0.0.1:0", "--no-dashboard"]
    options["worker_extra_args"] = [*recipe[0]["worker_extra_args"], *local, *arguments]
    with (
        dask.config.set({"distributed.deploy.lost-worker-timeout": "1s"}),
        LocalCluster(**options, scheduler_options=LOOPBACK) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        cluster.adapt(**recipe[1] | {"maximum_jobs": jobs})
        yield client


def disturbed_and_not(folder, keys, files, client, one_worker):
    folder.mkdir()
    (folder / "sim.py").write_text(SIM.replace("FOLDER", repr(str(folder))))
    study = save(folder, STUDY | keys)
    expected = run(study, folder / "undisturbed", one_worker)
    for name in files:
        (folder / name).touch()
    found = run(study, folder / "store", client)
    assert not list(folder.glob("ticket.*"))
    assert (found.status == "done").all()
    xarray.testing.assert_identical(found, expected)


@pytest.mark.end_to_end
def test_workers_expire_in_mid_run(tmp_path, recipe, one_worker):
    """Three fresh workers expire in one task, which three crashes would fail."""
    with local_jobs(recipe, 1) as client:
        assert not client.nthreads()
        analyses = {"sweep": {"trajectories": [8, 24]}}
        tickets = ["ticket.0.a", "ticket.0.b", "ticket.0.c"]
        disturbed_and_not(tmp_path / "analyses", analyses, tickets, client, one_worker)
        training = {"trajectories": 8, "train": TRAIN}
        disturbed_and_not(tmp_path / "training", training, ["ticket.68.a"], client, one_worker)


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        {"trajectories": 32, "sweep": {"seed": list(range(8))}},
        {"trajectories": 8, "train": TRAIN, "sweep": {"seed": [0, 1]}},
    ],
    ids=["analyses", "trainings"],
)
def test_real_lifetimes(keys, tmp_path, recipe, one_worker):
    with local_jobs(recipe, 2, "--lifetime=80s", "--lifetime-stagger=10s") as client:
        disturbed_and_not(tmp_path / "study", keys, ["slowly"], client, one_worker)
        events = [event for _, event in client.get_events("all")]
    workers = [event["action"] for event in events if event["action"].endswith("-worker")]
    assert workers[:2] == ["add-worker"] * 2, "the cluster did not grow"
    assert workers.count("add-worker") > 2, "no worker was replaced"
