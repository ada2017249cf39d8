"""Training: analyse the policy, step on one estimator's gradient, repeat.

An iteration depends only on the settings, its number and the state before it. So a run that is
saved and resumed, in any process, gives the same numbers as one that never stopped.
"""

import io
import math
from collections.abc import Callable
from dataclasses import asdict, fields
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..backends.recording.recorder import RecordingCache
from ..core.autograd import flattened
from ..core.randomness import Purpose, iteration_seed, preserved_globals, seed_globals
from ..curvature.step import Search
from ..curvature.trust import Curvature
from ..estimators.selection import Selection
from ..optimizers import AutoAdam, CurvatureSGD, find_optimizer
from ..optimizers.landscape import Landscape
from ..optimizers.updates import apply_gradient, build_optimizer, require_one_evaluation
from ..spec.findings import Finding
from ..spec.results import Result
from ..spec.settings import ESTIMATORS, Named, Settings
from ..spec.stages import Analysis, run_stages
from ..spec.train_settings import Component, TrainSettings
from ..stats.best_step import BestStep
from ..stats.pool import Pool
from .actor_critic.learner import ActorCritic
from .analysis import plan_analysis
from .driver import Driver
from .landscapes import landscape_of
from .window.audit import DeclinedError
from .window.descent import Descent

Loader = Callable[[str], Callable[..., Any]]
Transform = Callable[[Tensor], Tensor]

# Not `iterations`: raising that must continue a run on the backend that it had.
_REPEATS = 8
_LAST_RATE = 1e-5
_NO_SECOND_ORDER = {
    "curvature": (),
    "step_search": False,
    "profile": 0,
    "eigenvalues": 0,
    "trace_probes": 0,
    "action_hessian": False,
    "diagnose": False,
}
_SECOND_ORDER = {"direction"} | {
    field.name for record in (Curvature, BestStep, Search) for field in fields(record)
}


class NoGradientError(ValueError):
    """The estimator to step on has no finite value."""


def _no_loader(name: str) -> Callable[..., Any]:
    raise ValueError(f"only a workflow can name {name!r}; in Python, pass the object itself")


