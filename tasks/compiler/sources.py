"""Which line of the user's code is running."""

import inspect
import os
from pathlib import Path

import torch

from ..core.autograd import with_autograd

REPLAY = "<recorded step>"
"""The file name of a program's code. Its global `SOURCES` has the user's line for each line."""

_TASKS = Path(__file__).parents[1]
_BUILT_IN = f"{_TASKS / 'environments'}{os.sep}"
_LIBRARIES = tuple(
    f"{folder}{os.sep}"
    for folder in (_TASKS, _TASKS.parent / "pipeline", Path(torch.__file__).parent)
)


def users_line(built_in: bool = False) -> str:
    """The "file.py:line" of the innermost caller outside torch and gradsweep, or "".

    With `built_in`, the built-in environments count as the user's code.
    """
    frame = inspect.currentframe()
    # Beyond the place where gradsweep calls the simulator lies only the caller of the analysis.
    while frame is not None and frame.f_code is not with_autograd.__code__:
        path = frame.f_code.co_filename
        if path == REPLAY:
            return str(frame.f_globals["SOURCES"][frame.f_lineno])
        if not path.startswith(_LIBRARIES) or (built_in and path.startswith(_BUILT_IN)):
            return f"{path.rpartition(os.sep)[2]}:{frame.f_lineno}"
        frame = frame.f_back
    return ""


def located(call: object, source: str) -> str:
    """Such as "`torch.linalg.eigh` at robot.py:41"."""
    return f"`{call}` at {source}" if source else f"`{call}`"
