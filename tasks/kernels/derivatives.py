"""A program's adjoint and its jet, spelled out in torch so that they can be recorded in turn."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from ..rollouts.graphs import pull_back
from ..taylor.mode import Taylor, moving
from ..taylor.rules import jet_of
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
    """A program in two halves. `forward` also gives what `backward` would have to compute again."""

    def __init__(self, program: Program, varying: Sequence[Tensor], fixed: Sequence[Tensor]):
        self.program, self.forward, self.saved = program, program.module, list[Slot]()
        if program.mutates:
            return
        cotangents = [torch.zeros_like(x) for x in program.module(*varying, *fixed)]
        inputs = [*varying, *fixed, *cotangents]
        # Recorded with the same inputs, the first half alone has the same slots as in the whole.
        half, _ = record(lambda: program.module(*_leaves(varying), *fixed), inputs, user_code=False)
        whole, _ = record(
            lambda: adjoint(program, varying, fixed, cotangents), inputs, user_code=False
        )
        known = list(slots_in([operation.results for operation in half.operations]))
        rest = whole.between([*whole.arguments, *known], whole.outputs)
        read = {x for operation in rest.operations for x in operation.reads}
        moving = half.following(half.arguments[: len(varying)])
        self.saved = [x for x in known if x in read and x in moving]
        arguments = half.arguments[: len(varying) + len(fixed)]
        self.forward = half.between(arguments, [*half.outputs, *self.saved]).module

    def backward(self, varying: Any, fixed: Any, saved: Group, cotangents: Group) -> Group:
        """As `adjoint`."""
        with _disable_current_modes():
            inputs = [*varying, *fixed, *(torch.empty(0) if x is None else x for x in cotangents)]
            whole, constants = record(
                lambda: adjoint(self.program, varying, fixed, cotangents), inputs, user_code=False
            )
        rest = whole.between([*whole.arguments, *self.saved], whole.outputs)
        gradients: Group = rest.module(*inputs, *constants, *saved)
        return gradients


def _leaves(tensors: Any) -> list[Tensor]:
    return [x.detach().requires_grad_(x.is_floating_point()) for x in tensors]
