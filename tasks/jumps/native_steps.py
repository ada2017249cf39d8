"""A long recorded step as native code that also gives what its switches compare.

The search runs a step about a hundred times, which takes seconds for a robot unless it is compiled.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from cachetools import LRUCache
from torch import Tensor

from ..backends.recording.step import Recording
from ..compiler.native.function import Function
from ..compiler.native.probe import KernelProbe
from ..compiler.program import Operation, Program, Slot, TensorType, aten, renamed
from ..core.declining import Attempt
from ..core.torch_private import TO_COPY
from .switches import can_switch

Outcome = tuple[list[Operation], Sequence[Tensor]]
"""The switches, with tensors for arguments, and the recording's outputs."""

Layouts = dict[Slot, TensorType]

_DETACH = aten.detach.default
_ROUNDING = aten.floor.default, aten.ceil.default, aten.round.default, aten.trunc.default
FUNCTIONS = LRUCache[Hashable, Function](16)
STEPS = WeakKeyDictionary[Recording, "SwitchingStep | None"]()


def switching_step(recording: Recording, inputs: Sequence[Tensor]) -> "SwitchingStep | None":
    """None if native code cannot run it. `inputs` are one step's, without the constants."""
    if recording not in STEPS:
        STEPS[recording] = None
        with Attempt():
            STEPS[recording] = SwitchingStep(recording, inputs)
    return STEPS[recording]


class SwitchingStep:
    def __init__(self, recording: Recording, inputs: Sequence[Tensor]) -> None:
        self.switches: list[Operation] = []
        """Each reads only outputs and constants of `program`."""
        self.constants, self.count = recording.constants, len(recording.program.outputs)
        self.program = self._showing_switches(recording.program, len(inputs))
        rows, real = len(inputs[-1]), inputs[-1].dtype
        function = FUNCTIONS.get(key := (self.program.key, real))
        if function is None or not function.fits(self.constants):
            function = Function(self.program, rows, 0, self.constants, real)
        self.probe = KernelProbe(function, inputs, (), self.constants)
        self.probe.verify_values()
        FUNCTIONS[key] = function

    def run(self, inputs: Sequence[Tensor]) -> Outcome:
        program, outputs = self.program, _Call.apply(self, *inputs)  # type: ignore[no-untyped-call]
        values = dict(zip(program.arguments[len(inputs) :], self.constants, strict=True))
        values |= zip(program.outputs, outputs, strict=True)  # type: ignore[arg-type]
        switches = [replace(x, args=renamed(x.args, values.__getitem__)) for x in self.switches]
        return switches, outputs[: self.count]

    def _showing_switches(self, program: Program, inputs: int) -> Program:
        constants = dict(zip(program.arguments[inputs:], self.constants, strict=True))
        layouts, operations, whole = dict(program.layouts), list[Operation](), set[Slot]()
        alike = defaultdict[object, list[Operation]](list)

        def copied(x: Slot) -> Slot:
            """A later operation may write into it."""
            if x in constants:
                return x
            layouts[name := Slot(f"copy {len(operations)}")] = layouts[x]
            operations.append(Operation(aten.clone.default, [x], {}, name))
            return name

        def stacked(calls: Sequence[Operation], k: int) -> Any:
            """Argument k of all the calls, along dimension 1."""
            x = calls[0].args[k]
            if len(calls) == 1 or not isinstance(x, Slot) or x in constants:
                return x
            (rows, *rest), dtype, device = layouts[x]
            name = Slot(f"stack {len(operations)}")
            layouts[name] = TensorType(torch.Size([rows, len(calls), *rest]), dtype, device)
            operations.append(
                Operation(aten.stack.default, [[y.args[k] for y in calls], 1], {}, name)
            )
            return name

        for step in program.operations:
            # Such as `x.floor().long()`, which only follows the switch before it.
            follows = step.func is TO_COPY.default and step.args[0] in whole
            if can_switch(step.func, step.kwargs) and not follows:
                call = replace(step, args=renamed(step.args, copied))
                alike[_kind(step, layouts, constants)].append(call)
            if step.func in _ROUNDING and not program.mutates:
                whole.add(step.results)
            # A comparison of a detached value jumps all the same.
            operations.append(
                replace(step, func=aten.alias.default) if step.func is _DETACH else step
            )
        for calls in alike.values():
            args = [stacked(calls, k) for k in range(len(calls[0].args))]
            self.switches.append(replace(calls[0], args=args))
        shown = dict.fromkeys(x for step in self.switches for x in step.reads if x not in constants)
        return Program(program.arguments, (*operations,), (*program.outputs, *shown), layouts)


def _kind(step: Operation, layouts: Layouts, constants: Mapping[Slot, Tensor]) -> object:
    """Equal for elementwise switches that one call can serve, such as those of the substeps."""
    shapes = {layouts[x].shape for x in step.reads if x not in constants}
    scalars = all(constants[x].ndim == 0 for x in step.reads if x in constants)
    if (
        shapes != {layouts[step.makes[0]].shape}
        or not scalars
        or not all(shapes)
        or "arg" in step.func.__name__
    ):
        return id(step)
    args = renamed(
        step.args, lambda x: (layouts[x], constants[x].item() if x in constants else None)
    )
    return step.func, step.source, repr((args, step.kwargs))


class _Call(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: SwitchingStep, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.probe = copy(step.probe)
        ctx.probe.inputs = inputs
        ctx.set_materialize_grads(False)
        return tuple(ctx.probe.values())

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        found = zip(ctx.probe.adjoint(cotangents), ctx.needs_input_grad[1:], strict=True)
        return None, *(x if needed else None for x, needed in found)
