"""A native step's backward pass, under any `BackwardRule`."""

from array import array

import torch
from torch import Tensor

from ...compiler.native.contraction import by_step
from ...compiler.native.graph import WEIGHTS
from ...compiler.native.kernel import Stage, run, run_in_c
from ...compiler.native.probe import KernelProbe
from ...compiler.native.toolchain import hand_written
from ...core.backward import Adjoint, BackwardRule, StepMixer
from ...core.trees import Tree, refilled
from .gate import NativeGate
from .ports import carried, flags, named
from .tape import Tape


def backward(tape: Tape, rule: BackwardRule, cost_weights: Tensor, state: Tree) -> Adjoint:
    """`state` gives `Adjoint.states` its form."""
    step, steps = tape.step, tape.steps
    tape.verify("adjoint", KernelProbe.verify_adjoint)
    factors = torch.where(tape.carry[-1][:-1], cost_weights.to(tape.reward)[:, None, None], 0.0)
    found = list(map(torch.zeros_like, tape.dist_params))
    reached = [torch.zeros_like(factors, dtype=torch.bool) for _ in found]
    always = torch.ones_like(reached[0][0])
    cotangents, present = carried(tape.carry), flags(tape.carry)

    policy = named("", tape.policy_inputs) | {WEIGHTS: tape.flat_weights}
    simulator = named("", tape.simulator_inputs)
    for prefix, make, carry, parts, reward in (
        ("g", carried, cotangents, found, factors),
        ("h", flags, present, reached, always),
    ):
        memory = make(tape.memory)
        seen = make(tape.carry[step.seen]) if rule.detach_observation else carry[step.seen]
        policy |= named(prefix, seen + memory, parts + memory)
        simulator |= named(prefix, carry + parts, [*carry, None, reward])
    pairs = zip(step.simulators, tape.substeps, strict=True)
    simulators = [x.stage("adjoint", simulator | kept) for x, kept in pairs]
    gate = NativeGate(tape, rule, cotangents, present) if rule.acts_on_state else None
    rest = [step.policy.stage("adjoint", policy | tape.activations)]
    rest += gate.stages if gate else ()

    alphas = None
    if rule.mix:
        mixed = _mixed_by_steps if step.target.on_gpu else _mixed
        alphas = mixed(tape, rule, [simulators[0], simulators[-1], *rest], found, reached)
    else:
        run([simulators[-1], *rest], range(steps - 1, steps), tape.rows)
        run([simulators[0], *rest], range(steps - 2, -1, -1), tape.rows)
    parts = tape.by_trajectory(found, step.policy.function.output_types)
    return Adjoint(
        tuple(parts) if rule.mix or any(x.any() for x in reached) else None,
        alphas,
        states=refilled(state, gate.states()) if gate and rule.record_norms else (),
    )


def _mixed_by_steps(
    tape: Tape, rule: BackwardRule, stages: list[Stage], found: list[Tensor], reached: list[Tensor]
) -> Tensor:
    """Run the pass with the rule's `mix`, and give each step's weight on pathwise."""
    mixer, (simulator, last, *rest) = StepMixer(rule, tape.rows), stages
    parts = tape.by_trajectory(found, tape.step.policy.function.output_types)
    for t in reversed(range(tape.steps)):
        run([last if t == tape.steps - 1 else simulator], range(t, t + 1), tape.rows)
        for k, x in enumerate(parts):
            x[:, t] = mixer(t, k, x[:, t])
        run(rest, range(t, t + 1), tape.rows)
    # Where the loss never reaches a part, autograd would not have called the mixer.
    for x, present in zip(found, reached, strict=True):
        x.masked_fill_(~present, 0)
    return mixer.alphas.where(reached[0][:, 0, :1], 1.0)


def _mixed(
    tape: Tape, rule: BackwardRule, stages: list[Stage], found: list[Tensor], reached: list[Tensor]
) -> Tensor:
    """Run the pass with the rule's `mix`, and give each step's weight on pathwise."""
    real, count = tape.step.real, len(rule.mix[0])
    others, parts = list(map(torch.zeros_like, found)), array("q")
    for x, pathwise, other, present in zip(rule.mix, found, others, reached, strict=True):
        other[..., :count] = by_step(x, tape.step.target)[..., :count]
        parts.extend([pathwise.data_ptr(), other.data_ptr(), present.data_ptr(), other.shape[1]])
    alphas = torch.ones(tape.steps, dtype=torch.float64)
    run_in_c(
        hand_written(__package__, "mix.c", real).mixed_pass,
        *(stages, len(stages), parts, len(found)),
        *(tape.steps, tape.reward.shape[2], count, alphas),
    )
    return alphas
