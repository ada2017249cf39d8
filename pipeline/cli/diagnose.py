import typer

from ..errors import RunError, plain_lines
from .cells import EveryCell, Overrides, WorkflowName, announced_cells


def diagnose(
    workflow: WorkflowName, overrides: Overrides = None, every_cell: EveryCell = False
) -> None:
    """Find why a workflow's pathwise gradient is NaN, wrong or huge. Exits with 1 on a finding."""
    from ..workflow.load import load_workflow

    loaded = load_workflow(workflow, overrides or ())

    from ...tasks.diagnosis.search import diagnosis_of
    from ..execution.worker.build import build

    faulty = False
    for cell in announced_cells(loaded, every_cell):
        try:
            env, policy, value, settings = build(cell)
            diagnosis = diagnosis_of(env, policy, settings, value)
        except Exception as error:
            raise RunError(
                f"the cell does not run ({type(error).__name__}: {error}); "
                "`gradsweep check` tests it part by part"
            ) from error
        print(plain_lines(str(diagnosis)), end="\n\n", flush=True)
        faulty |= bool(diagnosis.findings)
    if faulty:
        raise typer.Exit(1)
