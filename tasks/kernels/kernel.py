"""A recorded function that stands in for the original under autograd and under `Taylor`."""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from ..fallback import Attempt
from ..taylor.mode import Taylor, moving
from ..taylor.rules import jet_of, set_jet
from .inductor import compiled
from .program import Program, record

Outputs = Sequence[Tensor | None]


class _Variant:
    """The program itself, its adjoint or its jet, for one pattern of known zeros."""

    def __init__(self, function: Callable[..., Outputs], arguments: Sequence[Tensor]) -> None:
        own = [x.detach().clone() for x in arguments]
        with torch.enable_grad():
            program, self.constants = record(lambda: function(*own), own, user_code=False)
        self.module = program.module()
        self.compiled: Callable[..., Outputs] | None = None
        self.failure = ""

    def compile(self, arguments: list[Tensor]) -> None:
        with Attempt() as attempt:
            examples = [x.detach().clone() for x in arguments + self.constants]
            self.compiled = compiled(self.module, examples)
        self.failure = attempt.failure


@lru_cache(maxsize=64)
def _variants(text: str, shapes: Hashable) -> dict[Hashable, _Variant]:
    return {}


class Kernel:
    """Call it with the inputs of `program`. The last `weights` of them get no gradient."""

    def __init__(
        self,
        program: Program,
        inputs: Sequence[Tensor],
        constants: Sequence[Tensor],
        *,
        weights: int,
        compile: bool,
    ) -> None:
        self.program, self.compile = program, compile
        self.constants = [x.detach().contiguous() for x in constants]
        self.differentiable = len(inputs) - weights
        shapes = tuple((x.shape, x.dtype, x.device) for x in (*inputs, *constants))
        self.variants = _variants(program.text, shapes)
        self.previous: _Variant | None = None
        self.failure = ""

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        if any(hasattr(x, "_jet") for x in inputs):
            return self._jet(inputs)
        if torch.is_grad_enabled():
            return _Differentiable.apply(self, *inputs)  # type: ignore[no-any-return, no-untyped-call]
        return self.values(inputs)

    def values(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return self._run("values", lambda *xs: self.program.module()(*xs), inputs)  # type: ignore[return-value]

    def adjoint(self, inputs: Sequence[Tensor], needed: Sequence[bool], given: Outputs) -> Outputs:
        """Runs the function again, which is cheaper than storing its activations."""
        count = len(inputs) + len(self.constants)
        wanted = tuple(k for k in range(self.differentiable) if needed[k])
        reached = tuple(k for k, x in enumerate(given) if x is not None)

        def function(*xs: Tensor) -> Outputs:
            leaves = [xs[k].requires_grad_() for k in wanted]
            outputs = self.program.module()(*xs[:count])
            pairs = [(outputs[k], x) for k, x in zip(reached, xs[count:], strict=True)]
            pairs = [pair for pair in pairs if pair[0].requires_grad]
            if not pairs:
                return [None] * len(wanted)
            live, cotangents = zip(*pairs, strict=True)
            return torch.autograd.grad(live, leaves, cotangents, allow_unused=True)

        extra = [x for x in given if x is not None]
        found = self._run((wanted, reached), function, inputs, extra) if wanted else ()
        gradients = dict(zip(wanted, found, strict=True))
        return [gradients.get(k) for k in range(len(inputs))]

    def _jet(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        count = len(inputs) + len(self.constants)
        parts = [part for x in inputs for part in jet_of(x)]
        present = tuple(part is not None for part in parts)

        def function(*xs: Tensor) -> Outputs:
            given = iter(xs[count:])
            flat = [next(given) if flag else None for flag in present]
            with moving(xs[: len(inputs)], list(zip(flat[::2], flat[1::2], strict=True))), Taylor():
                outputs = self.program.module()(*xs[:count])
                return [part for x in outputs for part in (x, *jet_of(x))]

        found = self._run(present, function, inputs, [x for x in parts if x is not None])
        outputs: list[Any] = list(found[::3])
        for x, *jet in zip(outputs, found[1::3], found[2::3], strict=True):
            set_jet(x, (jet[0], jet[1]))
        return outputs

    def _run(
        self,
        key: Hashable,
        function: Callable[..., Outputs],
        inputs: Sequence[Tensor],
        extra: Sequence[Tensor] = (),
    ) -> Outputs:
        variant = self.variants.get(key)
        if variant is None:
            with _disable_current_modes():
                variant = self.variants[key] = _Variant(function, self._arguments(inputs, extra))
        # The first and last steps have patterns of their own, which would not repay compiling.
        fused, self.previous = self.compile and variant is self.previous, variant
        if fused and variant.compiled is None and not variant.failure:
            with _disable_current_modes(), torch.no_grad():
                variant.compile(self._arguments(inputs, extra))
        if fused and variant.failure:
            self.failure = variant.failure
        run = variant.compiled if fused and variant.compiled else variant.module.forward
        # Nothing in here concerns `Taylor` or autograd, and passing through them costs time.
        with torch._C._DisableTorchDispatch(), torch._C._AutoDispatchBelowADInplaceOrView():
            return run(*self._arguments(inputs, extra), *variant.constants)

    def _arguments(self, inputs: Sequence[Tensor], extra: Sequence[Tensor]) -> list[Tensor]:
        return [x.contiguous() for x in inputs] + self.constants + [x.contiguous() for x in extra]


class _Differentiable(torch.autograd.Function):
    derived = True
    """Tells `has_custom_backward` that autograd itself made this backward."""

    @staticmethod
    def forward(ctx: Any, kernel: Kernel, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.kernel = kernel
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        return tuple(kernel.values(inputs))

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *ctx.kernel.adjoint(ctx.saved_tensors, ctx.needs_input_grad[1:], given)
