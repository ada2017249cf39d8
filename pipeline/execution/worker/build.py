"""From a cell to its environment, policy and value function."""

import sys
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ....tasks.adapters import is_flax_module
from ....tasks.adapters.jax_policy import JaxPolicy
from ....tasks.checkpoints import load_checkpoint
from ....tasks.core.machine import share_gpu_with_jax
from ....tasks.core.placement import draws_on_host
from ....tasks.core.randomness import seed_globals
from ....tasks.environments import action_size, observation_size
from ....tasks.environments.sizes import example_observation
from ....tasks.spec.settings import Settings
from ....tasks.spec.train_settings import TrainSettings
from ...errors import RunError
from ...workflow import imports
from ...workflow.files import File
from ...workflow.grid import Cell
from ...workflow.signatures import OFFERED, forwards, named_parameters
from .device import Components, chosen_device

Locate = Callable[[File], str]

# A module that sets the default dtype does so once, but every cell that uses it must see that.
_dtype_on_import: dict[tuple[str, int], torch.dtype] = {}


def build(cell: Cell) -> Components:
    """Build a cell in this process, as a worker would."""

    @cache
    def on(device: str) -> Components:
        builder = Builder(cell, lambda file: file.path, device)
        return builder.components(builder.env())

    return on(chosen_device(cell.device, on))


class Builder:
    """`locate` gives a path on this machine at which a file of the workflow can be read."""

    def __init__(self, cell: Cell, locate: Locate, device: str = "cpu") -> None:
        if device == "cuda" and not torch.cuda.is_available():
            raise RunError("`device` is cuda, but a worker has no GPU that torch can use")
        self.cell, self.device = cell, device
        self.locate: Locate = lambda file: file.unpacked(locate(file))
        self.torch_device = torch.empty(0, device=self.device).device  # With the GPU's index.
        self.dtype = getattr(torch, cell.dtype) if cell.dtype else None
        self._estimators: dict[str, object] = {}
        share_gpu_with_jax()
        imports.install(cell.needs)
        self.found = {role: self._find(factory.target) for role, factory in cell.factories.items()}

    def env(self) -> Any:
        return self._call("env", None)

    def components(self, env: Any) -> Components:
        """The policy and the value function that go with this environment."""
        policy = self._module("policy", env)
        if not isinstance(policy, nn.Module):
            raise TypeError(f"the policy's factory must return a Module, found {type(policy)}")
        if self.cell.checkpoint:
            policy = self._placed(self._loaded(policy, self.locate(self.cell.checkpoint)))
        value = self._module("value", env) if "value" in self.found else None
        return Components(env, policy, value, self._settings())

    def train_settings(self) -> TrainSettings:
        assert self.cell.train is not None
        changes = {"estimator": self._estimator("train.estimator", self.cell.train.estimator)}
        for name in ("optimizer", "transform"):
            if factory := self.cell.factories.get(role := f"train.{name}"):
                changes[name] = {"name": factory.target, **self.arguments(role)}
        return self.cell.train.model_copy(update=changes)

    def arguments(self, role: str, env: Any = None) -> dict[str, Any]:
        """The workflow's arguments, and those of gradsweep's that the signature names."""
        settings, train = self.cell.settings, self.cell.train
        # With a critic the whole batch is one window, and cannot be split into blocks.
        whole = train and train.critic and "trajectories" in settings.model_fields_set
        rows = settings.trajectories if whole else min(settings.block, settings.trajectories)
        offers: dict[str, Callable[[], Any]] = {
            "num_envs": lambda: getattr(env, "num_envs", rows),
            "horizon": lambda: settings.horizon,
            "device": lambda: self.device,
            "dtype": lambda: self.dtype or torch.get_default_dtype(),
            "observation_size": lambda: observation_size(env),
            "action_size": lambda: action_size(env),
        }
        arguments: dict[str, Any] = self._located(self.cell.factories[role].arguments)
        for name, parameter in (named_parameters(self.found[role]) or {}).items():
            keeps_default = (
                name == "dtype" and not self.dtype and parameter.default is not parameter.empty
            )
            if name in OFFERED.get(role, ()) and name not in arguments and not keeps_default:
                arguments[name] = offers[name]()
        # Without it, rewarped's simulators would take their base class's default, a GPU.
        if role == "env" and "device" not in arguments and forwards(self.found[role], "device"):
            arguments["device"] = self.device
        return arguments

    def seed_generators(self, seed: int) -> None:
        seed_globals(seed % 2**32, self.torch_device)

    def _settings(self) -> Settings:
        """With the user's estimators and backend in place of the texts that name them."""
        settings = self.cell.settings
        listed = enumerate(settings.estimators or ())
        changes = {
            "estimators": tuple(self._estimator(f"estimators[{k}]", x) for k, x in listed) or None,
            "direction": self._estimator("direction", settings.direction),
            "backend": self.found.get("backend", settings.backend),
        }
        return settings.model_copy(update=changes)

    def _estimator(self, role: str, choice: Any) -> Any:
        """A factory that several settings name is called once."""
        if role in self.found and choice not in self._estimators:
            self._estimators[choice] = self._call(role, None)
        return self._estimators[choice] if role in self.found else choice

    def _call(self, role: str, env: Any) -> Any:
        arguments = self.arguments(role, env)
        self.seed_generators(self.cell.settings.seed)
        return self.found[role](**arguments)

    def _module(self, role: str, env: Any) -> Any:
        with draws_on_host():  # So that workers with a GPU and without one build the same weights.
            module = self._call(role, env)
        if is_flax_module(module):
            from ....tasks.adapters.jax.flax_modules import initialised

            variables = initialised(module, example_observation(env), self.cell.settings.seed)
            module = JaxPolicy.from_flax(module, variables)
        return self._placed(module)

    def _loaded(self, policy: nn.Module, path: str) -> nn.Module:
        if loader := self.found.get("checkpoint.loader"):
            loaded = loader(policy, path)
            if isinstance(loaded, nn.Module):
                return loaded
            # What `load_state_dict` returns is a tuple of another type.
            if isinstance(loaded, Mapping) or type(loaded) in (tuple, list) or callable(loaded):
                raise TypeError(
                    f"the checkpoint's loader returned a {type(loaded).__name__}, which would not "
                    "be used; fill the policy in place and return nothing, or return a Module"
                )
            return policy
        if Path(path).is_dir():
            raise ValueError("the checkpoint is a folder, which needs `policy: brax` or a `loader`")
        content = Path(path).read_bytes()
        return load_checkpoint(
            policy, content, unpickle=self.cell.unpickle, ignore=self.cell.ignore
        )

    def _placed(self, module: Any) -> Any:
        return module.to(self.device, self.dtype) if isinstance(module, nn.Module) else module

    def _located(self, value: Any) -> Any:
        """Always a copy, since a factory may change the lists that it is given."""
        if isinstance(value, Mapping):
            return {key: self._located(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._located(item) for item in value]
        return self.locate(value) if isinstance(value, File) else value

    def _find(self, target: str) -> Callable[..., Any]:
        module = target.partition(":")[0]
        before = torch.get_default_dtype()
        if module not in sys.modules:
            self.seed_generators(0)  # What a module draws on import must not vary by worker.
        found = imports.find(target)
        key = (module, imports.version())
        if torch.get_default_dtype() != before:
            _dtype_on_import[key] = torch.get_default_dtype()
        torch.set_default_dtype(_dtype_on_import.get(key, before))
        return found
