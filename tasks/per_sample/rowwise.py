"""A policy with no memory, recorded under `vmap` with one row for each example.

So no row can reach another, and any rows of a tape can be run together.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from ..compiler.kernel import Group
from ..compiler.program import Program
from ..compiler.recorder import record
from ..core.actor import Actor
from ..core.autograd import has_custom_backward, pull_back
from ..core.distributions import DistParams
from ..core.trajectories import Trajectories
from ..core.trees import refilled, tensors
from ..spec.errors import UnsupportedError
from .layers import LinearCalls


class Rowwise:
    def __init__(self, actor: Actor, trajectories: Trajectories, rows: int) -> None:
        inputs, recorder = trajectories.inputs, LinearCalls(actor)
        leaves = [x[:1, 0].expand(rows, *x.shape[2:]).contiguous() for x in tensors(inputs)]

        def row(own: list[Tensor]) -> DistParams:
            observation, memory, drawn = refilled(inputs, map(Tensor.clone, own))
            return actor.forward(observation, memory, 1, *drawn)[1]

        def function() -> list[Tensor]:
            copies = {name: p.expand(rows, *p.shape) for name, p in recorder.weights.items()}
            heads = recorder.run(row, copies, leaves)
            if has_custom_backward(heads):
                raise UnsupportedError("it has a hand-written backward")
            seen, outputs = [x.input for x in recorder.calls], [x.output for x in recorder.calls]
            return [*heads, *seen, *outputs, *copies.values()]

        program, constants = record(function, [*leaves, *recorder.weights.values()], user_code=True)
        if any(x is p for x in constants for p in actor.weights.values()):
            raise UnsupportedError("a parameter was reached through an alias")
        self.constants = [x.detach().clone() for x in constants]
        self.parts, self.layers = len(trajectories.heads), [call.layer for call in recorder.calls]
        self.program, self.bare = _without_unread_copies(program, actor)

    def replay(self, *groups: Any) -> list[Group]:
        """The heads, the layers' inputs, and each channel's cotangents: at the layers' outputs, and
        then in the `bare` parameters. It is the function of a `Kernel`."""
        rows, *cotangents, weights, constants = groups
        outputs = self.program.module(*rows, *(x.requires_grad_() for x in weights), *constants)
        edge = self.parts + len(self.layers)
        heads, seen, targets = outputs[: self.parts], outputs[self.parts : edge], outputs[edge:]
        if 2 * len(_entries(heads)) > len(cotangents):
            return [heads, seen, *(pull_back(heads, x, targets) for x in cotangents)]
        # With few actions, one pass for each of them serves all the channels.
        units = [pull_back([x], [x.new_ones(())], targets) for x in _entries(heads)]
        by_target = list(zip(*units, strict=True))
        return [heads, seen, *([_combined(_entries(c), x) for x in by_target] for c in cotangents)]


def _without_unread_copies(program: Program, actor: Actor) -> tuple[Program, list[str]]:
    """Also the names of the parameters that something other than a linear layer reads."""
    others, copies = program.outputs[: -len(actor.weights)], program.outputs[-len(actor.weights) :]
    operations = program.between(program.arguments, others).operations
    read = {x for operation in operations for x in operation.reads}
    bare = {name: x for name, x in zip(actor.weights, copies, strict=True) if x in read}
    if any(actor.weights[name].squeeze().ndim > 1 for name in bare):
        raise UnsupportedError("a matrix would need a gradient for every row")
    return program.between(program.arguments, [*others, *bare.values()]), list(bare)


def _entries(params: Sequence[Tensor]) -> list[Tensor]:
    return [x for part in params for x in part.reshape(len(part), -1).unbind(1)]


def _combined(factors: Sequence[Tensor], units: Group) -> Tensor | None:
    pairs = zip(factors, units, strict=True)
    terms = [x * factor.view(-1, *[1] * (x.ndim - 1)) for factor, x in pairs if x is not None]
    return reduce(torch.add, terms) if terms else None
