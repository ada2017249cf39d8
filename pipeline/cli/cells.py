"""The arguments that name a workflow, and the cells that `check` and `diagnose` run here."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from ..errors import plain

if TYPE_CHECKING:
    from ..workflow.grid import Cell, Workflow

WorkflowName = Annotated[str, typer.Argument(help="A YAML file, or a shipped workflow's name.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a setting. May be repeated."),
]
EveryCell = Annotated[
    bool, typer.Option("--all", help="Take every cell, not only the first and the last.")
]


def announced_cells(workflow: "Workflow", every_cell: bool) -> Iterator["Cell"]:
    import torch

    torch.set_num_threads(1)  # As on a worker, so that numbers and times are a worker's.
    total = len(workflow)
    for number in range(total) if every_cell else sorted({0, total - 1}):
        cell = workflow.cell(number)
        print(
            f"Cell {number + 1:,} of {total:,}" + (f": {plain(cell.label)}" if cell.label else "")
        )
        yield cell
