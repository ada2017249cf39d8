from statistics import fmean
from typing import TYPE_CHECKING

import typer

from ..errors import plain_lines
from .cells import EveryCell, Overrides, WorkflowName, announced_cells

if TYPE_CHECKING:
    from ...tasks.diagnosis.checks import Checks
    from ..workflow.grid import Cell


def check(
    workflow: WorkflowName, overrides: Overrides = None, every_cell: EveryCell = False
) -> None:
    """Test a workflow's simulator and policy on this machine, and project its time and memory."""
    from ..workflow.load import load_workflow

    loaded = load_workflow(workflow, overrides or ())

    from ...tasks.diagnosis.checks.cost import duration

    total, results = len(loaded), []
    for cell in announced_cells(loaded, every_cell):
        results.append(_check_cell(cell))
        print(plain_lines(str(results[-1])), end="\n\n", flush=True)

    seconds = [result.seconds for result in results if result.seconds is not None]
    if cell.train:
        often = f"{cell.train.analyze_every} iterations" if cell.train.critic else "iteration"
        print(f"Times are for one analysis, and training makes one at every {often}.")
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
