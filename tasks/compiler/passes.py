"""Rewrites that leave a program fewer operations to call at each step.

They keep values but not derivatives, so they come after all differentiation.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..core.torch_private import TO_COPY
from .program import Operation, Program, Slot, aten, renamed, slots_in

_PASSING = (aten.detach, aten.alias, aten.reshape, aten.expand, aten.clone, TO_COPY)
_FILLS = {
    aten.zeros_like: aten.zeros.default,
    aten.new_zeros: aten.zeros.default,
    aten.ones_like: aten.ones.default,
}


def simplified(program: Program) -> Program:
    program = program.between(program.arguments, program.outputs)
    return program if program.mutates else _fused(_without_repeats(program))


def hoisted(program: Program, varying: Sequence[Slot]) -> tuple[Program, Program]:
    """What is the same at every step, and the rest, which takes `varying` and then its results."""
    fixed = program.arguments[len(varying) :]
    if program.mutates:
        return replace(program, arguments=fixed, operations=(), outputs=fixed), program
    moving = program.following(varying)
    reads = [x for op in program.operations if not moving.isdisjoint(op.reads) for x in op.reads]
    border = list(dict.fromkeys(x for x in slots_in([reads, program.outputs]) if x not in moving))
    return program.between(fixed, border), program.between([*varying, *border], program.outputs)


def _without_repeats(program: Program) -> Program:
    same: dict[Slot, Slot] = {}
    seen: dict[str, Operation] = {}
    ones: set[Slot] = set()

    def name(slot: Slot) -> Slot:
        return same.get(slot, slot)

    for func, args, kwargs, results in program.operations:
        args, kwargs = renamed((args, kwargs), name)
        if func.overloadpacket in _FILLS:
            shape, dtype, device = program.layouts[results]
            func, args = _FILLS[func.overloadpacket], [shape]
            kwargs = {"dtype": dtype, "device": device}
        if func is aten.ones.default or (func is aten.expand.default and args[0] in ones):
            ones.add(results)
        passed = _passed_on(func, args, ones)
        if isinstance(passed, Slot) and program.layouts[passed] == program.layouts[results]:
            same[results] = passed
        else:
            first = seen.setdefault(
                repr((func, args, kwargs)), Operation(func, args, kwargs, results)
            )
            same.update(zip(slots_in(results), slots_in(first.results), strict=True))
    program = replace(program, operations=tuple(seen.values()))
    return program.between(program.arguments, renamed(program.outputs, name))


def _passed_on(func: Any, args: list[Any], ones: set[Slot]) -> Any:
    """The argument that is also the result, provided that they have the same layout."""
    if func is aten.mul.Tensor and args[0] in ones:
        return args[1]
    if func is aten.where.self and args[1] == args[2]:
        return args[1]
    return args[0] if func.overloadpacket in _PASSING else None


def _fused(program: Program) -> Program:
    """a + b * c in one call, where nothing else needs the product."""
    uses = Counter(slots_in([[list(op.reads) for op in program.operations], program.outputs]))
    products = {
        op.results: op.args
        for op in program.operations
        if op.func is aten.mul.Tensor and uses[op.results] == 1
    }

    def fuse(operation: Operation) -> Operation:
        func, args, kwargs, result = operation
        if func not in (aten.add.Tensor, aten.sub.Tensor):
            return operation
        factor = kwargs.get("alpha", 1) * (1 if func is aten.add.Tensor else -1)
        _, dtype, device = program.layouts[result]
        for total, product in (args, args[::-1]) if factor == 1 else (args,):
            terms = [total, *products.get(product, [None])]
            if dtype.is_floating_point and all(
                isinstance(x, Slot) and program.layouts[x][1:] == (dtype, device) for x in terms
            ):
                options = {} if factor == 1 else {"value": factor}
                return Operation(aten.addcmul.default, terms, options, result)
        return operation

    program = replace(program, operations=tuple(map(fuse, program.operations)))
    return program.between(program.arguments, program.outputs)
