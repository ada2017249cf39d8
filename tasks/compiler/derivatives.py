"""A program's adjoint and its jet, spelled out in torch so that they can be recorded in turn."""

from typing import Any

import torch
from torch import Tensor

from ..core.autograd import pull_back
from ..core.torch_private import outside_dispatch_modes
from .jet_rules import jet_of
from .jets import Taylor, moving
from .kernel import Group
from .program import Program, Slot, slots_in
from .recorder import record


def jet(program: Program, values: Any, firsts: Group, seconds: Group) -> list[Group]:
    """The outputs and their two derivatives, from those of the leading arguments."""
    leaves = [x.detach() for x in values[: len(firsts)]]
    with moving(leaves, list(zip(firsts, seconds, strict=True))), Taylor():
        outputs = program.module(*leaves, *values[len(firsts) :])
        return [outputs, *zip(*map(jet_of, outputs), strict=True)]


def adjoint(program: Program, varying: Group, fixed: Group, cotangents: Group) -> Group:
    """The cotangents of the `varying` arguments. It runs the program again."""
    leaves = _leaves(varying)
    return pull_back(program.module(*leaves, *fixed), cotangents, leaves)


class Split:
    """A program's values and adjoint. If it `saves`, the adjoint is spared running it again."""

    def __init__(self, program: Program, saves: bool) -> None:
        self.program, self.saves, self.saved = program, saves and not program.mutates, list[Slot]()

    def forward(self, varying: Any, fixed: Any) -> tuple[Group, Group]:
        """The outputs, and the results on the way that `backward` reads."""
        if not self.saves:
            return self.program.module(*varying, *fixed), ()
        with outside_dispatch_modes():
            cotangents = list(map(torch.zeros_like, self.program.module(*varying, *fixed)))
            whole, _ = self._record(varying, fixed, cotangents)
            # The first half alone names its results as the whole does.
            half, _ = record(
                lambda: self.program.module(*_leaves(varying), *fixed),
                [*varying, *fixed],
                user_code=False,
            )
        known = slots_in([operation.results for operation in half.operations])
        rest = whole.between([*whole.arguments, *known], whole.outputs)
        read = {x for operation in rest.operations for x in operation.reads}
        read &= half.following(half.arguments[: len(varying)])
        self.saved = [x for x in known if x in read]
        found = half.between(half.arguments, [*half.outputs, *self.saved]).module(*varying, *fixed)
        return found[: len(cotangents)], found[len(cotangents) :]

    def backward(self, varying: Any, fixed: Any, saved: Group, cotangents: Group) -> Group:
        with outside_dispatch_modes():
            whole, arguments = self._record(varying, fixed, cotangents)
        rest = whole.between([*whole.arguments, *self.saved], whole.outputs)
        gradients: Group = rest.module(*arguments, *saved)
        return gradients

    def _record(self, varying: Any, fixed: Any, cotangents: Group) -> tuple[Program, list[Tensor]]:
        inputs = [*varying, *fixed, *(x for x in cotangents if x is not None)]
        whole, constants = record(
            lambda: adjoint(self.program, varying, fixed, cotangents), inputs, user_code=False
        )
        return whole, inputs + constants


def _leaves(tensors: Any) -> list[Tensor]:
    return [x.detach().requires_grad_(x.is_floating_point()) for x in tensors]
