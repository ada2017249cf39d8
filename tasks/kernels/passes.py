"""Rewrites that leave a program fewer operations to call at each step.

They keep values but not derivatives, so they come after all differentiation.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import starmap

from .program import Operation, Program, Slot, aten, renamed, slots_in

# These return their argument if its layout stays the same.
_PASSING = (aten.detach, aten.alias, aten.reshape, aten.expand, aten.clone, aten._to_copy)
_ZEROS = (aten.zeros_like, aten.new_zeros)
_IN_PLACE = {
    getattr(getattr(aten, name), overload): getattr(getattr(aten, f"{name}_"), overload)
    for overload, names in {
        "Tensor": ("add", "sub", "mul", "div"),
        "default": ("neg", "tanh", "addcmul", "addmm"),
    }.items()
    for name in names
}
_NEW = {*_IN_PLACE, aten.mm.default, aten.tanh_backward.default}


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


def in_place(program: Program) -> Program:
    """Overwrite each result that is no longer needed, which keeps eager steps in the cache."""
    if program.mutates:
        return program
    last = {x: k for k, operation in enumerate(program.operations) for x in operation.reads}
    # A result's memory is its own only if it is new and no view of it is made.
    viewed = {x for op in program.operations if op.func not in _NEW for x in op.reads}
    own = {op.results for op in program.operations if op.func in _NEW} - viewed - {*program.outputs}

    def overwrite(k: int, operation: Operation) -> Operation:
        func, args, kwargs, result = operation
        if func not in _IN_PLACE or args[0] not in own or last[args[0]] != k or args[0] in args[1:]:
            return operation
        if program.layout(args[0]) != program.layout(result):
            return operation
        return Operation(_IN_PLACE[func], args, kwargs, result)

    return replace(program, operations=tuple(starmap(overwrite, enumerate(program.operations))))


def _without_repeats(program: Program) -> Program:
    same: dict[Slot, Slot] = {}
    seen: dict[str, Operation] = {}

    def name(slot: Slot) -> Slot:
        return same.get(slot, slot)

    for func, args, kwargs, results in program.operations:
        args, kwargs = renamed((args, kwargs), name)
        if func.overloadpacket in _ZEROS:
            shape, dtype, device = program.layout(results)
            func, args, kwargs = aten.zeros.default, [shape], {"dtype": dtype, "device": device}
        passed = args[0] if func.overloadpacket in _PASSING else None
        if func is aten.where.self and args[1] == args[2]:
            passed = args[1]
        if passed is not None and program.layout(passed) == program.layout(results):
            same[results] = passed
        else:
            first = seen.setdefault(
                repr((func, args, kwargs)), Operation(func, args, kwargs, results)
            )
            same.update(zip(slots_in(results), slots_in(first.results), strict=True))
    program = replace(program, operations=tuple(seen.values()))
    return program.between(program.arguments, renamed(program.outputs, name))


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
        _, dtype, device = program.layout(result)
        for total, product in (args, args[::-1]) if factor == 1 else (args,):
            terms = [total, *products.get(product, [None])]
            if dtype.is_floating_point and all(
                isinstance(x, Slot) and program.layout(x)[1:] == (dtype, device) for x in terms
            ):
                options = {} if factor == 1 else {"value": factor}
                return Operation(aten.addcmul.default, terms, options, result)
        return operation

    program = replace(program, operations=tuple(map(fuse, program.operations)))
    return program.between(program.arguments, program.outputs)
