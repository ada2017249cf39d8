"""A simulator's kernels as a function under autograd, to be held against the user's own code."""

from typing import Any

import torch
from torch import Tensor

from ...compiler.native.derivatives import moved_by
from ...compiler.native.graph import ancestors
from ...compiler.native.probe import KernelProbe
from ...core.notices import announced
from .step import Piece


class KernelCall(torch.autograd.Function):
    """`apply` takes a `Piece`, and then its inputs."""

    @staticmethod
    def forward(ctx: Any, piece: Piece, *given: Tensor) -> tuple[Tensor, ...]:
        function = piece.function
        inputs = [x.detach() for x in given]
        # The C trusts every size.
        assert [(x.shape, x.dtype, x.device) for x in inputs] == function.input_types
        ctx.probe = KernelProbe(function, inputs, (), piece.constants)
        with announced("compiling a kernel (values)"):
            outputs = [x.clone() for x in ctx.probe.values()]
        sources = [x for k, x in function.inputs.items() if given[k].requires_grad]
        moving = moved_by(sources, ancestors(function.outputs.values()))
        still = [x for k, x in enumerate(outputs) if function.outputs.get(k) not in moving]
        ctx.mark_non_differentiable(*still)
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        with announced("compiling a kernel (adjoint)"):
            found = zip(ctx.probe.adjoint(cotangents), ctx.needs_input_grad[1:], strict=True)
        return None, *(x if wanted else None for x, wanted in found)
