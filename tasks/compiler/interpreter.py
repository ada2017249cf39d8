"""Run a program one operation at a time, on tensors with any strides."""

from collections.abc import Callable
from typing import Any

from .program import Program


def uncompiled(program: Program) -> Callable[..., Any]:
    if program.mutates:
        # With other strides than were recorded, a write could go to a copy in place of a view.
        return lambda *xs: program.module(*(x.contiguous() for x in xs))
    return program.module
