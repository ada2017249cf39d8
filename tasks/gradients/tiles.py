"""The replay of a policy with no memory, as one kernel on a fixed number of rows.

It is recorded under `vmap` with a row for each example, so no row can reach another. The horizon
only decides how rows are grouped afterwards, and never causes a new recording.
"""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from ..fallback import UnsupportedError
from ..kernels.kernel import Group, Kernel
from ..kernels.program import Program
from ..kernels.recent import Recent
from ..kernels.recorder import record
from ..rollouts.actor import Actor
from ..rollouts.families import Head
from ..rollouts.graphs import has_custom_backward, pull_back
from ..rollouts.tape import Tape
from ..rollouts.trees import refilled, tensors
from .layers import Recorder, Sums, contract

KERNELS = Recent[Kernel](32)


class Tiles:
    def __init__(self, actor: Actor, tape: Tape, rows: int, channels: int, compile: bool) -> None:
        self.rows, inputs = rows, (tape.observations, tape.memories)
        leaves = [x[:1, 0].expand(rows, *x.shape[2:]).contiguous() for x in tensors(inputs)]
        recorder = Recorder(actor)

        def row(own: list[Tensor]) -> Head:
            observation, memory = refilled(inputs, map(Tensor.clone, own))
            return actor.forward(observation, memory, 1)[1]

        def function() -> list[Tensor]:
            copies = {name: p.expand(rows, *p.shape) for name, p in recorder.weights.items()}
            heads = recorder.run(row, copies, leaves)
            if has_custom_backward(heads):
                raise UnsupportedError("it has a hand-written backward")
            layers = [x for call in recorder.calls for x in (call.input, call.output)]
            return [*heads, *layers[::2], *layers[1::2], *copies.values()]

        weights = list(recorder.weights.values())
        program, constants = record(function, leaves + weights, user_code=True)
        if any(x is p for x in constants for p in actor.weights.values()):
            raise UnsupportedError("a parameter was reached through an alias")
        self.layers = [call.layer for call in recorder.calls]
        program, self.bare = _without_unread_copies(program, actor)

        replay = partial(_replay, program, len(weights), len(tape.heads), len(self.layers))
        self.kernel = KERNELS.get((program.key, channels, compile), lambda: Kernel(replay, compile))
        fixed = ([x.detach() for x in group] for group in (weights, constants))
        self.run = self.kernel.bind(*fixed)

    @torch.no_grad()
    def gradients(self, tape: Tape, cotangents: Sequence[Head], out: dict[str, Tensor]) -> Head:
        """Fill each parameter's [channel, trajectory, entry], and give the replayed heads."""
        groups = [tensors((tape.observations, tape.memories)), *cotangents]
        steps = min(tape.alive.shape[1], self.rows)
        heads = tuple(map(torch.empty_like, tape.heads))
        for first in range(0, len(tape), self.rows // steps):
            some = slice(first, first + self.rows // steps)
            sums = [
                Sums({name: x[k, some] for name, x in out.items()}) for k in range(len(cotangents))
            ]
            for step in range(0, tape.alive.shape[1], steps):
                tile = some, slice(step, step + steps)
                replayed = self._add([[x[tile] for x in group] for group in groups], sums)
                for head, part in zip(heads, replayed, strict=True):
                    head[tile] = part
            for channel in sums:
                channel.close()
        return heads

    def _add(self, groups: list[list[Tensor]], sums: list[Sums]) -> list[Tensor]:
        count, steps = groups[1][0].shape[:2]

        def by_trajectory(x: Any) -> Any:
            return x if x is None else x[: count * steps].unflatten(0, (count, steps))

        outputs = self.run(*([_padded(x.flatten(0, 1), self.rows) for x in g] for g in groups))
        heads, inputs, *channels = ([by_trajectory(x) for x in group] for group in outputs)
        for found, total in zip(channels, sums, strict=True):
            contract(self.layers, inputs, found[: len(inputs)], total)
            for name, gradient in zip(self.bare, found[len(inputs) :], strict=True):
                if gradient is not None:
                    total.add(name, gradient.sum(1))
        return heads


def _without_unread_copies(program: Program, actor: Actor) -> tuple[Program, list[str]]:
    """Also the names of the parameters that something other than a linear layer reads."""
    others, copies = program.outputs[: -len(actor.weights)], program.outputs[-len(actor.weights) :]
    operations = program.between(program.arguments, others).operations
    read = {x for operation in operations for x in operation.reads}
    bare = {name: x for name, x in zip(actor.weights, copies, strict=True) if x in read}
    if any(actor.weights[name].squeeze().ndim > 1 for name in bare):
        raise UnsupportedError("a matrix would need a gradient for every row")
    return program.between(program.arguments, [*others, *bare.values()]), list(bare)


def _replay(program: Program, trained: int, parts: int, layers: int, *groups: Any) -> list[Group]:
    """The heads, the layers' inputs, and each channel's cotangents at their outputs."""
    rows, *cotangents, weights, constants = groups
    outputs = program.module(*rows, *(x.requires_grad_() for x in weights), *constants)
    heads, inputs, targets = outputs[:parts], outputs[parts:][:layers], outputs[parts + layers :]
    if 2 * len(_entries(heads)) > len(cotangents):
        return [heads, inputs, *(pull_back(heads, x, targets) for x in cotangents)]

    # With few actions, one pass for each of them serves all the channels.
    units = [pull_back([x], [x.new_ones(())], targets) for x in _entries(heads)]

    def combined(factors: Sequence[Tensor], found: Group) -> Tensor | None:
        pairs = zip(factors, found, strict=True)
        terms = [x * c.view(-1, *[1] * (x.ndim - 1)) for c, x in pairs if x is not None]
        return reduce(torch.add, terms) if terms else None

    by_target = list(zip(*units, strict=True))
    return [heads, inputs, *([combined(_entries(c), x) for x in by_target] for c in cotangents)]


def _entries(head: Sequence[Tensor]) -> list[Tensor]:
    return [x for part in head for x in part.reshape(len(part), -1).unbind(1)]


def _padded(x: Tensor, rows: int) -> Tensor:
    """With copies of the first row, which the policy is sure to accept."""
    return x if len(x) == rows else torch.cat([x, x[:1].expand(rows - len(x), *x.shape[1:])])
