from collections import defaultdict
from typing import TYPE_CHECKING, Annotated

import typer

from ..errors import plain, plain_lines

if TYPE_CHECKING:
    from ..store.chunks import Position
    from ..store.manifest import Manifest
    from ..store.records import CellRecord

SHOWN_CELLS = 5


def status(
    store: Annotated[str, typer.Argument(help="A store, also one that a run is writing to.")],
    verbose: Annotated[
        bool, typer.Option("--verbose", help="List every cell in progress or failed, in full.")
    ] = False,
) -> None:
    """Count a store's done, pending and failed cells, and show their progress and failures."""
    import math

    from ..store.cells import StoredCells
    from ..store.chunks import Store
    from ..store.manifest import read_manifest
    from ..store.origins import Origins
    from ..store.records import trajectories_used
    from ..workflow.axes import label

    opened = Store(store)
    manifest = read_manifest(opened)
    done, failed, trajectories, origins, begun = 0, 0, 0, Origins(manifest), []
    failures: dict[str, list[str]] = defaultdict(list)
    for position, record in StoredCells(opened, manifest):
        origins.add(record.get("values", {}))
        trajectories += trajectories_used(record)
        done += record["status"] == "done"
        failed += record["status"] == "failed"
        places = zip(manifest.axes, position, strict=True)
        cell = ", ".join(f"{axis.key}={label(axis.values[index])}" for axis, index in places)
        if error := record["error"]:
            kept = "(its earlier result stays)" if record["status"] == "done" else ""
            failures[error if verbose else error.splitlines()[0]].append(f"{cell} {kept}".strip())
        elif record["status"] == "pending":
            begun.append(f"{cell or 'the cell'}: {_progress(manifest, position, record)}")

    total = math.prod(manifest.shape)
    title = f"{plain(manifest.name)}: " if manifest.name else ""
    print(f"{title}{done} done, {total - done - failed} pending, {failed} failed of {total} cells")
    if manifest.trains or manifest.setting("max_trajectories", (0,) * len(manifest.axes)):
        print(f"{trajectories:,} trajectories used")
    for note in origins.notes():
        print(note)
    groups = {"Begun, and not finished:": begun} if begun else {}
    for heading, cells in (groups | failures).items():
        shown = cells if verbose else cells[:SHOWN_CELLS]
        lines = (f"  {plain(cell)}" for cell in shown if cell)
        print(f"\n{plain_lines(heading.rstrip())}", *lines, sep="\n")
        if len(shown) < len(cells):
            print(f"  and {len(cells) - len(shown)} more; --verbose lists them")
    if failures:
        raise typer.Exit(1)


def _progress(manifest: "Manifest", position: "Position", record: "CellRecord") -> str:
    from ..store.records import trajectories_used

    used = f"{trajectories_used(record):,} trajectories"
    if not manifest.trains:
        return used
    done, limit = record.get("iterations", 0), manifest.limit(position)
    return f"{done:,}{f' of {limit:,}' if limit else ''} iterations, {used}"
