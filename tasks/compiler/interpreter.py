"""Run a program one operation at a time, as fast as torch allows."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import starmap
from typing import Any

import torch
from torch import Tensor

from .passes import NARROW
from .program import Operation, Program, Slot, aten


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
_WHERE = (aten.where.self, aten.where.ScalarOther)
_NEW = {*_IN_PLACE, aten.mm.default, aten.select_backward.default}


def uncompiled(program: Program) -> Callable[..., Any]:
    if program.mutates:
        # With other strides than were recorded, a write could go to a copy in place of a view.
        return lambda *xs: program.module(*(x.contiguous() for x in xs))
    operations = [_for_a_cpu(program, operation) for operation in _in_place(program)]
    return replace(program, operations=tuple(operations)).module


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
        if program.layouts[args[0]] != program.layouts[result]:
            return operation
        return Operation(_IN_PLACE[func], args, kwargs, result)

    return starmap(overwrite, enumerate(program.operations))


def _for_a_cpu(program: Program, operation: Operation) -> Operation:
    func, args, _, slot = operation
    if not isinstance(slot, Slot) or (result := program.layouts[slot]).device.type != "cpu":
        return operation
    narrow = len(result.shape) == 2 and 1 < result.shape[1] <= NARROW
    if func is aten.stack.default and narrow and args[1:] in ([1], [-1]):
        return replace(operation, func=by_columns, args=args[:1])
    if func is aten.select_backward.default and narrow and args[2] in (1, -1):
        return replace(operation, func=one_column, args=[args[0], result.shape[1], args[3]])
    if func in _WHERE and program.layouts[args[1]] == result:
        return replace(operation, func=unless_all)
    return operation


def by_columns(columns: list[Tensor]) -> Tensor:
    """Each column stays contiguous, as the next step's arithmetic wants it."""
    return torch.stack(columns).t()


def one_column(column: Tensor, count: int, index: int) -> Tensor:
    columns = column.new_zeros(count, len(column))
    columns[index] = column
    return columns.t()


def unless_all(mask: Tensor, chosen: Tensor, other: Tensor | float) -> Tensor:
    """Until an episode ends, looking at the mask costs less than applying it."""
    return chosen if mask.all() else torch.where(mask, chosen, other)
