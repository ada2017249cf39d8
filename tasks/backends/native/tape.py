"""What a native rollout keeps of every step."""

from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from ...compiler.native.function import Function, flat
from ...compiler.native.kernel import records
from ...compiler.native.probe import KernelProbe
from ...compiler.program import TensorType
from ...core.step import Carry, Start
from ...core.trees import Tree, tensors
from .ports import Ports, by_trajectory, history, history_from
from .step import NativeStep, Piece

# The bytes that a block may keep of its policy, and of its simulator. More are computed again.
MOST_ACTIVATIONS = 2**25


class Tape:
    """Histories, as `ports` describes them. The forward pass fills them."""

    def __init__(
        self, step: NativeStep, start: Start, carry: Carry, memory: Tree, weights: list[Tensor]
    ) -> None:
        self.step, self.rows, self.steps = step, step.rows, len(start.noise)
        self.weights = [x.detach() for x in weights]
        self.flat_weights = flat(self.weights)
        self.noise = step.target.in_lanes(start.noise.mT)
        self.carry, self.memory = (
            [history_from(x, self.rows, self.steps, step.target) for x in tensors(tree)]
            for tree in (carry, memory)
        )
        made = step.policy.function.output_types[: step.parts]
        made += step.simulators[0].function.output_types[-2:]
        *self.dist_params, self.sample, self.reward = (
            history(x, self.steps, step.target) for x in made
        )
        self.policy_inputs = [*self.carry[step.seen], *self.memory]
        self.simulator_inputs = [*self.carry, *self.dist_params, self.noise]
        self.activations: Ports = {}
        """The policy's, if they are kept."""
        self.substeps: list[Ports] = [{} for _ in step.simulators]
        """Each simulator's activations, if they are kept. A last step's own never are."""
        self.goes_back = False
        self._probes: dict[Function, KernelProbe] = {}
        """Those whose replay waits to verify the adjoint too."""

    def keep_activations(self) -> None:
        """Call it before the forward pass, if a backward pass will follow."""
        self.goes_back = True
        self.activations = self._room_for(self.step.policy)
        self.substeps[0] = self._room_for(self.step.simulators[0])

    def _room_for(self, piece: Piece) -> Ports:
        nodes, target = piece.function.activations, self.step.target
        width, size = self.reward.shape[2], sum(x.size * x.dtype.itemsize for x in nodes if x.args)
        fits = nodes and self.steps * width * size <= MOST_ACTIVATIONS
        return records(nodes, target.real, width // target.lanes, self.steps) if fits else {}

    @cached_property
    def alive(self) -> Tensor:
        """[trajectory, step]"""
        return self.carry[-1][:-1, 0, : self.rows].T

    def by_trajectory(self, arrays: Sequence[Tensor], types: Sequence[TensorType]) -> list[Tensor]:
        pairs = zip(arrays, types, strict=False)
        return [by_trajectory(x, like, self.rows, self.steps) for x, like in pairs]

    def verify(self, job: str, check: Callable[[KernelProbe], None]) -> None:
        """Hold the kernels for this job to the recording, if that has not been done."""
        self.verify_piece(job, check, self.step.policy, self.policy_inputs, self.weights)
        for piece in self.step.simulators:
            self.verify_piece(job, check, piece, self.simulator_inputs)

    def verify_piece(
        self,
        job: str,
        check: Callable[[KernelProbe], None],
        piece: Piece,
        inputs: Sequence[Tensor],
        weights: Sequence[Tensor] = (),
    ) -> None:
        def on_this_tape() -> None:
            function = piece.function
            examples = list(map(self._example, inputs, function.input_types))
            with_graph = job == "adjoint" or self.goes_back
            fresh = KernelProbe(function, examples, weights, piece.constants, with_graph)
            check(probe := self._probes.pop(function, fresh))
            if self.goes_back and job == "values":
                self._probes[function] = probe

        piece.compiled.require(job, on_this_tape)

    def _example(self, x: Tensor, like: TensorType) -> Tensor:
        """A batch to which each trajectory lends a different step."""
        rows = torch.arange(self.rows, device=x.device)
        steps = rows * max(self.steps // self.rows, 1) % self.steps
        picked = x[steps, :, rows] if like.shape[:1] == (self.rows,) else x[0, :, 0]
        return picked.reshape(like.shape).clone(memory_format=torch.contiguous_format)
