"""A function of tensors that is recorded once, and then replayed or compiled."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from ..core.declining import Attempt, refusals_as
from ..spec.errors import FailedError
from .inductor import compiled
from .interpreter import uncompiled
from .passes import hoisted, simplified
from .recorder import record

Group = Sequence[Tensor | None]
"""None stands for a derivative that is known to be zero."""
Function = Callable[..., Sequence[Group]]
ZeroMask = tuple[bool, ...]


class Kernel:
    """`function` takes groups of tensors, then some that stay fixed over a loop, and gives groups.

    The first `carried` groups come back as the next call's. Some tangents are zero only in the
    first steps, so it compiles once the set of zero tangents stops changing.
    """

    def __init__(self, function: Function, compile: bool, carried: int = 0) -> None:
        self.function, self.compile, self.carried = function, compile, carried
        self.variants: dict[ZeroMask, _Variant] = {}
        self.failure = ""

    def bind(self, *fixed: Sequence[Tensor]) -> Function:
        bound: dict[ZeroMask, tuple[Callable[..., Group], Sequence[Tensor], list[slice]]] = {}

        def call(*groups: Group) -> Sequence[Group]:
            zeros = _zero_mask(groups)
            present = [x for group in groups for x in group if x is not None]
            if zeros not in bound:
                if zeros not in self.variants:
                    self.variants[zeros] = _Variant(self, groups, fixed)
                variant = self.variants[zeros]
                shared = variant.prelude(*_present(fixed), *variant.constants)
                run = variant.eager
                if self.compile and variant.settled:
                    if not self.failure:
                        with Attempt() as attempt, refusals_as(FailedError):
                            run, shared = variant.compile(present, shared)
                        self.failure = attempt.failure
                    if self.failure:
                        raise FailedError(self.failure)
                bound[zeros] = run, shared, variant.groups
            run, shared, slices = bound[zeros]
            outputs = run(*present, *shared)
            return [outputs[part] for part in slices]

        return call


class _Variant:
    """The function's program for one set of tangents that are known to be zero."""

    def __init__(self, kernel: Kernel, groups: Sequence[Group], fixed: Sequence[Group]) -> None:
        own = [[x if x is None else _copy(x) for x in group] for group in (*groups, *fixed)]
        results: list[Group] = []

        def flat() -> Group:
            results.extend(kernel.function(*own))
            return [x for group in results for x in group]

        with torch.enable_grad():
            program, self.constants = record(flat, _present(own), user_code=False)
        prelude, body = hoisted(simplified(program), program.arguments[: len(_present(groups))])
        self.prelude, self.eager, self.body = (
            prelude.module,
            uncompiled(body),
            body,
        )
        self.groups = [slice(*ends) for ends in pairwise(accumulate(map(len, results), initial=0))]
        self.settled = bool(body.operations) and (
            _zero_mask(groups[: kernel.carried]) == _zero_mask(results[: kernel.carried])
        )
        self.fused: Callable[..., Group] | None = None

    def compile(
        self, present: list[Tensor], shared: Sequence[Tensor]
    ) -> tuple[Callable[..., Group], Sequence[Tensor]]:
        """Compiled code trusts the strides that it was first shown."""
        self.fused = fused = self.fused or compiled(
            self.body.module, [*map(_copy, (*present, *shared))]
        )
        count = len(present)

        def run(*xs: Tensor) -> Group:
            return fused(*[x.contiguous() for x in xs[:count]], *xs[count:])

        return run, [x.contiguous() for x in shared]


def _zero_mask(groups: Sequence[Group]) -> ZeroMask:
    return tuple([x is None for group in groups for x in group])


def _present(groups: Sequence[Group]) -> list[Tensor]:
    return [x for group in groups for x in group if x is not None]


def _copy(x: Tensor) -> Tensor:
    return x.detach().clone(memory_format=torch.contiguous_format)
