"""The policy's half of a step as JAX functions, from a `JaxPolicy` or from a recorded module."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch
from torch import Tensor

from ...adapters.jax import jaxprs
from ...adapters.jax.runtime import Array, configured, jax_dtype, to_jax
from ...adapters.jax_policy import JaxPolicy
from ...core.actor import Actor
from ...core.distributions import DistParams, Gaussian
from ...core.precision import coarsest
from ...core.trees import Tree, tensors
from ...spec.errors import UnsupportedError
from ..recording.step import Recording
from .translation import Translation

Arrays = Sequence[Array]


class Numbers(NamedTuple):
    """All of a policy that can change without compiling again."""

    policy: Arrays
    action: Arrays
    sigma: Array


@dataclass(frozen=True)
class PolicyCode:
    """Two policies with one `key` compute the same from the same `Numbers`."""

    key: Hashable
    decide: Callable[[Arrays, Arrays, Arrays], tuple[Arrays, Arrays]] = field(compare=False)
    """From `Numbers.policy`, the observation's and the memory's arrays to (dist_params, memory)."""
    action: Translation = field(compare=False)
    """From a sample and `Numbers.action` to the action."""


class Policy:
    """For batches of the shape of this `observation` and `memory`."""

    def __init__(self, actor: Actor, observation: Tree, memory: Tree, x64: bool) -> None:
        self.actor, self.x64, self.rows = actor, x64, len(tensors(observation)[0])
        self.distribution, dist_params, _ = actor.forward(observation, memory, self.rows)
        if not self.distribution.gaussian:
            raise UnsupportedError("the policy's distribution draws random numbers of its own")
        action = Recording(self.distribution.action, (dist_params[0],), [])
        if any(x.ndim > 1 and len(x) > 1 for x in action.constants):
            raise UnsupportedError("a transform of the policy's distribution differs by trajectory")
        self._action_constants, self.custom_backward = action.constants, False
        self.learned = [x.requires_grad for x in dist_params]
        self.in_jax = isinstance(actor.policy, JaxPolicy) and actor.policy.is_all_jax
        key, decide = (self._own if self.in_jax else self._recorded)(
            observation, memory, dist_params
        )
        self.code = PolicyCode((key, action.program.key), decide, Translation(action.program))

    def numbers(self) -> Numbers:
        """With the weights as they are now."""
        base = self.distribution.base
        assert isinstance(base, Gaussian)
        return Numbers(
            self._arrays(self.tensors),
            self._arrays(self._action_constants),
            jax_dtype(self.actor.dtype).type(base.sigma or 0),
        )

    def tangent(self, direction: Sequence[Tensor]) -> list[Array | None]:
        """For each of `Numbers.policy`, its part of a direction in the weights, if it has one."""
        weights = self.actor.weights.values()
        parts = dict(zip(map(id, weights), self._arrays(direction), strict=True))
        return [parts.get(id(x)) for x in self.tensors]

    def _arrays(self, tensors: Sequence[Tensor]) -> list[Array]:
        return [to_jax(x, self.x64) for x in tensors]

    def _own(self, observation: Tree, memory: Tree, like: DistParams) -> tuple[Hashable, Any]:
        policy = self.actor.policy
        assert isinstance(policy, JaxPolicy)
        inputs = (observation, memory) if self.actor.recurrent else (observation,)
        network, nest, shape = policy.network, jax.tree.structure(inputs), tuple(like[0].shape)
        parts = len(like)

        def decide(params: Arrays, seen: Arrays, memory: Arrays) -> tuple[Arrays, Arrays]:
            found = network.on_arrays(params, jax.tree.unflatten(nest, [*seen, *memory]))
            return [_spread(x, shape) for x in found[:parts]], found[parts:]

        self.tensors, self.dtype = policy.leaves, self.actor.dtype
        shapes = [(x.shape, x.dtype) for x in (*policy.leaves, *tensors(inputs))]
        if (key := (nest, *shapes)) not in network.traces:
            groups = (policy.leaves, tensors(observation), tensors(memory))
            with configured(self.x64):
                network.traces[key] = jax.make_jaxpr(decide)(*map(self._arrays, groups))
        self.dtype = jaxprs.coarsest_dtype(network.traces[key])
        self.custom_backward = jaxprs.has_custom_vjp(network.traces[key])
        return (network, key), decide

    def _recorded(self, observation: Tree, memory: Tree, like: DistParams) -> tuple[Hashable, Any]:
        actor, weights, parts = self.actor, list(self.actor.weights.values()), len(like)
        recording = Recording(
            lambda seen, memory: actor.forward(seen, memory, self.rows)[1:],
            (observation, memory),
            weights,
        )
        translation = Translation(recording.program)

        def decide(numbers: Arrays, seen: Arrays, memory: Arrays) -> tuple[Arrays, Arrays]:
            found = translation(*seen, *memory, *numbers)
            return found[:parts], found[parts:]

        self.tensors, self.dtype = [*weights, *recording.constants], coarsest(*recording.dtypes)
        self.learned = [x.requires_grad for x in recording.result[0]]
        if self.dtype not in (torch.float32, torch.float64):
            raise UnsupportedError(f"the policy computes in {self.dtype}")
        return recording.program.key, decide


def _spread(x: Array, shape: tuple[int, ...]) -> Array:
    """A mean or a std may be shared by all trajectories, or lack its last axis of one action."""
    whole = x.size == math.prod(shape)
    return x.reshape(shape) if whole else jnp.broadcast_to(x, shape)
