"""A run from start to end: hold the store, compute the cells that it lacks, aggregate."""

import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace

import xarray
from distributed import Client, span

from ...tasks.spec.errors import GradsweepWarning
from ..analysis import accessor  # noqa: F401 - registers `dataset.gradsweep`
from ..errors import RunError
from ..store.aggregate import aggregate
from ..store.chunks import Location, Position, Store
from ..store.growth import initialize_store, placed_points, planned_manifest
from ..store.lock import exclusive
from ..store.manifest import Manifest, shared_versions
from ..store.records import RECORD, read_records
from ..workflow.grid import Workflow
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
) -> xarray.Dataset:
    """Compute the cells of a workflow that the store lacks, and return all its results.

    `workflow` is a path, a shipped name or a dict, and `overrides` are "key=value" texts. Without
    a `client`, a local cluster of `workers` processes runs the cells. A cell that fails is recorded
    in `status` and `error`, with a warning, and is tried again by the next run. Ctrl-C or
    SIGTERM aggregates the finished cells and then raises KeyboardInterrupt.
    """
    if client is not None and workers is not None:
        raise ValueError("`workers` sizes a local cluster; give it or `client`, not both")
    if workers is not None and workers < 1:
        raise ValueError(f"workers must be at least 1, found {workers}")
    target = client or clusters.LocalOptions(workers)
    with preserved_process_state():
        loaded = load_workflow(workflow, overrides, remote=client is not None)
        dataset, failed = run_workflow(loaded, Store(store), target, Display(quiet=not progress))
    if failed:
        message = f"{failed} of {len(loaded)} cells failed; the `error` variable says why"
        warnings.warn(message, GradsweepWarning, stacklevel=2)
    return dataset


def run_workflow(
    workflow: Workflow, store: Store, target: Client | clusters.LocalOptions, display: Display
) -> tuple[xarray.Dataset, int]:
    """The results, and how many of the workflow's cells failed."""
    devices = set(workflow.values("device"))
    # Everything that can be refused without touching the store is refused first.
    manifest = planned_manifest(store, workflow)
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
        manifest = planned_manifest(store, workflow)
        initialize_store(store, manifest)
        try:
            failed = _compute(workflow, manifest, context, target, display, stop_if_asked)
        except (KeyboardInterrupt, RunError):
            display.say("Stopping, and aggregating the finished cells")
            with suppress(RunError):
                aggregate(store, manifest)
            raise
        dataset = aggregate(store, manifest)
    if (dataset["status"] != "pending").sum() < len(workflow):
        raise RunError(
            f"some finished cells cannot be read from {store.url}; run the workflow again"
        )
    return dataset, failed


def _compute(
    workflow: Workflow,
    manifest: Manifest,
    context: RunContext,
    target: Client | clusters.LocalOptions,
    display: Display,
    stop_if_asked: Callable[[], None],
) -> int:
    status = _statuses(context.store)
    done = sum(status.get(place) == "done" for place, _ in placed_points(manifest, workflow))
    if done:
        display.say(f"{done:,} of {len(workflow):,} cells are already done")
    if done == len(workflow):
        return 0
    stop_if_asked()
    with ExitStack() as stack:
        if isinstance(target, Client):
            client = target
        else:
            blocks = -(-max(workflow.values("trajectories")) // min(workflow.values("block")))
            tasks = (len(workflow) - done) * (1 if manifest.trains else blocks)
            gpus = clusters.worker_gpus(set(workflow.values("device")), target, tasks)
            display.say(clusters.describe_devices(gpus))
            client = stack.enter_context(clusters.local_cluster(gpus, target.dashboard))
        if client.dashboard_link:
            display.say(f"Dashboard: {client.dashboard_link}")
        stack.enter_context(display.counting(done, len(workflow)))
        stack.enter_context(span("gradsweep", workflow.name or context.id))
        watcher = Watcher(client, client is not target, display)

        def watch() -> int:
            stop_if_asked()
            return watcher.workers()

        Submitter(client, display.cell_ended).run(_jobs(workflow, manifest, context, status), watch)
        clusters.release_simulators(client, context)
    return display.failures


def _statuses(store: Store) -> dict[Position, str]:
    present = list(store.positions(RECORD))
    records = zip(present, read_records(store, present, verify=True), strict=True)
    return {position: record["status"] for position, record in records if record}


def _jobs(
    workflow: Workflow, manifest: Manifest, context: RunContext, status: dict[Position, str]
) -> Iterator[Job]:
    """Pending cells come before those that failed last time, which may well fail again."""
    for wanted in (None, "failed"):
        for position, point in placed_points(manifest, workflow):
            if status.get(position) == wanted:
                cell = workflow.cell_at(point)
                if cell.settings.compile == "auto":
                    settings = cell.settings.model_copy(update={"compile": manifest.compile})
                    cell = replace(cell, settings=settings)
                yield Job(context, position, cell)
