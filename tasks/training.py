"""Training: analyse the policy, step on one estimator's gradient, repeat.

An iteration depends only on the settings, its number and the state before it. So a run that is
saved and resumed, in any process, gives the same numbers as one that never stopped.
"""

import io
import math
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .analysis import prepare
from .optimizers import CurvatureSGD, find_optimizer
from .results import GradsweepWarning, Result
from .settings import Settings
from .stages import run_stages
from .train_settings import TrainSettings
from .updates import apply_gradient, build_optimizer, require_one_evaluation

if TYPE_CHECKING:
    import xarray

Loader = Callable[[str], Callable[..., Any]]
Transform = Callable[[Tensor], Tensor]


def iteration_seed(seed: int, iteration: int) -> int:
    """Fresh noise for each iteration. With `seed + iteration`, neighbouring seeds would share it."""
    state = np.random.SeedSequence(seed, spawn_key=(iteration,)).generate_state(1, np.uint64)
    return int(state[0]) >> 1


def _no_loader(name: str) -> Callable[..., Any]:
    raise ValueError(f"only a workflow can name {name!r}; in Python, pass the object itself")


def _arguments(component: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in component.items() if key != "name"}


class Training:
    """A policy that is being optimised in place.

    `load` turns a `file.py:factory` name in `train` into the factory. A ready `optimizer` or
    `transform` takes the place of the one that `train` names.
    """

    def __init__(
        self,
        env: Any,
        policy: nn.Module,
        settings: Settings,
        train: TrainSettings,
        *,
        value: Any = None,
        load: Loader = _no_loader,
        optimizer: Optimizer | None = None,
        transform: Transform | None = None,
    ) -> None:
        self.env, self.policy, self.value, self.train = env, policy, value, train
        self.iteration = 0
        self.parameters = [p for p in policy.parameters() if p.requires_grad]
        if optimizer is None:
            name = train.optimizer["name"]
            factory = load(name) if ":" in name else find_optimizer(name)
            optimizer = build_optimizer(factory, self.parameters, _arguments(train.optimizer))
        require_one_evaluation(optimizer)
        if transform is None and train.transform is not None:
            transform = load(train.transform["name"])(**_arguments(train.transform))
        self.optimizer, self.transform = optimizer, transform
        self.settings = self._fitted(settings)

    @property
    def finished(self) -> bool:
        return self.iteration >= self.train.iterations

    def step(self, pieces: int = 1) -> Result:
        """Analyse the policy as it is, then update it. A failed analysis changes nothing."""
        seed = iteration_seed(self.settings.seed, self.iteration)
        changes: dict[str, Any] = {
            "seed": seed,
            "check": self.settings.check and not self.iteration,
        }
        guided = isinstance(self.optimizer, CurvatureSGD)
        measures = guided and getattr(self.optimizer, "wants_curvature")
        altered = self.transform is not None or self.settings.clip is not None
        if guided and (altered or not measures):
            changes["curvature"] = ()
        result = self._analyze(changes, pieces)
        row = self._row(result)
        values = dict(result.values)
        name = "gradient" if self.settings.clip is None else "clipped_gradient"
        gradient = torch.tensor(np.asarray(values[name])[row], dtype=torch.float64)
        if not gradient.isfinite().all():
            raise ValueError(self._no_gradient(result, row))
        before = _flat(self.parameters)
        with torch.random.fork_rng():
            torch.manual_seed(seed)  # A user's transform or optimizer may draw random numbers.
            if self.transform is not None:
                gradient = _transformed(self.transform, gradient)
            extra = {}
            if guided:
                extra["noise"] = float(values["variance"][row] / values["trajectory_count"])
            if measures:
                extra["curvature"] = float(values.get("curvature", math.nan))
            apply_gradient(self.optimizer, self.parameters, gradient, values["loss"], **extra)
        self.iteration += 1
        values["update_norm"] = float((_flat(self.parameters) - before).norm())
        return Result(values, result.labels)

    def _fitted(self, settings: Settings) -> Settings:
        estimator, reported = self.train.estimator, settings.estimators
        if estimator is None:
            return settings
        if reported is not None and estimator not in reported:
            reported = (*reported, estimator)
        return settings.model_copy(update={"estimators": reported, "direction": estimator})

    def _analyze(self, changes: dict[str, Any], pieces: int) -> Result:
        settings = self.settings.model_copy(update=changes)
        return run_stages(prepare(self.env, self.policy, settings, value=self.value, pieces=pieces))

    def _row(self, result: Result) -> int:
        names = list(result.labels["estimator"])
        return names.index(self.train.estimator or ("hybrid" if "hybrid" in names else names[0]))

    def _no_gradient(self, result: Result, row: int) -> str:
        return f"{result.labels['estimator'][row]} has no finite gradient"

    def state(self) -> bytes:
        """All that `restore` needs. `torch.load(..., weights_only=True)` reads it."""
        state = {name: part.state_dict() for name, part in self._stateful().items()}
        buffer = io.BytesIO()
        torch.save({"iteration": self.iteration, **state}, buffer)
        return buffer.getvalue()

    def restore(self, content: bytes) -> None:
        state = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
        for name, part in self._stateful().items():
            part.load_state_dict(state[name])
        self.iteration = state["iteration"]

    def _stateful(self) -> dict[str, Any]:
        parts = {"policy": self.policy, "optimizer": self.optimizer, "transform": self.transform}
        return {name: part for name, part in parts.items() if hasattr(part, "state_dict")}


def _flat(parameters: list[nn.Parameter]) -> Tensor:
    return torch.cat([p.detach().to("cpu", torch.float64).flatten() for p in parameters])


def _transformed(transform: Transform, gradient: Tensor) -> Tensor:
    return transform(gradient)
