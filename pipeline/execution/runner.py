"""A run from start to end: hold the store, compute the cells that it lacks, aggregate."""

import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import get_args

import numpy as np
import xarray
from distributed import Client, span

from ...tasks.spec.errors import GradsweepWarning
from ..analysis import accessor  # noqa: F401 - registers `dataset.gradsweep`
from ..errors import RunError
from ..store.aggregate import aggregate
from ..store.chunks import Location, Position, Store
from ..store.growth import OnChange, placed_points, planned_manifest, with_stored_defaults
from ..store.history import read_cell, restart_if_damaged
from ..store.layout import initialize_store
from ..store.lock import exclusive
from ..store.manifest import Manifest, shared_versions
from ..store.origins import Origins
from ..store.records import RECORD, Status, WriteOptions, read_each, trajectories_used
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
    on_change: OnChange = "refuse",
) -> xarray.Dataset:
    """Compute the cells of a workflow that the store lacks, and return all its results.

    `workflow` is a path, a shipped name or a dict, and `overrides` are "key=value" texts. Without
    a `client`, a local cluster of `workers` processes runs the cells. A cell that fails is recorded
    in `status` and `error`, with a warning, and is tried again by the next run. Ctrl-C or
    SIGTERM aggregates the finished cells and then raises KeyboardInterrupt.

    `on_change` says what to do if the store holds cells of other code or data: "refuse" raises an
    error, "recompute" computes those cells again, and "accept" keeps them and records in
    `code_version` which cells came from which version.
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
        initialize_store(store, manifest, on_change == "recompute")
        resumed = bool(store.positions(RECORD))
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
    for note in _origins(dataset, manifest).notes():
        if resumed:
            warnings.warn(note, GradsweepWarning, stacklevel=3)
        else:
            display.say(note)
    return dataset, failed


def _origins(dataset: xarray.Dataset, manifest: Manifest) -> Origins:
    origins = Origins(manifest)
    found = {name: dataset[name].values for name in origins.variables if name in dataset}
    for cell in np.ndindex(manifest.shape):
        origins.add({name: values[cell] for name, values in found.items()})
    return origins


def _compute(
    workflow: Workflow,
    manifest: Manifest,
    context: RunContext,
    target: Client | clusters.LocalOptions,
    display: Display,
    stop_if_asked: Callable[[], None],
) -> int:
    status, trajectories = _survey(context.store)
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
        stack.enter_context(display.counting(done, len(workflow), trajectories))
        stack.enter_context(span("gradsweep", workflow.name or context.id))
        watcher = Watcher(client, client is not target, display)

        def watch() -> int:
            stop_if_asked()
            return watcher.workers()

        Submitter(client, display).run(_jobs(workflow, manifest, context, status), watch)
        clusters.release_simulators(client, context)
    return display.failures


def _survey(store: Store) -> tuple[dict[Position, Status], int]:
    """The status of each cell with a record, and the trajectories that the done ones used."""
    status, trajectories, present = {}, 0, list(store.positions(RECORD))
    records = read_each(partial(read_cell, verify=True), store, present)
    for position, record in zip(present, records, strict=True):
        if record:
            status[position] = record["status"]
            trajectories += trajectories_used(record) * (record["status"] == "done")
        else:
            restart_if_damaged(store, position)
    return status, trajectories


def _jobs(
    workflow: Workflow, manifest: Manifest, context: RunContext, status: dict[Position, Status]
) -> Iterator[Job]:
    """Pending cells come before those that failed last time, which may well fail again."""
    for wanted in ("pending", "failed"):
        for position, point in placed_points(manifest, workflow):
            if status.get(position, "pending") == wanted:
                cell = workflow.cell_at(point)
                if cell.settings.compile == "auto":
                    settings = cell.settings.model_copy(update={"compile": manifest.compile})
                    cell = replace(cell, settings=settings)
                yield Job(context, position, cell)
