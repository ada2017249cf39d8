"""The three loops over a recorded step: values, their adjoint, and jets.

They take and give only flat groups of tensors, so all cells with the same programs share them.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ...compiler.kernel import Function, Group, Kernel
from ...core.backward import BackwardRule, StateGate, StepMixer
from ...core.trees import floats, tensors
from ..recording.step import RecordedStep
from .columns import Columns
from .step_functions import StepFunctions


class Inputs(NamedTuple):
    carry: Sequence[Tensor]
    """The state, the observation and whether each trajectory is alive."""
    memory: Sequence[Tensor]
    noise: Tensor
    policy: Sequence[Tensor]
    """The weights, and then the constants of the policy's program."""
    simulators: Sequence[Sequence[Tensor]]
    """The constants of each simulator's program."""
    observe: Sequence[Tensor]
    """The constants of the program that observes a state."""


class KeptSteps(NamedTuple):
    """Every tensor is [step, trajectory, ...]."""

    seen: Sequence[Tensor]
    """The observation, and whether the step counts."""
    memory: Sequence[Tensor]
    dist_params: Sequence[Tensor]
    outcome: Sequence[Tensor]
    """The sample and the reward."""


Kept = list[tuple[Group, ...]]
"""For each step: the state, and what the policy and the simulator saved for the adjoint."""


class Loops:
    def __init__(self, step: RecordedStep, compile: bool) -> None:
        self.compile = compile
        self.programs = [recording.program for recording in step.recordings]
        self.states = len(tensors(step.simulator.result[0].state))
        functions = [StepFunctions(step, simulator, compile) for simulator in self.programs[1:]]
        # A second simulator's program is for the last step alone, and would not repay compiling.
        pairs = list(zip(functions, (compile, False), strict=False))
        self.value = [Kernel(x.value, fused, carried=2) for x, fused in pairs]
        self.adjoint = [Kernel(x.adjoint, fused, carried=3) for x, fused in pairs]
        # The halves of `adjoint`, for rules that change the state's cotangent between them.
        self.policy_adjoint = [Kernel(x.policy_adjoint, False) for x in functions]
        self.simulator_adjoint = [Kernel(x.simulator_adjoint, False) for x in functions]
        self.observe_adjoint = Kernel(functions[0].observe_adjoint, False)
        self.jet = [Kernel(x.jet, fused, carried=6) for x, fused in pairs]

    def forward(self, inputs: Inputs, keep: bool) -> tuple[KeptSteps, Kept]:
        carry: Group = inputs.carry
        memory: Group = inputs.memory
        columns, kept = Columns(len(inputs.noise)), []
        for t, step in enumerate(_steps(self.value, inputs)):
            following, remembered, dist_params, outcome, *saved = step(
                carry, memory, [inputs.noise[t]]
            )
            columns.write(t, carry[self.states :], memory, dist_params, outcome)
            if keep:
                kept.append((carry[: self.states], *saved))
            carry, memory = following, remembered
        return KeptSteps(*columns.whole), kept

    def backward(
        self, inputs: Inputs, history: KeptSteps, kept: Kept, factors: Tensor, mix: StepMixer | None
    ) -> Group:
        """The cotangents of each step's `DistParams`, from the rewards' `factors`."""
        steps, columns = _steps(self.adjoint, inputs), Columns(len(kept))
        carry: Group = [None] * len(inputs.carry)
        memory: Group = [None] * len(inputs.memory)
        dist_params: Group = [None] * len(history.dist_params)
        for t in reversed(range(len(kept))):
            # Nothing comes back from beyond the last step, so its own values can stand there.
            after = min(t + 1, len(kept) - 1)
            later = [x[after] for x in (*history.seen[:-1], *history.memory)]
            here = [*kept[t][0], *(x[t] for x in (*history.seen, *history.dist_params))]
            carry, memory, dist_params = steps[t](
                carry,
                memory,
                dist_params,
                later,
                kept[after][1],
                here,
                kept[t][2],
                [inputs.noise[t], factors[t]],
            )
            if mix:
                dist_params = [x if x is None else mix(t, k, x) for k, x in enumerate(dist_params)]
            columns.write(t, dist_params)
        return columns.whole[0]

    def backward_by_rule(
        self,
        inputs: Inputs,
        history: KeptSteps,
        kept: Kept,
        factors: Tensor,
        mix: StepMixer | None,
        gate: StateGate,
    ) -> Group:
        """As `backward`, with `gate` applied to the whole cotangent of each state."""
        simulators = _steps(self.simulator_adjoint, inputs)
        policy = _steps(self.policy_adjoint, inputs)[0]
        observe, columns = self.observe_adjoint.bind(inputs.observe), Columns(len(kept))
        carry: Group = [None] * len(inputs.carry)
        memory: Group = [None] * len(inputs.memory)
        unseen = carry[self.states :]
        gated = [k for k, x in enumerate(inputs.carry[: self.states]) if floats(x)]
        for t in reversed(range(len(kept))):
            state, by_policy, by_simulator = kept[t]
            here = [*state, *(x[t] for x in (*history.seen, *history.dist_params))]
            carry, dist_params = simulators[t](
                carry, here, by_simulator, [inputs.noise[t], factors[t]]
            )
            if mix:
                dist_params = [x if x is None else mix(t, k, x) for k, x in enumerate(dist_params)]
            columns.write(t, dist_params)
            given = [x[t] for x in (*history.seen[:-1], *history.memory)]
            through, memory = policy(carry, memory, dist_params, given, by_policy)
            whole = [*observe(carry if gate.rule.detach_observation else through, state)[0]]
            for k, x in zip(gated, gate(t, [whole[k] for k in gated]), strict=True):
                whole[k] = x
            carry = [*whole, *unseen]
        return columns.whole[0]

    def closing(self, inputs: Inputs, kept: Kept, rule: BackwardRule) -> dict[int, Group]:
        """`rule.closing`, pulled back from the observations to the states' `floats`."""
        if not (rule.truncate and floats(rule.closing)):
            return {}
        observe = self.observe_adjoint.bind(inputs.observe)
        found: dict[int, Group] = {}
        for t in range(rule.truncate, len(kept), rule.truncate):
            given, state = iter(rule.closing_at(t)), kept[t][0]
            seen = [next(given) if floats(x) else None for x in inputs.carry[self.states :]]
            (whole,) = observe([*[None] * self.states, *seen], state)
            found[t] = [x for x, like in zip(whole, state, strict=True) if floats(like)]
        return found

    def jets(
        self, inputs: Inputs, direction: Sequence[Tensor], memory: Sequence[Group]
    ) -> tuple[KeptSteps, Group]:
        """Also the rewards' two derivatives, from the weights' first and the memory's two."""
        still = [None] * len(inputs.carry)
        jets: Sequence[Group] = [inputs.carry, still, still, inputs.memory, *memory]
        columns = Columns(len(inputs.noise))
        for t, step in enumerate(_steps(self.jet, inputs, direction)):
            *following, dist_params, outcome, rewards = step(*jets, [inputs.noise[t]])
            columns.write(t, jets[0][self.states :], jets[3], dist_params, outcome, rewards)
            jets = following
        return KeptSteps(*columns.whole[:-1]), columns.whole[-1]


def _steps(kernels: list[Kernel], inputs: Inputs, *more: Sequence[Tensor]) -> list[Function]:
    pairs = zip(kernels, inputs.simulators, strict=True)
    bound = [kernel.bind(inputs.policy, constants, *more) for kernel, constants in pairs]
    return [bound[0]] * (len(inputs.noise) - 1) + [bound[-1]]
