"""A run from start to end: hold the store, compute the cells that it lacks, aggregate."""

import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import get_args

import numpy as np
import xarray
from distributed import Client, span

from ...tasks.spec.errors import GradsweepWarning
from ..analysis import accessor  # noqa: F401 - registers `dataset.gradsweep`
from ..analysis.wording import counted
from ..errors import RunError
from ..store.aggregate import aggregate
from ..store.cells import StoredCells
from ..store.chunks import Location, Position, Store
from ..store.growth import OnChange, placed_points, planned_manifest, with_stored_defaults
from ..store.layout import initialize_store
from ..store.lock import exclusive, shut_out_workers
from ..store.manifest import Manifest, shared_versions
from ..store.origins import Origins
from ..store.records import RECORD, Status, WriteOptions
from ..store.resuming import prepare_drafts, stats_stamp, survey
from ..workflow.grid import Cell, Point, Workflow
from ..workflow.load import WorkflowLike, load_workflow
from . import cluster as clusters
from .process_state import preserved_process_state
from .progress import Display
from .scheduling import Submitter
from .signals import deferred_stop
from .watch import Watcher
from .worker.job import Job, RunContext


def run(
    workflow: WorkflowLike,
    store: Location,
    client: Client | None = None,
    *,
    workers: int | None = None,
    overrides: Sequence[str] = (),
    progress: bool = True,
    on_change: OnChange = "refuse",
) -> xarray.Dataset:
    """Compute the cells of a workflow that the store lacks, and return all its results.

    `workflow` is a path, a shipped name or a dict, and `overrides` are "key=value" texts. Without
    a `client`, a local cluster of `workers` processes runs the cells. A cell that fails is recorded
    in `status` and `error`, with a warning, and is tried again by the next run. Ctrl-C or
    SIGTERM aggregates the finished cells and then raises KeyboardInterrupt.

    `on_change` says what to do if the store holds cells of other code or data: "refuse" raises an
    error, "recompute" replaces each such cell of the workflow once its new result is finished, and
    "accept" keeps them. `code_version` records which cells came from which version.
    """
    if client is not None and workers is not None:
        raise ValueError("`workers` sizes a local cluster; give it or `client`, not both")
    if workers is not None and workers < 1:
        raise ValueError(f"workers must be at least 1, found {workers}")
    if on_change not in get_args(OnChange):
        raise ValueError(f"on_change must be one of {get_args(OnChange)}, found {on_change!r}")
    target = client or clusters.LocalOptions(workers)
    with preserved_process_state():
        loaded = load_workflow(workflow, overrides, remote=client is not None)
        display = Display(quiet=not progress)
        dataset, failed = run_workflow(loaded, Store(store), target, display, on_change)
    if failed:
        message = f"{failed} of {len(loaded)} cells failed; the `error` variable says why"
        warnings.warn(message, GradsweepWarning, stacklevel=2)
    return dataset


def run_workflow(
    workflow: Workflow,
    store: Store,
    target: Client | clusters.LocalOptions,
    display: Display,
    on_change: OnChange = "refuse",
) -> tuple[xarray.Dataset, int]:
    """The results, and how many of the workflow's cells failed."""
    devices = set(workflow.values("device"))
    # Everything that can be refused without touching the store is refused first.
    manifest = planned_manifest(store, workflow, on_change)
    context = RunContext(
        uuid.uuid4().hex[:8],
        store,
        len(workflow),
        workflow.timeout,
        shared_versions(manifest.versions),
    )
    if isinstance(target, Client):
        if gpus := clusters.check_workers(target, context, devices):
            display.say(clusters.describe_devices(gpus))
    else:
        clusters.worker_gpus(devices, target, 1)
    with deferred_stop() as stop_if_asked, exclusive(store, context.id):
        if isinstance(target, Client):
            clusters.check_shared_store(target, context)
        manifest = planned_manifest(store, workflow, on_change)
        workflow = with_stored_defaults(workflow, manifest)
        context = replace(context, options=WriteOptions(workflow.drop, manifest.code_version))
        initialize_store(store, manifest)
        resumed = bool(store.positions(RECORD))
        try:
            cells = StoredCells(store, manifest)
            wanted, trajectories = _prepare(workflow, cells, on_change == "recompute")
            jobs = _jobs(workflow, cells, context, wanted)
            if done := len(workflow) - len(wanted):
                display.say(f"{done:,} of {len(workflow):,} cells are already done")
            if wanted:
                stop_if_asked()
                counts = done, trajectories
                _compute(workflow, jobs, counts, context, target, display, stop_if_asked)
        except (KeyboardInterrupt, RunError):
            display.say("Stopping, and aggregating the finished cells")
            with suppress(RunError):
                shut_out_workers(store)
                aggregate(store, manifest)
            raise
        dataset = aggregate(store, manifest)
    if (dataset["status"] != "pending").sum() < len(workflow):
        raise RunError(
            f"some finished cells cannot be read from {store.url}; run the workflow again"
        )
    for note in _origins(dataset, manifest).notes():
        if resumed:
            warnings.warn(note, GradsweepWarning, stacklevel=3)
        else:
            display.say(note)
    return dataset, display.failures


