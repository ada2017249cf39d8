"""One draw's rollout by a recorded step, which stands in for the user's code."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..fallback import UnsupportedError
from ..rollouts.families import Head
from ..rollouts.randomness import Draw
from ..rollouts.step import Moment
from ..rollouts.tape import Mix, Tape
from ..rollouts.trees import Tree, refilled, tensors
from ..taylor.mode import Taylor, moving
from ..taylor.rules import jet_of
from .capture import captured
from .kernel import Group
from .loops import Inputs, Loops, Outputs
from .recent import Recent
from .step import RecordedStep

if TYPE_CHECKING:
    from ..rollouts.simulation import Simulation


LOOPS = Recent[Loops](32)


class Scan:
    def __init__(
        self, simulation: "Simulation", draw: Draw, compile: bool, earlier: RecordedStep | None
    ) -> None:
        if simulation.world.fixed_size:
            raise UnsupportedError("the environment is stateful")
        self.simulation, self.actor, self.compile = simulation, simulation.actor, compile
        self.start = simulation.start(draw)
        self.step = RecordedStep(simulation.stepper, self.start, earlier)
        self.loops = LOOPS.get((self.step.key, compile), lambda: Loops(self.step, compile))
        for recording, program in zip(self.step.recordings, self.loops.programs, strict=True):
            recording.require_replay(program)

    @property
    def failure(self) -> str:
        return self.loops.failure

    def roll(self, noisy: bool, backward: bool) -> "Scanned":
        now, memory = self.start.begin(self.actor)
        inputs = self._inputs(now, memory)
        if not noisy:
            inputs = inputs._replace(noise=torch.zeros_like(inputs.noise))
        outputs, gradients = self._run(self.loops.values, inputs, backward)
        return Scanned(self._tape(outputs, now, memory), self.loops, inputs, gradients)

    def differentiate(self, direction: Sequence[Tensor]) -> tuple["Scanned", Group]:
        """Also each loss's first and second derivative along the direction."""
        weights = list(self.actor.weights.values())
        with moving(weights, [(part, None) for part in direction]), Taylor():
            now, memory = self.start.begin(self.actor)
            moved = [[jet_of(x)[order] for x in tensors(memory)] for order in range(2)]
        inputs = self._inputs(now, memory)
        outputs, derivatives = self._run(self.loops.jets, inputs, direction, moved)
        return Scanned(self._tape(outputs, now, memory), self.loops, inputs), derivatives

    @torch.no_grad()
    def _run(self, loop: Callable[..., Any], *arguments: Any) -> Any:
        return captured(loop, *arguments) if self.compile else loop(*arguments)

    def _inputs(self, now: Moment, memory: Tree) -> Inputs:
        step, weights = self.step, self.actor.weights.values()
        return Inputs(
            [x.detach() for x in tensors(now)],
            [x.detach() for x in tensors(memory)],
            self.start.noise,
            self.simulation.weights,
            [*map(Tensor.detach, weights), *step.policy.constants],
            step.simulator.constants,
            step.last.constants,
        )

    def _tape(self, outputs: Outputs, now: Moment, memory: Tree) -> Tape:
        self.simulation.steps_taken += outputs.alive.numel()
        return Tape(
            self.step.family,
            refilled(now.observation, outputs.observations),
            refilled(memory, outputs.memories),
            tuple(outputs.heads),
            outputs.samples,
            self.start.noise.transpose(0, 1),
            outputs.alive,
            outputs.costs,
            any(x.requires_grad for x in tensors(memory)),
        )


@dataclass(frozen=True)
class Scanned:
    """A `Rollout` that has no graph. Another backward pass runs the steps again."""

    recorded: Tape
    loops: Loops
    inputs: Inputs
    gradients: Group = ()
    custom_backward = False

    @property
    def costs(self) -> Tensor:
        return self.recorded.costs

    @property
    def loss(self) -> Tensor:
        return self.recorded.loss

    def tape(self) -> Tape:
        return self.recorded

    @torch.no_grad()
    def head_gradients(self, *, keep_graph: bool = False, mix: Mix | None = None) -> Head | None:
        found = self.gradients
        if mix or not found:
            found = self.loops.values(self.inputs, True, mix)[1]
        if all(x is None for x in found):
            return None
        pairs = zip(found, self.recorded.heads, strict=True)
        return tuple(torch.zeros_like(head) if x is None else x for x, head in pairs)
