from pathlib import Path
from typing import Annotated

import typer

from .output import writing


def summary(
    store: Annotated[str, typer.Argument(help="The store of a run, finished or not.")],
    csv: Annotated[
        Path | None, typer.Option(help="Also write one row per cell and estimator to this file.")
    ] = None,
) -> None:
    """Print a table over seeds of where pathwise wins and loses."""
    from ..analysis.summary import print_summary
    from ..analysis.table import tidy, write_csv
    from ..store.reader import open_results

    results = open_results(store)
    print_summary(results)
    if csv is not None:
        with writing(csv, store):
            write_csv(tidy(results), csv)
