"""The `gradsweep` command. Exit status: 0 all well, 1 a failure or a finding, 2 invalid input."""

import io
import sys
from contextlib import nullcontext
from importlib.metadata import version
from typing import Annotated

import typer

from ..errors import InputError, RunError, plain_lines
from ..execution.signals import exit_on_signal
from .builtins import list_builtins
from .check import check
from .diagnose import diagnose
from .init import init
from .report import report
from .run import run
from .status import status
from .summary import summary

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"gradsweep {version('gradsweep')}")
        raise typer.Exit


_VERSION = typer.Option("--version", callback=_print_version, help="Show the version and exit.")


@app.callback()
def _describe(_: Annotated[bool, _VERSION] = False) -> None:
    """Sweep policy-gradient variance, bias and curvature in differentiable simulators."""


app.command("init")(init)
app.command("list")(list_builtins)
app.command("check")(check)
app.command("diagnose")(diagnose)
app.command("run")(run)
app.command("status")(status)
app.command("summary")(summary)
app.command("report")(report)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A title must not crash an ASCII terminal.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with exit_on_signal() if sys.argv[1:2] == ["run"] else nullcontext():
            app(prog_name="gradsweep")
    except (InputError, RunError) as error:
        print(plain_lines(f"error: {error}"), file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
