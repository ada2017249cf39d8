"""Hessian-vector products by differentiating the gradient once more, in reverse mode.

That needs no forward-mode or vmap rule. But a double backward can be wrong with no error. So every
Hessian must be finite and symmetric, a custom backward must agree with differences of the gradient,
and on the kink of a norm the Hessian must be the limit of those nearby.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from ..compiler.precision_watch import KinkWatch
from ..core.autograd import flattened, has_custom_backward
from ..core.contexts import replayer, restored
from ..core.declining import Attempt, refusals_as
from ..core.precision import coarsest, too_coarse
from ..core.unfused import ASYMMETRIC, asymmetric, unfused
from ..spec.errors import UnsupportedError

_ROWS_AT_ONCE = 64
_AT_ZERO = (
    "fn takes a norm, abs or sqrt at exactly 0, where autograd has no second derivative; "
    "write x.square().sum() for a squared norm, or add a small constant under the root"
)


class SecondOrder:
    """The flat gradient of `evaluate().sum()` in `leaves`, ready to be differentiated again."""

    def __init__(self, evaluate: Callable[[], Tensor], leaves: Sequence[Tensor], name: str) -> None:
        self.evaluate, self.leaves = evaluate, leaves
        self.replay = replayer(leaves[0].device)
        with self.replay(), unfused(), KinkWatch(leaves) as watch:
            self.value = evaluate()
        self.dtype = watch.dtype
        if too_coarse(self.dtype) and self.dtype != coarsest(*(x.dtype for x in leaves)):
            raise ValueError(
                f"fn computes partly in {too_coarse(self.dtype)}, which is too coarse for second "
                "derivatives; remove its autocast or its casts"
            )
        grads = self.value.requires_grad and _grads(self.value.sum(), leaves, create_graph=True)
        if not grads or all(grad is None for grad in grads):
            raise ValueError(
                f"fn's output does not depend on {name}. If it should, look for a detach(), "
                "no_grad(), item() or NumPy call on the way, or a copy used in its place"
            )
        self.gradient = flattened(grads, leaves)
        if has_custom_backward([self.value]):
            self._compare_with_differences()
        self._require_symmetric()
        if watch.on_kink:
            self._require_continuous()

    def weighted_gradient(self, weights: Tensor) -> Tensor:
        return _gradient(weights @ self.value, self.leaves, create_graph=True)

    def products(self, vectors: Tensor, gradient: Tensor | None = None) -> Tensor:
        gradient = self.gradient if gradient is None else gradient
        if not gradient.requires_grad or not len(vectors):  # The function is linear.
            return torch.zeros_like(vectors.to(gradient))
        found = flat_products(gradient, self.leaves, vectors)
        if not found.isfinite().all() and vectors.isfinite().all():
            if not self.value.isfinite().all():
                raise ValueError("fn's value is NaN or infinite, so it has no second derivative")
            raise ValueError(
                f"the second derivative is NaN or infinite: either it overflows, or {_AT_ZERO}"
            )
        return found

    def unit_products(self, size: int, copies: int) -> Tensor:
        """Products with each unit vector of `size` entries, repeated `copies` times."""
        rows = torch.arange(size).split(_ROWS_AT_ONCE)
        units = (torch.arange(size) == chunk[:, None] for chunk in rows)
        return torch.cat([self.products(unit.repeat(1, copies)) for unit in units])

    def probe(self, seed: int = 0) -> Tensor:
        """A fixed generic direction, with each entry on the scale of its coordinate."""
        point = flattened(self.leaves, self.leaves).detach()
        generator = torch.Generator().manual_seed(seed)
        noise = torch.randn(point.shape, generator=generator, device="cpu")
        return noise.to(point) * point.abs().clamp(min=1)

    def _require_symmetric(self) -> None:
        u, v = self.probe(0), self.probe(1)
        hu, hv = (self.products(x[None])[0] for x in (u, v))
        if asymmetric(u, hu, v, hv, self.dtype):
            raise ValueError(f"{ASYMMETRIC}; write that part of fn in plain torch operations")

    def _require_continuous(self) -> None:
        """abs(x) ** 2 is smooth at 0, but autograd's second derivative there is 0 and not 2."""
        probe, eps = self.probe(), torch.finfo(self.dtype).eps
        product, gaps = self.products(probe[None]), []
        for step in (4 * eps, 64 * eps):
            with self._shifted(step * probe):
                gradient = _gradient(self.evaluate().sum(), self.leaves, create_graph=True)
                nearby = self.products(probe[None], gradient)
            gaps.append(float((nearby - product).norm()))
        if gaps[0] > max(eps ** (1 / 3) * float(product.norm()), 0.75 * gaps[1]):
            raise ValueError(_AT_ZERO)

    def _compare_with_differences(self) -> None:
        probe = self.probe()
        product = self.products(probe[None])[0]
        finite = self.gradient.isfinite()
        eps = torch.finfo(self.dtype).eps
        rounding = 4 * eps ** (2 / 3) * float(self.gradient.detach()[finite].norm())
        # A step can be too long for a fast function or too short for a noisy one: any may agree.
        for step in (eps ** (1 / 3) * factor for factor in (1, 0.1, 10, 0.01, 100)):
            ahead, behind = self._gradient_at(step * probe), self._gradient_at(-step * probe)
            difference = (ahead - behind) / (2 * step)
            error = float((difference - product)[finite].norm())
            if error <= min(0.01, eps**0.25) * float(product[finite].norm()) + rounding:
                return
        raise ValueError(
            "the second derivative disagrees with differences of the gradient: fn uses a custom "
            "autograd.Function whose backward is not itself differentiable, or has a kink here. "
            "Write that backward in torch operations on its saved inputs, or use finite differences"
        )

    def _gradient_at(self, offset: Tensor) -> Tensor:
        with self._shifted(offset):
            return _gradient(self.evaluate().sum(), self.leaves)

    @contextmanager
    def _shifted(self, offset: Tensor) -> Iterator[None]:
        with restored(self.leaves), self.replay(), unfused():  # Dropout must draw the same masks.
            parts = offset.split([leaf.numel() for leaf in self.leaves])
            for leaf, piece in zip(self.leaves, parts, strict=True):
                leaf.data.add_(piece.reshape(leaf.shape))
            yield


def flat_products(output: Tensor, leaves: Sequence[Tensor], cotangents: Tensor) -> Tensor:
    """Vector-Jacobian products `[k, entries of the leaves]` for cotangents `[k, *output.shape]`."""
    cotangents = cotangents.detach().to(output)
    if len(cotangents) > 1:
        # With no batching rule or no memory, take them in turn. A real fault recurs there.
        with Attempt(), suppress(torch.OutOfMemoryError), refusals_as(UnsupportedError):
            batch = len(cotangents)
            return _gradient(output, leaves, batch, grad_outputs=cotangents, is_grads_batched=True)
    return torch.stack([_gradient(output, leaves, grad_outputs=c) for c in cotangents])


def _gradient(output: Tensor, leaves: Sequence[Tensor], *batch: int, **options: Any) -> Tensor:
    return flattened(_grads(output, leaves, **options), leaves, *batch)


def _grads(output: Tensor, leaves: Sequence[Tensor], **options: Any) -> tuple[Tensor | None, ...]:
    return torch.autograd.grad(output, leaves, retain_graph=True, allow_unused=True, **options)
