"""`JaxPolicy`: a JAX function and its parameters as a torch module. JAX loads on first use."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Normal, TanhTransform, TransformedDistribution

from ..core.trees import Tree


class JaxPolicy(nn.Module):
    """A policy, or a value function, written in JAX. It works wherever a torch policy does.

    The parameters are copied into torch parameters, in pytree order and named by their paths, as in
    `params/Dense_0/kernel`. `train` and optimizers change those, and `params` reads them back.

    Args:
        apply: A pure function. `apply(params, obs)` takes a batch of observations, and returns
            the action's mean or (mean, std).
        params: Any pytree of arrays, or an Equinox module, whose other leaves are constants. Its
            type, float32 or float64, is that of the analysis.
        frozen: The paths in `params` that take no gradient, such as `["batch_stats"]`.
        initial_state: For a recurrent policy, `initial_state(n)` gives the memory of n
            trajectories, and `apply(params, obs, memory)` returns (output, next memory).
        tanh: Whether the action is the tanh of the sample, as in Brax. It needs (mean, std).
    """

    def __init__(
        self,
        apply: Callable[..., Any],
        params: Any,
        *,
        frozen: Iterable[str] = (),
        initial_state: Callable[[int], Any] | None = None,
        tanh: bool = False,
    ) -> None:
        from .jax.network import network_of
        from .jax.pytrees import split

        super().__init__()
        self.tanh, self._first_memory = tanh, initial_state
        self._leaves: list[str] = []
        skeleton, given = split(params)
        self.network = network_of(apply, skeleton)
        paths, leaves = list(given), given.values()
        fixed = {path for x in _listed(frozen) for path in _paths_under(x, paths)}
        values = [torch.from_numpy(_array(leaf)) for leaf in leaves]
        # A plain number says nothing about the precision that is wanted.
        arrays = [x for x, leaf in zip(values, leaves, strict=True) if type(leaf) is not float]
        double = any(x.dtype == torch.float64 for x in arrays)
        for path, value in zip(paths, values, strict=True):
            name = path.replace(".", "_") or "value"
            while hasattr(type(self), name) or hasattr(self, name):
                name += "_"
            self._leaves.append(name)
            if value.is_floating_point():
                value = value.to(torch.float64 if double else torch.float32)
            if value.is_floating_point() and path not in fixed:
                self.register_parameter(name, nn.Parameter(value))
            else:
                self.register_buffer(name, value)

    @classmethod
    def from_flax(cls, module: Any, variables: Any = None, **options: Any) -> "JaxPolicy":
        """A Flax module: one of Linen with its `variables`, or one of NNX, which holds its own.

        Only parameters take a gradient. Batch statistics and other collections are frozen.
        """
        from .jax.flax_modules import parts_of

        apply, params, frozen = parts_of(module, variables)
        return cls(apply, params, frozen=frozen, **options)

    @property
    def params(self) -> Any:
        """The parameters as they are now, in the pytree that was given, as NumPy arrays."""
        return self.network.skeleton.filled(_copied(self.leaves))

    def as_gradient(self, parts: Mapping[str, Tensor]) -> Any:
        """NumPy arrays in the form of `params`, from a tensor for each parameter's name.

        Frozen leaves get zeros, which are floats even for an integer, since optax needs that.
        """
        like = next(self.parameters())
        pairs = zip(self._leaves, self.leaves, strict=True)
        tensors = [parts.get(name, like.new_zeros(x.shape)) for name, x in pairs]
        return self.network.skeleton.filled(_copied(tensors), constants=False)

    @property
    def is_all_jax(self) -> bool:
        """Whether a call is just `apply`, with no hook or subclass's `forward` around it."""
        hooks = self._forward_pre_hooks or self._forward_hooks
        return type(self).forward is JaxPolicy.forward and not hooks

    @property
    def leaves(self) -> list[Tensor]:
        """Parameters and frozen values together, in pytree order."""
        return [getattr(self, name) for name in self._leaves]

    @property
    def initial_state(self) -> Callable[[int], Tree]:
        """Present only if the policy is recurrent."""
        if self._first_memory is None:
            raise AttributeError("initial_state")
        return self._initial_state

    def forward(self, observation: Tree, *memory: Tree) -> Any:
        import jax

        # Through a torch operation, where a replay can give each trajectory its own parameters.
        params = [x.view_as(x) for x in self.leaves]
        results = self.network.on_tensors(params, (observation, *memory))
        before, nest = jax.tree.flatten(memory)
        parts, after = results[: len(results) - len(before)], results[len(results) - len(before) :]
        output: Any = parts if len(parts) == 2 else parts[0]
        if self.tanh:
            if len(parts) != 2:
                raise TypeError("with tanh=True, apply must return (mean, std); or set `squash`")
            output = TransformedDistribution(Normal(*parts), [TanhTransform()])
        after = tuple(x.to(y.dtype) for x, y in zip(after, before, strict=True))
        return (output, *jax.tree.unflatten(nest, after)) if memory else output

    def _initial_state(self, rows: int) -> Tree:
        import jax

        from .jax.runtime import configured, needs_x64, to_torch

        like = next(self.parameters())
        assert self._first_memory is not None
        with configured(needs_x64(like.dtype)):
            memory = jax.tree.map(lambda x: to_torch(x, like.device), self._first_memory(rows))
        return jax.tree.map(lambda x: x.to(like) if x.is_floating_point() else x, memory)


def _copied(tensors: Iterable[Tensor]) -> list[np.ndarray[Any, Any]]:
    return [x.detach().cpu().numpy().copy() for x in tensors]


def _array(leaf: Any) -> np.ndarray[Any, Any]:
    array = np.array(leaf)
    if array.dtype.kind not in "biu" and array.dtype not in (np.float32, np.float64):
        raise TypeError(f"params must hold float32, float64 or integer arrays, found {array.dtype}")
    return array


def _listed(paths: Iterable[str]) -> Iterable[str]:
    return [paths] if isinstance(paths, str) else paths


def _paths_under(prefix: str, paths: list[str]) -> list[str]:
    found = [path for path in paths if f"{path}/".startswith(f"{prefix}/")]
    if not found:
        raise ValueError(f"frozen names {prefix!r}, but params has only {', '.join(paths)}")
    return found
