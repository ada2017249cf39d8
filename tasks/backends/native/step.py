"""A recorded step's programs as compiled functions, and what each of their ports is."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from cachetools import LRUCache
from torch import Tensor

from ...compiler.native.contraction import Contraction
from ...compiler.native.function import Function
from ...compiler.native.kernel import NativeKernel, Stage
from ...compiler.program import collector_paused
from ...core.declining import Attempt
from ...core.notices import announced
from ...core.trees import tensors
from ...spec.errors import FailedError, UnsupportedError
from ..recording.step import RecordedStep, Recording

REALS = (torch.float32, torch.float64)


@dataclass
class Compiled:
    """One program. All steps with that program share it, whatever their constants are."""

    function: Function
    contraction: Contraction | None = None
    verdicts: dict[str, Attempt] = field(default_factory=dict)

    def require(self, job: str, check: Callable[[], None]) -> None:
        """The first use of each kernel compiles and verifies it. A refusal stands from then on."""
        if job not in self.verdicts:
            work = f"compiling and verifying a kernel ({job})"
            with Attempt() as attempt, announced(work), collector_paused():
                check()
            self.verdicts[job] = attempt
        if (verdict := self.verdicts[job]).failure:
            raise (FailedError if verdict.unexpected else UnsupportedError)(verdict.failure)


COMPILED = LRUCache[Hashable, Compiled | str](64)
"""Or the reason why the program has no native form."""


@dataclass(frozen=True)
class Piece:
    """A part of a step, with the constants that it was recorded with."""

    compiled: Compiled
    constants: Sequence[Tensor]
    tables: dict[str, Tensor]

    @property
    def function(self) -> Function:
        return self.compiled.function

    def stage(self, job: str, ports: dict[str, Tensor]) -> Stage:
        """`job` is "values", "adjoint" or "jet"."""
        if job == "adjoint":
            return self.function.adjoint_stage(ports | self.tables)
        kernel: NativeKernel = getattr(self.function, job)
        return kernel.bind(ports | self.tables)


class NativeStep:
    """A carry's tensors are the `states`, then those that are `seen`, and last `alive`."""

    def __init__(self, step: RecordedStep, weights: int, real: torch.dtype) -> None:
        carry, dist_params = step.simulator.result[0], step.policy.result[0]
        self.real, self.rows, self.distribution = real, len(carry.alive), step.distribution
        self.states, self.carried = len(tensors(carry.state)), len(tensors(carry))
        self.seen, self.parts = slice(self.states, self.carried - 1), len(dist_params)
        self._observe, seen = step.observe, len(tensors(carry.observation))
        if real not in REALS or any(x.dtype != real for x in dist_params):
            raise UnsupportedError("the policy is neither all float32 nor all float64")
        per_row = tensors((carry.observation, step.policy.result))
        if any(x.shape[:1] != (self.rows,) for x in per_row):
            raise UnsupportedError("an observation or a memory has no entry for each trajectory")

        fixed = [k for k, x in enumerate(dist_params) if not x.requires_grad]
        self.policy = self._piece(step.policy, weights, summed=range(seen))
        self.target = self.policy.function.target
        # No derivative is taken in the noise, and none of the sample.
        still = tuple(self.carried + k for k in (*fixed, self.parts))
        self.simulators = [
            self._piece(x, 0, still=still, unread=(self.carried,)) for x in step.recordings[1:]
        ]
        """The second, if there is one, is for the last step."""
        before = self.policy.function.input_types[seen:]
        after = self.policy.function.output_types[self.parts :]
        for function in (x.function for x in self.simulators):
            before += function.input_types[: self.carried]
            after += function.output_types[: self.carried]
        if before != after:
            raise UnsupportedError("the shapes or types of its state change from step to step")

    @cached_property
    def observe(self) -> Piece:
        """Only some backward rules need it."""
        piece = self._piece(self._observe, 0, summed=range(self.states))
        if piece.function.output_types != self.simulators[0].function.input_types[self.seen]:
            raise UnsupportedError("`observe` gives other types than the policy takes")
        return piece

    def _piece(self, recording: Recording, weights: int, **options: Sequence[int]) -> Piece:
        program, constants = recording.program, recording.constants
        options["learned"] = recording.learned
        key = program.key, self.rows, weights, self.real, *options.items()
        known = COMPILED.get(key)
        if not known or not (isinstance(known, str) or known.function.fits(constants)):
            with Attempt() as attempt, announced("translating the recorded step to C"):
                function = Function(program, self.rows, weights, constants, self.real, **options)
            known = COMPILED[key] = attempt.failure or Compiled(function)
        if isinstance(known, str):
            raise UnsupportedError(known)
        return Piece(known, constants, known.function.tables(constants))
