"""A user's policy, called in one way whatever it returns, and handed back as it was."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from ..spec.settings import Settings
from .autograd import flattened, with_autograd
from .contexts import isolated
from .custom_distributions import tensors_in
from .distributions import ActionDistribution, DistParams
from .policy_outputs import (
    Reading,
    choose_reading,
    distribution_in,
    read_output,
    refuse_unused_sigma,
)
from .randomness import preserved_globals
from .snapshots import Snapshots
from .torch_private import BatchNorm, Dropout, as_written, distributions_validate, is_compiled
from .trees import Tree, tensors, tree_map

Decision = tuple[ActionDistribution, DistParams, Tree]


class Actor(nn.Module):
    """Maps (observation, memory) to (distribution, dist_params, next memory).

    A policy that is not recurrent has the memory ().
    """

    def __init__(self, policy: nn.Module, width: int, settings: Settings) -> None:
        super().__init__()
        if not isinstance(policy, nn.Module):
            raise TypeError(f"policy must be a torch.nn.Module, found {type(policy).__name__}")
        self.policy, self.width, self.settings = policy, width, settings
        self._initial_state = _initial_state_of(policy)
        self.recurrent = self._initial_state is not None
        self.weights: dict[str, Tensor] = {
            name: p for name, p in policy.named_parameters() if p.requires_grad
        }
        if not self.weights:
            raise ValueError("the policy has no trainable parameter to take a gradient in")
        first = next(iter(self.weights.values()))
        self.device, self.dtype = first.device, first.dtype
        if self.device.type not in ("cpu", "cuda", "meta"):
            raise ValueError(
                f"the policy is on {self.device.type!r}, but an analysis needs float64 and seeded "
                "generators, which it has on a CPU and on CUDA; call policy.cpu()"
            )
        self.reading: Reading | None = None
        self.snapshots = Snapshots()
        self.sizes = [p.numel() for p in self.weights.values()]
        _refuse_coupled_layers(policy)

    def forward(
        self, observation: Tree, memory: Tree, rows: int, drawn: Tensor | None = None
    ) -> Decision:
        """A replay gives the samples that were `drawn`."""
        assert self.reading is not None
        output, memory = self.call(observation, memory)
        return *read_output(output, rows, self.width, self.settings, self.reading, drawn), memory

    @torch.enable_grad()
    def inspect(self, observation: Tree, rows: int) -> None:
        """Find out how to read the policy's output, from a batch of `rows` observations."""
        if self.reading is not None:
            return

        def example(size: int) -> Any:
            index = torch.arange(size, device=self.device) % rows
            seen = tree_map(lambda x: x.detach()[index] if x.ndim else x, observation)
            # After the first step, a memory depends on the weights.
            memory = tree_map(
                lambda x: x.detach().requires_grad_(x.is_floating_point()).clone(),
                self.initial_memory(size),
            )
            output, _ = self.call(seen, memory)
            refuse_unused_sigma(output, self.settings)
            return distribution_in(output)

        with preserved_globals(self.device):
            if (first := example(2)) is None:
                self.reading = Reading()
                return
            taken = {size for _, x, _ in tensors_in(first) for size in x.shape}
            size = next(size for size in count(7) if size not in taken)
            self.reading = choose_reading(example(size), size, self.width, self.settings)

    def call(self, observation: Tree, memory: Tree) -> tuple[Any, Tree]:
        with as_written():
            if not self.recurrent:
                return with_autograd(self.policy, observation), memory
            return self._split(with_autograd(self.policy, observation, memory))

    def initial_memory(self, rows: int) -> Tree:
        memory = self._initial_state(rows) if self.recurrent else ()
        for x in tensors(memory):
            if x.shape[:1] != (rows,):
                raise ValueError(
                    f"initial_state({rows}) must put trajectories first, found {list(x.shape)}; "
                    "transpose a GRU's or an LSTM's state on its way in and out"
                )
        return self.adopt(memory)

    def adopt(self, tree: Tree) -> Tree:
        """Move to the policy's device, and floats to its dtype."""
        return tree_map(
            lambda x: x.to(self.device, self.dtype if x.is_floating_point() else x.dtype), tree
        )

    def flatten(self, parts: Sequence[Tensor | None]) -> Tensor:
        """One vector from a tensor for each weight. None stands for zero."""
        return flattened(parts, self.weights.values()).detach()

    def unflatten(self, vector: Tensor) -> dict[str, Tensor]:
        parts = zip(self.weights.items(), vector.split(self.sizes), strict=True)
        return {name: part.to(p).view(p.shape) for (name, p), part in parts}

    @contextmanager
    def shifted(self, offset: Tensor | None) -> Iterator[None]:
        """Add `offset` to the parameters for a while.

        Swapping the data reaches every alias of a parameter, and leaves its own storage unwritten.
        """
        saved = {name: p.data for name, p in self.weights.items()}
        try:
            for name, part in () if offset is None else self.unflatten(offset).items():
                self.weights[name].data = saved[name] + part
            yield
        finally:
            for name, data in saved.items():
                self.weights[name].data = data

    @contextmanager
    def isolated(self) -> Iterator[None]:
        """Record gradients whatever the caller's mode is, and undo every side effect."""
        with isolated(self.device, self.snapshots, self.policy):
            validated = distributions_validate()
            # Validation would raise on one NaN trajectory, and wait for the GPU at every step.
            Distribution.set_default_validate_args(False)
            try:
                yield
            finally:
                Distribution.set_default_validate_args(validated)

    @staticmethod
    def _split(returned: Tree) -> tuple[Tree, Tree]:
        if not isinstance(returned, tuple) or len(returned) != 2:
            raise TypeError("a policy with initial_state must return (output, next state)")
        return returned


def _initial_state_of(policy: nn.Module) -> Any:
    """None unless the policy is recurrent. Some wrappers hide the method."""
    parallel = nn.DataParallel, nn.parallel.DistributedDataParallel
    for module in policy.modules():
        if hasattr(module, "initial_state"):
            return module.initial_state
        if isinstance(module, torch.jit.ScriptModule) and len(_arguments_of(module)) > 2:
            raise TypeError(
                "the TorchScript policy takes a memory but has no initial_state; mark that method "
                "with @torch.jit.export"
            )
        if not isinstance(module, parallel) and not is_compiled(module):
            break
    return None


def _arguments_of(module: Any) -> list[Any]:
    """Those that `forward` requires, with `self`."""
    return [x for x in module.forward.schema.arguments if not x.has_default_value()]


def _refuse_coupled_layers(policy: nn.Module) -> None:
    for name, layer in policy.named_modules():
        label = f"layer {name!r} ({type(layer).__name__})"
        if isinstance(layer, BatchNorm) and (layer.training or layer.running_mean is None):
            raise ValueError(
                f"{label} mixes trajectories through batch statistics, so none has a gradient of "
                "its own; call policy.eval(), with running statistics"
            )
        if isinstance(layer, Dropout) and layer.training and layer.p > 0:
            raise ValueError(f"{label} draws new dropout masks in every pass; call policy.eval()")
