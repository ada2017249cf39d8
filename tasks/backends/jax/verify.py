"""Hold a translated policy to the user's module, on the observations of a whole rollout."""

from collections.abc import Hashable

import torch
from cachetools import LRUCache, cached
from torch import Tensor

from ...adapters.jax.bridge import JaxFunction
from ...adapters.jax.runtime import Array, padded
from ...core.autograd import pull_back
from ...core.trajectories import Trajectories
from ...core.trees import floats, tensors, tree_map
from ...spec.errors import UnsupportedError
from .policy import Policy, PolicyCode


@cached(LRUCache[Hashable, JaxFunction](16))
def _bridged(code: PolicyCode, seen: int, remembered: int) -> JaxFunction:
    def decide(*arrays: Array) -> list[Array]:
        edge = seen + remembered
        dist_params, memory = code.decide(arrays[edge:], arrays[:seen], arrays[seen:edge])
        return [*dist_params, *memory]

    return JaxFunction(decide, "the policy")


@torch.enable_grad()
def verify(policy: Policy, trajectories: Trajectories) -> None:
    """Raises `UnsupportedError` if values or derivatives differ. Each row takes its own step."""
    rows = torch.arange(len(trajectories), device=trajectories.alive.device)
    steps = rows * 7 % trajectories.alive.sum(1)
    inputs = tree_map(
        lambda x: padded(x[rows, steps], policy.rows).requires_grad_(x.is_floating_point()),
        (trajectories.observations, trajectories.memories),
    )
    bridged = _bridged(policy.code, *(len(tensors(x)) for x in inputs))
    found = bridged(*tensors(inputs), *map(Tensor.detach, policy.tensors))
    observations, memories = tree_map(Tensor.clone, inputs)
    expected = tensors(policy.actor.forward(observations, memories, policy.rows)[1:])
    generator = torch.Generator().manual_seed(0)
    weights = [torch.randn(x.shape, generator=generator, device="cpu").to(x) for x in expected]
    ours, theirs = (pull_back(x, weights, floats(inputs)) for x in (found, expected))
    pairs = [*zip(found, expected, strict=True), *zip(ours, theirs, strict=True)]
    if not all(_close(a, b, policy.dtype) for a, b in pairs):
        raise UnsupportedError(
            "the policy's translation to JAX gives other values or derivatives than its module"
        )


def _close(found: Tensor | None, expected: Tensor | None, dtype: torch.dtype) -> bool:
    """In nearly all rows, since one may lie on a kink, or be huge where a simulator diverges."""
    if found is None:
        return expected is None
    a = found.detach().double().reshape(len(found), -1)
    b = torch.zeros_like(a) if expected is None else expected.detach().double().reshape(a.shape)
    size = b.nan_to_num(0, 0, 0).abs().amax(1)
    allowed = torch.finfo(dtype).eps ** 0.6 * 10 * (size + size.median())
    differs = ((a - b).abs() > allowed[:, None]) | (b.isfinite() & ~a.isfinite())
    return bool(differs.any(1).double().mean() <= 0.02)
