from collections import defaultdict
from typing import Annotated

import typer

SHOWN_CELLS = 5


def status(
    store: Annotated[str, typer.Argument(help="A store, also one that a run is writing to.")],
    verbose: Annotated[
        bool, typer.Option("--verbose", help="List every failed cell, with tracebacks.")
    ] = False,
) -> None:
    """Count a store's done, pending and failed cells, and show why they failed."""
    import math

    from ..store.chunks import Store
    from ..store.manifest import read_manifest
    from ..store.records import RECORD, read_records
    from ..workflow.axes import label

    opened = Store(store)
    present = sorted(opened.positions(RECORD)) if read_manifest(opened) else []
    manifest = read_manifest(opened)  # Again: a run may have grown the axes before the listing.
    present = list(filter(manifest.contains, present))
    done = 0
    failures: dict[str, list[str]] = defaultdict(list)
    for position, record in zip(present, read_records(opened, present), strict=True):
        if record and record["status"] == "failed":
            places = zip(manifest.axes, position, strict=True)
            cell = ", ".join(f"{axis.key}={label(axis.values[index])}" for axis, index in places)
            failures[record["error"] if verbose else record["error"].splitlines()[0]].append(cell)
        done += bool(record and record["status"] == "done")

    total, failed = math.prod(manifest.shape), sum(map(len, failures.values()))
    title = f"{manifest.name}: " if manifest.name else ""
    print(f"{title}{done} done, {total - done - failed} pending, {failed} failed of {total} cells")
    for cause, cells in failures.items():
        shown = cells if verbose else cells[:SHOWN_CELLS]
        print(f"\n{cause.rstrip()}", *(f"  {cell}" for cell in shown if cell), sep="\n")
        if len(shown) < len(cells):
            print(f"  and {len(cells) - len(shown)} more; --verbose lists them")
    if failed:
        raise typer.Exit(1)
