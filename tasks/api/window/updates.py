"""What `Window.backward` does with each window: a whole analysis, or only the gradient."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ...core.backward import mixed
from ...core.declining import Attempt
from ...core.devices import device_name
from ...core.distributions import DistParams
from ...estimators.batch import Batch
from ...estimators.block import completed
from ...estimators.damped import ByRule
from ...estimators.protocol import AnyEstimator, Estimator, Mixture, StepwiseMix
from ...estimators.selection import Selection
from ...estimators.stepwise import TotalPropagation
from ...per_sample.replay import Replay
from ...spec.results import Result
from ...spec.settings import METHODS, Named, Settings, known_estimator
from ...spec.stages import run_stages
from ..driver import Driver
from .audit import DeclinedError
from .replay import Rerun
from .source import ClosedWindow, WindowSource

USUAL = ("score", "pathwise", "score_cv", "hybrid")
"""The estimators that share one backward pass through the simulator."""
NEED_A_REPLAY = ("step_search", "profile", "eigenvalues", "trace_probes", "action_hessian")


@dataclass(frozen=True)
class Outcome:
    gradient: Tensor
    result: Result


class Updates:
    """It lasts from window to window, to count them and to keep each mixture's weight."""

    def __init__(self, settings: Settings, every: int, replays: bool) -> None:
        if settings.warmup or settings.start != "reset":
            raise ValueError("a window starts where your loop is, so it takes no warmup or start")
        if settings.max_trajectories is not None:
            raise ValueError("a window has the rows that your loop gives it, and cannot grow")
        if settings.diagnose:
            raise ValueError(
                "a diagnosis needs rollouts of its own; between two windows, call "
                "gradsweep.diagnose(env, policy, start='current')"
            )
        if settings.baseline == "zero_noise":
            raise ValueError(
                "the zero_noise baseline needs a second rollout, and a window simulates nothing; "
                "use baseline='leave_one_out'"
            )
        asked = [name for name in NEED_A_REPLAY if getattr(settings, name)]
        asked += [f"curvature by {x}" for x in settings.curvature or () if x != "pathwise"]
        if asked and not replays:
            raise ValueError(f"{asked[0]} needs more rollouts; give Window the simulator as env")
        self.settings, self.every, self.count = settings, every, 0
        self._alphas: dict[str, float] = {}

    @property
    def due(self) -> bool:
        return self.count % self.every == 0

    def run(self, window: ClosedWindow, choice: str | Named, rerun: Rerun | None) -> Outcome:
        name, settings = self._fitted(window, choice)
        selection, outcome = Selection(settings), None
        chosen, alpha = selection.get(name, window.capabilities), self._alphas.get(name, math.nan)
        known = name in self._alphas and (math.isfinite(alpha) or not isinstance(chosen, Mixture))
        if known and not self.due and settings.clip is None:
            with window.actor.isolated():
                outcome = _unanalysed(window, selection, settings, name, alpha)
        if outcome is None:
            rerun = rerun if _wants_rollouts(settings) else None
            source = WindowSource(window, _measuring(settings, window, rerun), chosen, rerun)
            outcome = self._chosen(run_stages(Driver(source)), name)
        self.count += 1
        return outcome

    def _chosen(self, result: Result, name: str) -> Outcome:
        values, row = result.values, list(result.labels["estimator"]).index(name)
        gradient = values["gradient" if self.settings.clip is None else "clipped_gradient"][row]
        if not np.isfinite(gradient).all():
            raise _declined(name, values["estimator_note"][row] or "its gradient is not finite")
        self._alphas[name] = values["alpha"][row]
        return Outcome(torch.tensor(gradient), result)

    def _fitted(self, window: ClosedWindow, choice: str | Named) -> tuple[str, Settings]:
        """The chosen estimator's name, and settings that measure it in this window."""
        settings, capabilities = self.settings, window.capabilities
        shape = {"trajectories": len(window.trajectories), "horizon": window.trajectories.horizon}
        for key in shape.keys() & settings.model_fields_set:
            if getattr(settings, key) != shape[key]:
                raise ValueError(
                    f"{key} is {getattr(settings, key)}, but this window's is {shape[key]}"
                )
        selection = Selection(settings)
        name = selection.name_of(known_estimator(choice, settings.estimators))
        usual = [x for x in USUAL if x != "score_cv" or capabilities.gaussian]
        listed = settings.estimators or tuple(usual)
        if name not in (selection.listed or usual):
            listed = (*listed, choice)
        direction = settings.direction if "direction" in settings.model_fields_set else choice
        if isinstance(direction, str | Named) and direction is not choice:
            labels = {selection.name_of(x) for x in listed}
            listed = listed if selection.name_of(direction) in labels else (*listed, direction)
        return name, settings.model_copy(
            update=shape | {"estimators": listed, "direction": direction}
        )


