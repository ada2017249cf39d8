import re
import warnings
from contextlib import nullcontext
from typing import Annotated

import typer

from ..errors import InputError
from ..execution.signals import STOPPED, STOPPED_STATUS
from .cells import Overrides, WorkflowName


def run(
    workflow: WorkflowName,
    store: Annotated[
        str, typer.Option(metavar="PATH", help="The Zarr store: a folder or an s3:// URL.")
    ],
    overrides: Overrides = None,
    workers: Annotated[
        int | None, typer.Option(min=1, help="Local workers. Default: one per core, or GPU.")
    ] = None,
    workers_per_gpu: Annotated[
        int | None, typer.Option(min=1, help="Local workers on each GPU.")
    ] = None,
    dashboard: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="The local dashboard. Default: 127.0.0.1:8787."),
    ] = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Use this Dask cluster instead.")
    ] = None,
    recompute: Annotated[
        bool, typer.Option("--recompute", help="Replace the cells that other code computed.")
    ] = False,
    accept_changes: Annotated[
        bool,
        typer.Option("--accept-changes", help="Keep such cells, and record their code's version."),
    ] = False,
    quiet: Annotated[
        bool, typer.Option("--quiet", help="Show no progress, only warnings and the summary.")
    ] = False,
) -> None:
    """Run a workflow. The same command resumes it, retries failed cells and adds new ones."""
    local = {"--workers": workers, "--workers-per-gpu": workers_per_gpu, "--dashboard": dashboard}
    if scheduler and (given := [flag for flag, value in local.items() if value]):
        raise InputError(f"{given[0]} is for a local cluster; give it or --scheduler, not both")
    if workers and workers_per_gpu:
        raise InputError("give --workers or --workers-per-gpu, not both")
    if recompute and accept_changes:
        raise InputError("give --recompute or --accept-changes, not both")
    if dashboard is not None and not _is_address(dashboard):
        raise InputError(
            "--dashboard needs HOST:PORT with a port from 0 to 65535, as in 127.0.0.1:8787; "
            f"found {dashboard}"
        )

    from ..workflow.load import load_workflow

    loaded = load_workflow(workflow, overrides or (), remote=scheduler is not None)

    from ..analysis.summary import print_summary
    from ..execution.cluster import LocalOptions, connected
    from ..execution.progress import Display
    from ..execution.runner import run_workflow
    from ..store.chunks import Store
    from ..store.growth import OnChange

    on_change: OnChange = "recompute" if recompute else "accept" if accept_changes else "refuse"
    display, progress = Display(quiet=False), Display(quiet)
    options = LocalOptions(workers, workers_per_gpu or 1, dashboard or LocalOptions.dashboard)
    try:
        cluster = connected(scheduler) if scheduler else nullcontext(options)
        with warnings.catch_warnings(), cluster as target:
            warnings.showwarning = lambda message, *_, **__: display.say(f"warning: {message}")
            dataset, failed = run_workflow(loaded, Store(store), target, progress, on_change)
    except KeyboardInterrupt:
        display.say(STOPPED)
        raise typer.Exit(STOPPED_STATUS) from None
    print_summary(dataset)
    if failed:
        display.say(f"{failed:,} of {len(loaded):,} cells failed. `gradsweep status` shows why")
        raise typer.Exit(1)


def _is_address(text: str) -> bool:
    match = re.fullmatch(r"([\w.-]+|\[[\w:.%]+\]):([0-9]{1,5})", text)
    return match is not None and int(match[2]) <= 65535
