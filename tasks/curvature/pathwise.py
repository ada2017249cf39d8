"""Each trajectory's first and second derivative along a direction, by automatic differentiation."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ..backends.simulator import Simulator
from ..core.actor import Actor
from ..core.backend import Derivatives
from ..core.declining import Attempt
from ..core.randomness import BatchKey
from ..core.unfused import ASYMMETRIC, asymmetric
from ..spec.errors import UnsupportedError


def differentiate(
    simulator: Simulator, key: BatchKey, direction: Tensor, guard: torch.dtype | None = None
) -> Derivatives:
    """By forward derivatives if a backend has them, and else by a double backward pass."""
    with Attempt():
        return simulator.jet(key, direction)
    loss = simulator.run_users_code(key).loss
    return by_autograd(simulator.problem.actor, loss, direction, guard)


def by_autograd(
    actor: Actor, loss: Tensor, direction: Tensor, guard: torch.dtype | None
) -> Derivatives:
    """A weighted sum's derivatives are linear in the weights, of which each trajectory has one.

    With `guard`, the double backward must be symmetric to the precision of that type.
    """
    weights, parts = list(actor.weights.values()), list(actor.unflatten(direction).values())
    share = torch.ones_like(loss, requires_grad=True)
    with differentiating_twice():
        slope = along((share * loss).sum(), weights, parts)
        curvature = along(slope, weights, parts)
        if guard is not None:
            generator = torch.Generator().manual_seed(0)
            other = torch.randn(direction.shape, generator=generator, device="cpu").to(direction)
            across = along(loss.sum(), weights, list(actor.unflatten(other).values()))
            if asymmetric(direction, flat(slope, weights), other, flat(across, weights), guard):
                raise UnsupportedError(ASYMMETRIC)
        found = [derivative(x, [share], retain_graph=True)[0] for x in (slope, curvature)]
    return Derivatives(found[0], found[1])


@contextmanager
def differentiating_twice() -> Iterator[None]:
    """The gradient has worked, so an error here means a backward that has no derivative.

    A hand-written one can say so with any exception. The result's note quotes it.
    """
    try:
        yield
    except (UnsupportedError, torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:
        line = str(error).strip().partition("\n")[0]
        raise UnsupportedError(f"{type(error).__name__}: {line}") from error


def flat(output: Tensor, inputs: list[Tensor]) -> Tensor:
    """The gradient as one vector. The graph is kept."""
    gradients = derivative(output, inputs, retain_graph=True)
    return torch.cat([x.to_dense().flatten() for x in gradients])


def along(output: Tensor, inputs: list[Tensor], direction: list[Tensor]) -> Tensor:
    """The directional derivative, with its graph."""
    gradients = derivative(output, inputs, create_graph=True)
    products = [(g.to_dense() * v).sum() for g, v in zip(gradients, direction, strict=True)]
    return torch.stack(products).sum()


def derivative(
    output: Tensor, inputs: list[Tensor], *, create_graph: bool = False, retain_graph: bool = False
) -> list[Tensor]:
    """Zero where the output does not depend on an input, as with a linear loss."""
    if not output.requires_grad:
        return [torch.zeros_like(x) for x in inputs]
    found = torch.autograd.grad(
        output, inputs, None, retain_graph or create_graph, create_graph, materialize_grads=True
    )
    return list(found)
