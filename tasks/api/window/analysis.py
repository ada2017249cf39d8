"""What `Window.backward` does with each window: a whole analysis, or only the gradient."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ...core.declining import Attempt
from ...curvature.trust import Curvature
from ...diagnosis.advice import advice
from ...estimators.estimate import Estimate, estimate
from ...estimators.protocol import Mixture
from ...estimators.selection import Selection
from ...spec.results import Result
from ...spec.settings import Named, Settings, known_estimator
from ...stats.best_step import BestStep
from .audit import DeclinedError
from .gradients import Gradients
from .own_curvature import own_curvature
from .replay import Replay

USUAL = ("score", "pathwise", "score_cv", "hybrid")
"""The estimators that share one backward pass through the simulator."""
NEED_A_REPLAY = ("step_search", "profile", "eigenvalues", "trace_probes", "action_hessian")


@dataclass(frozen=True)
class Outcome:
    gradient: Tensor
    result: Result


class WindowAnalysis:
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

    def run(self, gradients: Gradients, choice: str | Named, replay: Replay | None) -> Outcome:
        name, settings = self._fitted(gradients, choice)
        selection = Selection(settings)
        mixes = isinstance(selection.get(name, gradients.capabilities), Mixture)
        alpha, outcome = self._alphas.get(name, math.nan), None
        if not self.due and name in self._alphas and (math.isfinite(alpha) or not mixes):
            with gradients.actor.isolated():
                outcome = _unanalysed(gradients, gradients.mean(selection, settings, name, alpha))
        outcome = outcome or self._analysed(gradients, settings, name, replay)
        self.count += 1
        return outcome

    def _analysed(
        self, gradients: Gradients, settings: Settings, name: str, replay: Replay | None
    ) -> Outcome:
        actor, selection = gradients.actor, Selection(settings)
        with actor.isolated():
            stats = gradients.summarise(selection, settings, name)
        precision = 100 * torch.finfo(actor.dtype).eps
        found = estimate(stats, selection, settings, actor.sizes, precision, advice(settings))
        values, row = found.result.values, list(found.result.labels["estimator"]).index(name)
        gradient = values["gradient" if settings.clip is None else "clipped_gradient"][row]
        if not np.isfinite(gradient).all():
            reason = values["estimator_note"][row] or "its gradient is not finite"
            raise DeclinedError(f"{name} does not apply to this window: {reason}")
        self._alphas[name] = values["alpha"][row]

        found = replace(found, warnings=(*gradients.audit.warnings, *found.warnings))
        unit = np.full(len(gradient), np.nan) if found.direction is None else found.direction
        own = {"direction": unit, "warnings": "\n".join(found.warnings)}
        result = found.result | Result(own, {"tensor": list(actor.weights)})
        if replay is None or not _wants_rollouts(settings):
            result |= own_curvature(gradients, found, stats, selection, settings)
        else:
            result |= _replayed(replay, found, settings)
        return Outcome(torch.tensor(gradient), result | _counts(gradients, replay))

    def _fitted(self, gradients: Gradients, choice: str | Named) -> tuple[str, Settings]:
        """The chosen estimator's name, and settings that measure it in this window."""
        settings, capabilities = self.settings, gradients.capabilities
        shape = {"trajectories": len(gradients.trajectories)}
        shape["horizon"] = gradients.trajectories.horizon
        for key in shape.keys() & settings.model_fields_set:
            if getattr(settings, key) != shape[key]:
                raise ValueError(
                    f"{key} is {getattr(settings, key)}, but this window's is {shape[key]}"
                )
        size = sum(gradients.actor.sizes)
        if isinstance(settings.direction, tuple) and len(settings.direction) != size:
            raise ValueError(f"direction needs {size} entries, found {len(settings.direction)}")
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


def _unanalysed(gradients: Gradients, gradient: Tensor | None) -> Outcome | None:
    if gradient is None:
        return None
    loss = gradients.trajectories.loss
    values = {"loss": loss.mean().item(), "loss_se": loss.std().item() / math.sqrt(len(loss))}
    warnings = Result({"warnings": "\n".join(gradients.audit.warnings)})
    return Outcome(gradient, Result(values) | _counts(gradients) | warnings)


def _wants_rollouts(settings: Settings) -> bool:
    """The pathwise curvature alone needs none."""
    others = settings.curvature is None or set(settings.curvature) - {"pathwise"}
    return bool(others) or any(getattr(settings, name) for name in NEED_A_REPLAY)


def _replayed(replay: Replay, found: Estimate, settings: Settings) -> Result:
    """A replay that differs from the loop costs the curvature, but never the gradient."""
    with Attempt() as attempt:
        return replay.analyse(found, settings)
    unresolved = Result.of(Curvature(attempt.failure)) | Result.of(BestStep(attempt.failure))
    return unresolved | Result({"warnings": "\n".join([*found.warnings, attempt.failure])})


def _counts(gradients: Gradients, replay: Replay | None = None) -> Result:
    trajectories, again = gradients.trajectories, replay.steps if replay else 0
    return Result(
        {
            "trajectory_count": len(trajectories),
            "parameter_count": sum(gradients.actor.sizes),
            "simulator_steps": len(trajectories) * trajectories.horizon + again,
        }
    )
