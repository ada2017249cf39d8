from collections import defaultdict
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from ..store.chunks import Position
    from ..store.manifest import Manifest
    from ..store.records import Record

SHOWN_CELLS = 5


def status(
    store: Annotated[str, typer.Argument(help="A store, also one that a run is writing to.")],
    verbose: Annotated[
        bool, typer.Option("--verbose", help="List every cell in progress or failed, in full.")
    ] = False,
) -> None:
    """Count a store's done, pending and failed cells, and show their progress and failures."""
    import math

    from ..store.chunks import Store
    from ..store.history import read_cell
    from ..store.manifest import read_manifest
    from ..store.origins import Origins
    from ..store.records import RECORD, read_each, trajectories_used
    from ..workflow.axes import label

    opened = Store(store)
    present = sorted(opened.positions(RECORD)) if read_manifest(opened) else []
    manifest = read_manifest(opened)  # Again: a run may have grown the axes before the listing.
    present = list(filter(manifest.contains, present))
    done, trajectories, origins, begun = 0, 0, Origins(manifest), []
    failures: dict[str, list[str]] = defaultdict(list)
    for position, record in zip(present, read_each(read_cell, opened, present), strict=True):
        if record is None:
            continue
        origins.add(record.get("values", {}))
        trajectories += trajectories_used(record)
        done += record["status"] == "done"
        places = zip(manifest.axes, position, strict=True)
        cell = ", ".join(f"{axis.key}={label(axis.values[index])}" for axis, index in places)
        if record["status"] == "failed":
            failures[record["error"] if verbose else record["error"].splitlines()[0]].append(cell)
        elif record["status"] == "pending":
            begun.append(f"{cell or 'the cell'}: {_progress(manifest, position, record)}")

    total, failed = math.prod(manifest.shape), sum(map(len, failures.values()))
    title = f"{manifest.name}: " if manifest.name else ""
    print(f"{title}{done} done, {total - done - failed} pending, {failed} failed of {total} cells")
    if manifest.trains or manifest.setting("max_trajectories", (0,) * len(manifest.axes)):
        print(f"{trajectories:,} trajectories used")
    for note in origins.notes():
        print(note)
    groups = {"Begun, and not finished:": begun} if begun else {}
    for heading, cells in (groups | failures).items():
        shown = cells if verbose else cells[:SHOWN_CELLS]
        print(f"\n{heading.rstrip()}", *(f"  {cell}" for cell in shown if cell), sep="\n")
        if len(shown) < len(cells):
            print(f"  and {len(cells) - len(shown)} more; --verbose lists them")
    if failed:
        raise typer.Exit(1)


def _progress(manifest: "Manifest", position: "Position", record: "Record") -> str:
    from ..store.records import iterations_done, trajectories_used

    used = f"{trajectories_used(record):,} trajectories"
    if not manifest.trains:
        return used
    done = iterations_done(record)
    limit = manifest.setting("train.iterations", position)
    return f"{done:,}{f' of {limit:,}' if limit else ''} iterations, {used}"
