from statistics import fmean
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from ...tasks.diagnosis.checks import Checks
    from ..workflow.grid import Cell


def check(
    workflow: Annotated[str, typer.Argument(help="A YAML file, or a shipped workflow's name.")],
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Override a setting. May be repeated."),
    ] = None,
    every_cell: Annotated[
        bool, typer.Option("--all", help="Check every cell, not only the first and the last.")
    ] = False,
) -> None:
    """Test a workflow's simulator and policy on this machine, and project its time and memory."""
    from ..workflow.load import load_workflow

    loaded = load_workflow(workflow, overrides or ())

    import torch

    from ...tasks.diagnosis.checks.cost import duration

    torch.set_num_threads(1)  # As on a worker, so that the projected time is a worker's.
    total, results = len(loaded), []
    for number in range(total) if every_cell else sorted({0, total - 1}):
        cell = loaded.cell(number)
        print(f"Cell {number + 1:,} of {total:,}" + (f": {cell.label}" if cell.label else ""))
        results.append(_check_cell(cell))
        print(results[-1], end="\n\n", flush=True)

    seconds = [result.seconds for result in results if result.seconds is not None]
    if cell.train:
        print("Times are for one analysis, and training makes one at every iteration.")
    elif total > 1 and len(seconds) == len(results):
        print(f"All {total:,} cells: about {duration(total * fmean(seconds))} on one worker.")
    failed = sum(finding.status == "failed" for result in results for finding in result)
    print(f"{failed} check{'s' * (failed > 1)} failed." if failed else "No check failed.")
    if failed:
        raise typer.Exit(1)


def _check_cell(cell: "Cell") -> "Checks":
    from ...tasks.api.check import run_checks
    from ...tasks.diagnosis.checks import Checks
    from ...tasks.diagnosis.checks.findings import crash
    from ..execution.worker.build import build

    try:
        env, policy, value, settings = build(cell)
    except Exception as error:
        return Checks((crash("builds", error, "Fix the factory, its arguments or the checkpoint"),))
    return run_checks(env, policy, settings, value)
