"""Run a program one operation at a time, as fast as torch allows."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import starmap
from typing import Any

import torch
from torch import Tensor

from .program import Operation, Program, aten

# BLAS is several times slower on a result with this few columns than on its transpose.
NARROW = 8
_IN_PLACE = {
    getattr(getattr(aten, name), overload): getattr(getattr(aten, f"{name}_"), overload)
    for overload, names in {
        "Tensor": ("add", "sub", "mul", "div"),
        "default": ("neg", "tanh", "addcmul", "addmm"),
    }.items()
    for name in names
}
_NEW = {*_IN_PLACE, aten.mm.default, aten.tanh_backward.default}


def uncompiled(program: Program) -> Callable[..., Any]:
    if program.mutates:
        # With other strides than were recorded, a write could go to a copy in place of a view.
        return lambda *xs: program.module.forward(*(x.contiguous() for x in xs))
    operations = [_for_a_cpu(program, operation) for operation in _in_place(program)]
    return replace(program, operations=tuple(operations)).module.forward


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
    if operation.func not in (aten.mm.default, aten.where.self, aten.where.ScalarOther):
        return operation
    result = program.layouts[operation.results]
    if result.device.type != "cpu":
        return operation
    if operation.func is aten.mm.default:
        return operation._replace(func=transposed) if 1 < result.shape[1] <= NARROW else operation
    whole = program.layouts[operation.args[1]] == result
    return operation._replace(func=unless_all) if whole else operation


def transposed(a: Tensor, b: Tensor) -> Tensor:
    return (b.T @ a.T).T


def unless_all(mask: Tensor, chosen: Tensor, other: Tensor | float) -> Tensor:
    """Until an episode ends, looking at the mask costs less than applying it."""
    return chosen if mask.all() else torch.where(mask, chosen, other)
