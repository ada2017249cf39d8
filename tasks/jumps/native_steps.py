"""A long recorded step as native code that also gives what its switches compare.

The search runs a step about a hundred times, which takes seconds for a robot unless it is compiled.
"""

from collections.abc import Hashable, Iterator, Sequence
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
from ..compiler.program import Operation, Program, Slot, aten, renamed
from ..core.declining import Attempt
from .switches import can_switch

Outcome = tuple[list[Operation], Sequence[Tensor]]
"""The switches, with tensors for arguments, and the recording's outputs."""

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
        constants, layouts, shown = set(program.arguments[inputs:]), dict(program.layouts), []

        def operations() -> Iterator[Operation]:
            for step in program.operations:
                if can_switch(step.func, step.kwargs):
                    # Copies, since a later operation may write into them.
                    copies = {x: Slot(f"{step.makes[0]}_{x}") for x in {*step.reads} - constants}
                    for x in sorted(copies, key=step.reads.index):
                        layouts[copies[x]] = layouts[x]
                        shown.append(copies[x])
                        yield Operation(aten.clone.default, [x], {}, copies[x])
                    args = renamed(step.args, lambda x, copies=copies: copies.get(x, x))  # type: ignore[misc]
                    self.switches.append(replace(step, args=args))
                # A comparison of a detached value jumps all the same.
                yield replace(step, func=aten.alias.default) if step.func is _DETACH else step

        return Program(program.arguments, (*operations(),), (*program.outputs, *shown), layouts)


_DETACH = aten.detach.default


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
