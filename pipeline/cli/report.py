from pathlib import Path
from typing import Annotated

import typer

from .output import writing


def report(
    store: Annotated[str, typer.Argument(help="The store of a run, finished or not.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The page to write.")] = Path(
        "report.html"
    ),
) -> None:
    """Write one self-contained HTML page with the answers and their figures."""
    from ..report import write_report
    from ..store.reader import open_results

    results = open_results(store)
    with writing(output, store):
        write_report(results, output)
