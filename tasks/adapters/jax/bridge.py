"""A JAX function as a torch operation, with true derivatives of every order and a `vmap` rule.

The backward pass of one is another such operation, which is why it can be differentiated again.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import jax
import torch
from torch import Tensor

from .runtime import Array, Jitted, configured, is_float, needs_x64, padded, to_jax, to_torch

Flat = Callable[..., Sequence[Array]]
"""From arrays to a sequence of arrays."""

INSTEAD = ContextVar[Callable[["JaxFunction"], "JaxFunction"] | None]("instead", default=None)
"""Gives what is to run in place of each function that is called."""
GPU_TILES = 16  # A GPU takes this many tiles at once.


class JaxFunction:
    """Call it on tensors. It compiles once for each set of shapes.

    With a `tile`, every argument and result has independent rows. They then run in tiles of that
    size, so that a simulator compiles once whatever the batch. `x64` asks for 64-bit types even if
    no argument has one. `what` names it for the user.
    """

    def __init__(self, function: Flat, what: str, *, tile: int = 0, x64: bool = False) -> None:
        self.function, self.what, self.tile, self.x64 = function, what, tile, x64
        self._compiled = Jitted(function, what)
        self._derived: dict[tuple[Any, ...], JaxFunction] = {}

    def __call__(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        found: tuple[Tensor, ...] = _BridgeCall.apply(self.in_effect(), *tensors)  # type: ignore[no-untyped-call]
        return found

    def in_effect(self) -> "JaxFunction":
        return instead(self) if (instead := INSTEAD.get()) else self

    def run(self, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        device = tensors[0].device
        with configured(x64 := self.x64 or needs_x64(*(x.dtype for x in tensors))):
            if not self.tile:
                found = self._compiled(*(to_jax(x, x64) for x in tensors))
                return tuple(to_torch(x, device) for x in found)
            rows, tile = len(tensors[0]), self.tile * (1 if device.type == "cpu" else GPU_TILES)
            arrays = [to_jax(padded(x.detach(), rows + -rows % tile), x64) for x in tensors]
            tiles = [
                self._compiled(*(x[k : k + tile] for x in arrays)) for k in range(0, rows, tile)
            ]
            return tuple(
                torch.cat([to_torch(x, device) for x in parts])[:rows].clone()
                for parts in zip(*tiles, strict=True)
            )

    def pullback(self, wanted: tuple[bool, ...]) -> "JaxFunction":
        """From the arguments and the float results' cotangents to the `wanted` arguments'."""

        def backward(*arrays: Array) -> Sequence[Array]:
            return pull_back(self.function, arrays[: len(wanted)], wanted, arrays[len(wanted) :])

        return self._derive(
            ("pullback", wanted), backward, f"the derivative of {self.what}", self.tile
        )

    def mapped(self, axes: tuple[int | None, ...]) -> "JaxFunction":
        return self._derive(("mapped", axes), jax.vmap(self.function, axes), self.what, 0)

    def _derive(self, key: tuple[Any, ...], function: Flat, what: str, tile: int) -> "JaxFunction":
        if key not in self._derived:
            self._derived[key] = JaxFunction(function, what, tile=tile, x64=self.x64)
        return self._derived[key]


def pull_back(
    function: Flat, arguments: Sequence[Array], wanted: Sequence[bool], cotangents: Sequence[Array]
) -> Sequence[Array]:
    """The cotangents of the `wanted` arguments, from those of the floating-point results."""

    def of_wanted(*moving: Array) -> list[Array]:
        return list(filter(is_float, function(*replaced(arguments, wanted, moving))))

    moving = (x for x, flag in zip(arguments, wanted, strict=True) if flag)
    results, back = jax.vjp(of_wanted, *moving)
    found: Sequence[Array] = back(
        [x.astype(y.dtype) for x, y in zip(cotangents, results, strict=True)]
    )
    return found


def replaced(items: Sequence[Any], flags: Sequence[bool], others: Sequence[Any]) -> list[Any]:
    """`items`, with `others` in turn in the flagged places."""
    rest = iter(others)
    return [next(rest) if flag else x for x, flag in zip(items, flags, strict=True)]


class _BridgeCall(torch.autograd.Function):
    @staticmethod
    def forward(function: JaxFunction, *tensors: Tensor) -> tuple[Tensor, ...]:
        return function.run(tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.function, ctx.floats = inputs[0], [x.is_floating_point() for x in output]
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        tensors, wanted = ctx.saved_tensors, ctx.needs_input_grad[1:]
        if ctx.function.tile:  # A second pattern would cost a second compilation.
            wanted = tuple(x.is_floating_point() for x in tensors)
        given = (x for x, flag in zip(cotangents, ctx.floats, strict=True) if flag)
        found = ctx.function.pullback(wanted)(*tensors, *given)
        return None, *replaced([None] * len(wanted), wanted, found)

    @staticmethod
    def vmap(info: Any, in_dims: Any, function: JaxFunction, *tensors: Tensor) -> Any:
        found = function.mapped(tuple(in_dims[1:]))(*tensors)
        return found, (0,) * len(found)
