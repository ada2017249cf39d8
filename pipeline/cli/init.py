import os
import shlex
from importlib.resources import files
from pathlib import Path
from typing import Annotated

import typer

from ..errors import InputError

STARTER = ("simulator.py", "policy.py", "workflow.yaml")


def init(
    folder: Annotated[Path, typer.Argument(help="Where to write the files.")] = Path(),
) -> None:
    """Write a small simulator, policy and workflow to edit."""
    if taken := [str(folder / name) for name in STARTER if os.path.lexists(folder / name)]:
        raise InputError(f"{', '.join(taken)} would be overwritten; name another folder")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name in STARTER:
            (folder / name).write_bytes((files("gradsweep.data.starter") / name).read_bytes())
            print(f"Wrote {folder / name}")
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror or error}") from None
    workflow, store = (
        shlex.quote(str(folder / name)) for name in ("workflow.yaml", "results.zarr")
    )
    print(f"\nNext:\n  gradsweep check {workflow}\n  gradsweep run {workflow} --store {store}")