def _origins(dataset: xarray.Dataset, manifest: Manifest) -> Origins:
    origins = Origins(manifest)
    found = {name: dataset[name].values for name in origins.variables if name in dataset}
    for cell in np.ndindex(manifest.shape):
        origins.add({name: values[cell] for name, values in found.items()})
    return origins


def _prepare(
    workflow: Workflow, cells: StoredCells, recompute: bool
) -> tuple[dict[Position, Status], int]:
    """The status of each cell that needs work, and the trajectories that the done ones used."""
    found = survey(cells, recompute)
    if count := found.beyond_limit:
        limit = "train.iterations" if cells.manifest.trains else "max_trajectories"
        message = (
            f"{counted(count, 'cell')} had finished with a higher {limit} than the workflow has "
            "now, and the longer results are kept. For results at the lower one, name another store"
        )
        warnings.warn(message, GradsweepWarning, stacklevel=4)
    places = (place for place, _ in placed_points(cells.manifest, workflow))
    statuses = {place: found.status.get(place, "pending") for place in places}
    wanted = {place: statuses[place] for place in statuses if statuses[place] != "done"}
    prepare_drafts(cells, wanted, set(found.status), recompute)
    return wanted, found.trajectories


def _compute(
    workflow: Workflow,
    jobs: Iterator[Job],
    counts: tuple[int, int],
    context: RunContext,
    target: Client | clusters.LocalOptions,
    display: Display,
    stop_if_asked: Callable[[], None],
) -> None:
    """`counts` are the cells that are done already, and the trajectories that they used."""
    done, trajectories = counts
    devices = set(workflow.values("device"))
    blocks = -(-max(workflow.values("trajectories")) // min(workflow.values("block")))
    tasks = (len(workflow) - done) * (1 if workflow.spec({}).train else blocks)
    with ExitStack() as stack:
        if isinstance(target, Client):
            client = target
        else:
            gpus = clusters.worker_gpus(devices, target, tasks)
            client = stack.enter_context(clusters.local_cluster(gpus, target.dashboard))
        if client.dashboard_link:
            display.say(f"Dashboard: {client.dashboard_link}")
        stack.enter_context(span("gradsweep", workflow.name or context.id))
        client.subscribe_topic(context.notice_topic, display.notice)
        stack.callback(client.unsubscribe_topic, context.notice_topic)
        watcher = Watcher(client, client is not target, display, stop_if_asked)
        submitter = Submitter(client, display, watcher.workers)
        if not isinstance(target, Client):
            samples = (Job(context, (k,), cell) for k, cell in enumerate(_samples(workflow)))
            if any(gpus) and "cuda" not in devices and submitter.all_choose_the_cpu(samples):
                gpus = clusters.worker_gpus({"cpu"}, target, tasks)
                assert client.cluster is not None
                client.cluster.scale(len(gpus))
                jobs = (replace(job, cell=replace(job.cell, device="cpu")) for job in jobs)
            display.say(clusters.describe_devices(gpus))
        with display.counting(done, len(workflow), trajectories):
            submitter.run(jobs)
        clusters.release_simulators(client, context)


def _samples(workflow: Workflow) -> Iterator[Cell]:
    """The first cell and its neighbours on each axis. Of numbers and checkpoints, only the last."""
    points: list[Point] = [{}]
    for axis in workflow.axes:
        alike = axis.key == "checkpoint" or all(type(x) in (int, float) for x in axis.values)
        points += ({axis.key: value} for value in axis.values[-1 if alike else 1 :])
    return (replace(workflow.cell_at(point), device="auto") for point in points)


def _jobs(
    workflow: Workflow, cells: StoredCells, context: RunContext, status: dict[Position, Status]
) -> Iterator[Job]:
    """Pending cells come before those that failed last time, which may well fail again."""
    manifest = cells.manifest
    for wanted in ("pending", "failed"):
        for position, point in placed_points(manifest, workflow):
            if status.get(position) == wanted:
                cell = workflow.cell_at(point)
                if cell.settings.compile == "auto":
                    settings = cell.settings.model_copy(update={"compile": manifest.compile})
                    cell = replace(cell, settings=settings)
                job = Job(context, position, cell)
                yield replace(job, stamp=stats_stamp(cells, position)) if job.grows else job
