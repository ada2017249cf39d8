"""Rollouts by generated C or CUDA, which stands in for a recorded step."""

from collections.abc import Sequence
from functools import partial
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ...compiler.jet_rules import jet_of
from ...compiler.jets import Taylor, moving
from ...compiler.native.cuda import bindings
from ...core.actor import Actor
from ...core.backend import Derivatives
from ...core.backward import BackwardRule
from ...core.precision import Precision
from ...core.step import Start
from ...core.trees import tensors
from ...spec.errors import UnsupportedError
from ..recording.recorder import Recorder
from ..recording.step import RecordedStep
from ..recording.verify import SimulatorCall
from .rollout import NativeRollout
from .stand_in import KernelCall
from .step import NativeStep

STEPS = WeakKeyDictionary[RecordedStep, NativeStep]()


class NativeBackend:
    name = "native"

    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.problem = recorder, recorder.problem

    def rollout(self, start: Start, rule: BackwardRule | None) -> NativeRollout:
        step = self._step(start)
        rollout = NativeRollout(self.problem, start, step, *start.begin(self.problem.actor))
        # Microbatches are there to save memory.
        if rule is not None and start.key == start.key.whole:
            rollout.tape.keep_activations()
        rollout.simulate()
        return rollout

    def jet(self, start: Start, direction: Sequence[Tensor]) -> Derivatives:
        step, actor = self._step(start), self.problem.actor
        if actor.recurrent:
            jets = [(part, None) for part in direction]
            with moving(list(actor.weights.values()), jets), Taylor():
                carry, memory = start.begin(actor)
        else:
            carry, memory = start.begin(actor)
        moved = [[jet_of(x)[order] for x in tensors(memory)] for order in range(2)]
        rollout = NativeRollout(self.problem, start, step, carry, memory)
        slope, curvature = rollout.differentiate(direction, moved)
        return Derivatives(slope, curvature, rollout)

    def precision(self, start: Start) -> tuple[Precision, None]:
        return self.recorder.step(start).precision, None

    def _step(self, start: Start) -> NativeStep:
        _require_device(actor := self.problem.actor)
        return _translated(self.recorder.step(start), actor)


def kernel_calls(step: RecordedStep, actor: Actor) -> list[SimulatorCall]:
    """What can stand in for the step's simulators while they are verified."""
    _require_device(actor)
    return [partial(KernelCall.apply, x) for x in _translated(step, actor).simulators]


def _require_device(actor: Actor) -> None:
    if actor.device.type == "cuda" and not torch.version.hip:
        bindings()
    elif {actor.device.type, torch.get_default_device().type} != {"cpu"}:
        raise UnsupportedError("it runs only on a CPU or an NVIDIA GPU")


def _translated(step: RecordedStep, actor: Actor) -> NativeStep:
    if step not in STEPS:
        STEPS[step] = NativeStep(step, len(actor.weights), actor.dtype)
    return STEPS[step]
