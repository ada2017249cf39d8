"""Which line of the user's code is running."""

import inspect
import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch

from ..core.autograd import with_autograd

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
        if frame.f_code is replay.__code__:
            return str(frame.f_locals.get("_source", ""))
        if name := _users_file(frame.f_code.co_filename, built_in):
            return f"{name}:{frame.f_lineno}"
        frame = frame.f_back
    return ""


@cache
def _users_file(path: str, built_in: bool) -> str:
    own = not path.startswith(_LIBRARIES) or (built_in and path.startswith(_BUILT_IN))
    return path.rpartition(os.sep)[2] if own else ""


def replay(
    steps: Sequence[Any], plain: dict[Any, Any], names: Any, outputs: Any, *arguments: Any
) -> tuple[Any, ...]:
    """The loop of `Program.module`, in whose frame `users_line` finds each step's line."""
    values = plain.copy()
    values.update(zip(names, arguments, strict=True))
    for call, fetch, results, spent, _source in steps:
        if isinstance(results, str):
            values[results] = call(*fetch(values))
        else:
            _store(values, results, call(*fetch(values)) or ())
        for name in spent:
            values[name] = None
    return tuple([x and values[x] for x in outputs])


def _store(values: dict[Any, Any], names: Any, results: Any) -> None:
    for name, x in zip(names, results, strict=True):
        if isinstance(name, list):
            _store(values, name, x)
        else:
            values[name] = x


def defined_at(function: Any) -> str:
    """Such as "`Robot.transition` at robot.py:30"."""
    if (code := getattr(inspect.unwrap(function), "__code__", None)) is None:
        return located(type(function).__name__, "")
    return located(code.co_qualname, f"{Path(code.co_filename).name}:{code.co_firstlineno}")


def located(call: object, source: str) -> str:
    """Such as "`torch.linalg.eigh` at robot.py:41"."""
    return f"`{call}` at {source}" if source else f"`{call}`"
