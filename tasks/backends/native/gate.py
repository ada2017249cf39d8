"""The stages that apply a rule to the state's cotangent, as `StateGate` defines it.

The rule's numbers are inputs, so one kernel serves all rules.
"""

import math
from functools import lru_cache, reduce

import torch
from torch import Tensor

from ...compiler.native.contraction import by_step
from ...compiler.native.graph import Node, apply, literal, load, spread, total, where
from ...compiler.native.kernel import NativeKernel, Target, run
from ...compiler.native.probe import KernelProbe
from ...core.backward import BackwardRule
from ...core.trees import floats
from .ports import Ports, flags, named
from .tape import Tape

Entries = tuple[tuple[int, torch.dtype, int], ...]
"""The position in the carry, the type and the size of some tensors."""


class NativeGate:
    """`cotangents` and `present` are the ports of the carry, which the stages rewrite."""

    def __init__(
        self, tape: Tape, rule: BackwardRule, cotangents: list[Tensor], present: list[Tensor]
    ) -> None:
        step, width = tape.step, tape.reward.shape[2]
        self.tape, self.histories = tape, tape.carry[: step.states]
        self.observe = step.observe
        tape.verify_piece("adjoint", KernelProbe.verify_adjoint, self.observe, self.histories)
        whole = named("", self.histories)
        for prefix, carry in ("g", cotangents), ("h", present):
            whole |= named(prefix, carry[: step.states], carry[step.seen])

        self.recorded = list(map(torch.zeros_like, self.histories)) if rule.record_norms else []
        ports = named("g", cotangents) | named("h", present) | named("recorded_", self.recorded)
        ports["alive"], ports["cuts"] = tape.carry[-1], torch.zeros_like(tape.carry[-1])
        if rule.truncate is not None:
            ports["cuts"][:: rule.truncate] = True
        clip = math.inf if rule.state_clip is None else rule.state_clip
        for name, number in ("decay", rule.decay), ("clip", clip):
            ports[name] = tape.reward.new_full((1, width), number, dtype=torch.float64)

        types = step.simulators[0].function.input_types
        entries = [
            (k, x.dtype, x.shape[1])
            for k, x in enumerate(tape.carry)
            if x.is_floating_point() and x.shape[1] and types[k].shape[:1] == (tape.rows,)
        ]
        states = tuple(x for x in entries if x[0] < step.states)
        kernel = _kernel(states, tuple(entries[len(states) :]), step.target)
        gate = kernel.bind(ports | self._closing(rule))
        self.stages = [self.observe.stage("adjoint", whole), gate]

    def states(self) -> list[Tensor]:
        return self.tape.by_trajectory(self.recorded, self.observe.function.input_types)

    def _closing(self, rule: BackwardRule) -> Ports:
        """`rule.closing`, pulled back from the observations to the states."""
        tape, step = self.tape, self.tape.step
        if not (rule.truncate and floats(rule.closing)):
            zeros = [x.new_zeros(x.shape[1:]) for x in self.histories]
            return named("closing_g", zeros) | named("closing_h", flags(self.histories))
        closing, seen = iter(floats(rule.closing)), tape.carry[step.seen]
        given = list(map(torch.zeros_like, seen))
        for x in filter(Tensor.is_floating_point, given):
            part = next(closing)
            x[:-1, :, : len(part)] = by_step(part, step.target)[..., : len(part)]
        found = list(map(torch.zeros_like, self.histories))
        present = [torch.zeros_like(tape.carry[-1]) for _ in found]
        ports = named("", self.histories) | named("g", found, given)
        ports |= named("h", present, [~x for x in flags(seen)])
        cuts = range(rule.truncate, tape.steps, rule.truncate)
        run([self.observe.stage("adjoint", ports)], cuts, tape.rows)
        return named("closing_g", found) | named("closing_h", present)


@lru_cache(maxsize=64)
def _kernel(states: Entries, observations: Entries, target: Target) -> NativeKernel:
    alive, cuts = load("alive", torch.bool), load("cuts", torch.bool)
    decay, clip = load("decay", torch.float64), load("clip", torch.float64)
    cotangents = {k: load(f"gx{k}", dtype, size) for k, dtype, size in states}
    doubles = [x.to(torch.float64) for x in cotangents.values()]
    squares = reduce(Node.__add__, [total(x * x) for x in doubles], literal(0, torch.float64))
    clipped = apply("minimum", decay, clip / apply("sqrt", squares))
    factor = where(clip < math.inf, clipped, decay)

    stores = {}
    for k, x in cotangents.items():
        changed = where(cuts, load(f"closing_gx{k}", x.dtype, x.size), x * factor.to(x.dtype))
        # What comes from an ended episode is its terminal value's, and passes unchanged.
        stores[f"gx{k}"], stores[f"recorded_x{k}"] = where(alive, changed, x), where(alive, x, 0)
        stores[f"hx{k}"] = load(f"hx{k}", torch.bool) | (cuts & load(f"closing_hx{k}", torch.bool))
    # The observation's cotangent has become a part of the state's.
    for k, dtype, size in observations:
        stores[f"gx{k}"] = spread(literal(0, dtype), size)
        stores[f"hx{k}"] = literal(False, torch.bool)
    return NativeKernel(stores, target)
