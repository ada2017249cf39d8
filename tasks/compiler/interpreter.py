"""Run a program one operation at a time, as fast as torch allows."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import starmap
from typing import Any

from torch import Tensor

from .program import Operation, Program, aten


def _tanh_backward_(gradient: Tensor, output: Tensor) -> Tensor:
    return aten.tanh_backward.grad_input(gradient, output, grad_input=gradient)  # type: ignore[no-any-return]


_IN_PLACE = {
    getattr(getattr(aten, name), overload): getattr(getattr(aten, f"{name}_"), overload)
    for overload, names in {
        "Tensor": ("add", "sub", "mul", "div"),
        "default": ("neg", "tanh", "addcmul", "addmm"),
    }.items()
    for name in names
} | {aten.tanh_backward.default: _tanh_backward_}
_NEW = {*_IN_PLACE, aten.mm.default, aten.select_backward.default}


def uncompiled(program: Program) -> Callable[..., Any]:
    if program.mutates:
        # With other strides than were recorded, a write could go to a copy in place of a view.
        return lambda *xs: program.module(*(x.contiguous() for x in xs))
    return replace(program, operations=tuple(_in_place(program))).module


def _in_place(program: Program) -> Iterator[Operation]:
    """Overwrite each result that is no longer needed, which keeps a step in the cache."""
    last = {x: k for k, operation in enumerate(program.operations) for x in operation.reads}
    # A result's memory is its own only if it is new and no view of it is made.
    viewed = {x for op in program.operations if op.func not in _NEW for x in op.reads}
    own = {op.results for op in program.operations if op.func in _NEW} - viewed - {*program.outputs}

    def overwrite(k: int, operation: Operation) -> Operation:
        func, args, kwargs, result = operation
        if func not in _IN_PLACE or args[0] not in own or last[args[0]] != k or args[0] in args[1:]:
            return operation
        # A GPU would gain nothing, and runs the program under `vmap`, which lacks some of these.
        layout = program.layouts[result]
        if program.layouts[args[0]] != layout or layout.device.type != "cpu":
            return operation
        return Operation(_IN_PLACE[func], args, kwargs, result)

    return starmap(overwrite, enumerate(program.operations))