def _declined(name: str, reason: str) -> DeclinedError:
    return DeclinedError(f"{name} does not apply to this window: {reason}")


def _unanalysed(
    window: ClosedWindow, selection: Selection, settings: Settings, name: str, alpha: float
) -> Outcome | None:
    """The estimate alone, with the weight `alpha` if it is a mixture. None if it takes
    per-trajectory gradients, to leave out one that is not finite."""
    chosen, trajectories = selection.get(name, window.capabilities), window.trajectories
    if reason := chosen.skip_reason(window.capabilities):
        raise _declined(name, reason)
    plain = isinstance(chosen, Mixture) or (
        chosen.needs_pathwise and not isinstance(chosen, ByRule | TotalPropagation)
    )
    batch = window.batch(settings, chosen, plain)
    if window.served and window.served.name != name:
        return None
    if isinstance(chosen, Mixture):
        parts = (_cotangent(selection.known[x], batch) for x in (chosen.base, "pathwise"))
        weight = torch.tensor(alpha, dtype=torch.float64)
        cotangent = tuple(mixed(weight, *pair) for pair in zip(*parts, strict=True))
    else:
        cotangent = _cotangent(chosen, batch)
    loss, rows = trajectories.loss, len(trajectories)
    gradient = Replay(window.actor, trajectories).total(cotangent) / rows
    values = {
        "loss": loss.mean().item(),
        "loss_se": loss.std().item() / math.sqrt(rows),
        "trajectory_count": rows,
        "parameter_count": len(gradient),
        "device_name": device_name(window.actor.device),
        "simulator_steps": rows * trajectories.horizon,
        "warnings": "\n".join(window.audit.warnings),
    }
    return Outcome(gradient, Result(values)) if (gradient.sum() + loss.sum()).isfinite() else None


def _cotangent(estimator: AnyEstimator, batch: Batch) -> DistParams:
    assert isinstance(estimator, Estimator)
    with Attempt() as attempt:
        found = estimator.cotangent(batch)
        found = found.cotangent if isinstance(found, StepwiseMix) else found
        return completed(estimator.name, found, batch.trajectories)
    raise _declined(estimator.name, attempt.failure)


def _wants_rollouts(settings: Settings) -> bool:
    """The pathwise curvature alone needs none."""
    others = settings.curvature is None or set(settings.curvature) - {"pathwise"}
    return bool(others) or any(getattr(settings, name) for name in NEED_A_REPLAY)


def _measuring(settings: Settings, window: ClosedWindow, rerun: Rerun | None) -> Settings:
    """With the methods for the curvature that this window allows."""
    methods = METHODS if settings.curvature is None else settings.curvature
    if rerun is None:
        methods = tuple(x for x in methods if x == "pathwise")
    elif window.audit.direct:  # The score's formula has no term for a bonus.
        methods = tuple(x for x in methods if x != "score")
    return settings if methods == METHODS else settings.model_copy(update={"curvature": methods})