def _arguments(component: Component) -> Component:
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
        recordings: RecordingCache | None = None,
    ) -> None:
        self.env, self.policy, self.value, self.train = env, policy, value, train
        self.iteration, self.recordings = 0, recordings or RecordingCache()
        self.pool = Pool(settings.pool)
        self.failures: tuple[Finding, ...] | None = None
        """Of the quick checks, which run once and count for every iteration."""
        self.parameters = [p for p in policy.parameters() if p.requires_grad]
        if not self.parameters:
            raise ValueError("the policy has no trainable parameters")
        if optimizer is None:
            name = train.optimizer["name"]
            factory = load(name) if ":" in name else find_optimizer(name)
            optimizer = build_optimizer(factory, self.parameters, _arguments(train.optimizer))
        require_one_evaluation(optimizer)
        if transform is None and train.transform is not None:
            transform = load(train.transform["name"])(**_arguments(train.transform))
        self.optimizer, self.transform = optimizer, transform
        if train.schedule and not all("lr" in group for group in optimizer.param_groups):
            raise ValueError(f"{type(optimizer).__name__} has no learning rate for a `schedule`")
        self.learner: ActorCritic | None = None
        if train.critic is not None:
            changes = transform and partial(_transformed, transform)
            descent = Descent(optimizer, train.max_norm, train.reuse, changes)
            self.settings = settings
            self.learner = ActorCritic(
                env, policy, value, settings, train, descent, self.recordings
            )
            return
        listed = settings.estimators or ("hybrid",)
        self.estimator, self.settings = self._fitted(
            settings, train.estimator or ("hybrid" if "hybrid" in listed else listed[0])
        )

    @property
    def finished(self) -> bool:
        return self.iteration >= self.train.iterations

    @property
    def resumable(self) -> bool:
        """Whether `state` holds all that the next iteration depends on."""
        return self.learner is None or self.learner.runner.saved_simulator() is not None

    def step(self, microbatches: int = 1) -> Result:
        """Measure the policy as it is, then update it. A failed analysis changes nothing."""
        seed = iteration_seed(self.settings.seed, self.iteration)
        device, before = self.parameters[0].device, _flat(self.parameters)
        self._follow_the_schedule()
        with preserved_globals(device):
            seed_globals(seed % 2**32, device)  # For a user's transform or optimizer.
            if self.learner is None:
                result = self._analyze_and_update(seed, microbatches)
            else:
                result = self._update_with_critic(self.learner, seed)
        self.iteration += 1
        return result | Result({"update_norm": float((_flat(self.parameters) - before).norm())})

    def close(self) -> None:
        """Leave on the policy all that it needs to act."""
        if self.learner is not None:
            self.learner.close()

    def state(self) -> bytes:
        """All that `restore` needs. `torch.load(..., weights_only=True)` reads it."""
        state = {name: part.state_dict() for name, part in self._parts().items()}
        if self.learner is not None:
            state["policy"] |= self.learner.statistics_of(self.policy)
        state |= self.pool.state_dict()
        buffer = io.BytesIO()
        failures = [asdict(x) for x in self.failures or ()]
        torch.save({"iteration": self.iteration, "failures": failures, **state}, buffer)
        return buffer.getvalue()

    def restore(self, content: bytes) -> None:
        state = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
        for name in self.learner.statistics_of(self.policy) if self.learner else ():
            del state["policy"][name]
        for name, part in self._parts().items():
            part.load_state_dict(state[name])
        self.iteration = state["iteration"]
        self.pool.load_state_dict(state)
        self.failures = tuple(Finding(**x) for x in state.get("failures", ()))

    def _follow_the_schedule(self) -> None:
        if self.train.schedule:
            others = self.learner.critic.optimizer.param_groups if self.learner else []
            for group in self.optimizer.param_groups + others:
                first = group.setdefault("initial_lr", group["lr"])
                passed = min(self.iteration / self.train.schedule, 1)
                group["lr"] = first + passed * (min(first, _LAST_RATE) - first)

    def _analyze_and_update(self, seed: int, microbatches: int) -> Result:
        check = self.settings.check and self.iteration == 0
        settings = self.settings.model_copy(update={"seed": seed, "check": check})
        result, gradient, guidance = self._measure(settings, microbatches)
        if isinstance(self.optimizer, AutoAdam) and self.optimizer.rate is None:
            guidance["landscape"], steps = self._landscape(settings, microbatches)
            result |= Result({"simulator_steps": result.values["simulator_steps"] + steps})
        loss = float(result.values["loss"])
        apply_gradient(self.optimizer, self.parameters, gradient, loss, guidance)
        self.pool.add(result)
        return result

    def _update_with_critic(self, learner: ActorCritic, seed: int) -> Result:
        if self.failures is None:
            self.failures = learner.check()
        try:
            result = learner.step(seed, self.failures)
        except (DeclinedError, FloatingPointError) as error:
            raise NoGradientError(f"at iteration {self.iteration}, {error}") from error
        # The gradients would be NaN in most iterations, and take far more room than all else.
        return _without(result, {*_SECOND_ORDER, "gradient"})

    def _parts(self) -> dict[str, Any]:
        parts: dict[str, Any] = {"policy": self.policy, "optimizer": self.optimizer}
        parts |= {"transform": self.transform, "critic": self.learner}
        return {name: part for name, part in parts.items() if hasattr(part, "state_dict")}

    def _measure(
        self, settings: Settings, microbatches: int
    ) -> tuple[Result, Tensor, dict[str, Any]]:
        """The analysis, the gradient to step on, and the keywords of the optimizer's step."""
        guided = isinstance(self.optimizer, CurvatureSGD)
        due = self.iteration % self.train.curvature_every == 0
        # A clipped or transformed gradient points elsewhere, so its curvature takes a second pass.
        redirected = guided and (settings.clip is not None or self.transform is not None)
        result = self._analyze(settings, microbatches, with_curvature=due and not redirected)
        estimate, noise = self._estimate(result)
        undo = self.state() if due and redirected else None
        gradient = estimate if self.transform is None else _transformed(self.transform, estimate)
        seen = {name: result.values[name] for name in ("loss", "loss_se")}
        if math.isnan(seen["loss_se"]) and "loss_std" in result.values:
            # An unseen fall is no reason to keep a step that raised the loss.
            seen["loss_se"] = result.values["loss_std"] / result.values["trajectory_count"] ** 0.5
        if not guided:
            return result, gradient, seen if isinstance(self.optimizer, AutoAdam) else {}
        if self.transform is not None and gradient.any():
            # The step's length needs the true slope, so a transform sets only the direction.
            gradient = gradient * (gradient @ estimate) / (gradient @ gradient)
            noise *= float(gradient.norm() / estimate.norm()) ** 2
        if undo is not None and gradient.any():
            along = settings.model_copy(update={"direction": tuple(gradient.tolist())})
            try:
                second = self._analyze(along, microbatches, with_curvature=True)
            except BaseException:
                self.restore(undo)
                raise
            steps = result.values["simulator_steps"] + second.values["simulator_steps"]
            result = Result({**second.values, "simulator_steps": steps}, second.labels)
        measured = {"curvature": result.values.get("curvature", math.nan)} if due else {}
        return result, gradient, {"noise": noise, **measured, **seen}

    def _analyze(self, settings: Settings, microbatches: int, with_curvature: bool) -> Result:
        if not with_curvature:
            settings = settings.model_copy(update=_NO_SECOND_ORDER)
        analysis = self._plan(settings, microbatches)
        result, self.failures = run_stages(analysis), analysis.check()
        # Absent, because "unresolved" would say that it had been tried.
        return result if with_curvature else _without(result, _SECOND_ORDER)

    def _plan(self, settings: Settings, microbatches: int) -> Analysis:
        return plan_analysis(
            self.env,
            self.policy,
            settings,
            value=self.value,
            microbatches=microbatches,
            recordings=self.recordings,
            failures=self.failures,
            earlier=self.pool.updates,
            repeats=_REPEATS,
        )

    def _landscape(self, settings: Settings, microbatches: int) -> tuple[Landscape | None, int]:
        """On one block of noise that the gradient did not see, and its steps. Routing has none."""
        analysis = self._plan(settings, microbatches)
        if not isinstance(analysis, Driver):
            return None, 0
        with analysis.source.replaying() as simulator:
            trajectories = simulator.trajectories(simulator.keys(0, Purpose.PROFILE))
        return landscape_of(analysis.actor, trajectories), simulator.usage.steps

    def _estimate(self, result: Result) -> tuple[Tensor, float]:
        """The chosen estimator's gradient, and the variance of that estimate."""
        names, name, values = list(result.labels["estimator"]), self.estimator, result.values
        if name == "hybrid" and name not in names:  # With no pathwise gradient it is `score`.
            name = "score"
        if name not in names:
            raise ValueError(f"cannot train on {name}: here only {', '.join(names)} are measured")
        row, prefix = names.index(name), "" if self.settings.clip is None else "clipped_"
        gradient = torch.tensor(np.asarray(values[f"{prefix}gradient"][row]), dtype=torch.float64)
        if not gradient.isfinite().all():
            note = values["estimator_note"][row] if "estimator_note" in values else ""
            remedy = "; training has diverged, so take shorter steps" if self.iteration else ""
            cause = f" ({note})" if note else ""
            raise NoGradientError(
                f"{name} has no finite gradient at iteration {self.iteration}{cause}{remedy}"
            )
        return gradient, float(values[f"{prefix}variance"][row] / values["trajectory_count"])

    def _fitted(self, settings: Settings, choice: str | Named) -> tuple[str, Settings]:
        """The chosen estimator's name, and settings that measure it and the curvature along it."""
        selection = Selection(settings)
        name = selection.name_of(choice)
        if name not in (selection.listed or ESTIMATORS):
            listed = settings.estimators or ("score", "pathwise")
            settings = settings.model_copy(update={"estimators": (*listed, choice)})
        if selection.direction == "hybrid":
            settings = settings.model_copy(update={"direction": name})
        elif selection.direction != name and isinstance(self.optimizer, CurvatureSGD):
            raise ValueError(
                f"curvature_sgd needs the curvature along the {name} gradient that it steps on; "
                "leave `direction` out, or name another optimizer"
            )
        return name, settings


def _without(result: Result, names: set[str]) -> Result:
    return Result({k: v for k, v in result.values.items() if k not in names}, result.labels)


@torch.no_grad()
def _flat(parameters: list[nn.Parameter]) -> Tensor:
    return flattened(parameters, parameters).double()


def _transformed(transform: Transform, gradient: Tensor) -> Tensor:
    changed = transform(gradient.clone())
    if not isinstance(changed, Tensor) or changed.shape != gradient.shape:
        found = list(changed.shape) if isinstance(changed, Tensor) else type(changed).__name__
        raise ValueError(f"a transform must return a tensor [{len(gradient)}], found {found}")
    if not changed.isfinite().all():
        raise ValueError("the transform returned a NaN or infinite gradient")
    return changed.detach().to(gradient)
