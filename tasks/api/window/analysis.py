"""What `Window.backward` does with each window: a whole analysis, or only the gradient."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...estimators.estimate import estimate
from ...estimators.protocol import Mixture
from ...estimators.selection import Selection
from ...spec.results import Result
from ...spec.settings import Named, Settings, known_estimator
from .audit import DeclinedError
from .gradients import Gradients

USUAL = ("score", "pathwise", "score_cv", "hybrid")
"""The estimators that share one backward pass through the simulator."""


@dataclass(frozen=True)
class Outcome:
    gradient: Tensor
    result: Result


class WindowAnalysis:
    """It lasts from window to window, to count them and to keep each mixture's weight."""

    def __init__(
        self, settings: Settings, every: int, env: Any, step: Callable[..., Any] | None
    ) -> None:
        if settings.warmup:
            raise ValueError("a window starts where your loop is, so it takes no warmup")
        if settings.baseline == "zero_noise":
            raise ValueError(
                "the zero_noise baseline needs a second rollout, and a window simulates nothing; "
                "use baseline='leave_one_out'"
            )
        self.settings, self.every, self.count = settings, every, 0
        self._alphas: dict[str, float] = {}

    @property
    def due(self) -> bool:
        return self.count % self.every == 0

    def begin(self) -> None:
        pass

    def run(self, gradients: Gradients, choice: str | Named) -> Outcome:
        name, settings = self._fitted(gradients, choice)
        selection = Selection(settings)
        mixes = isinstance(selection.get(name, gradients.capabilities), Mixture)
        alpha, outcome = self._alphas.get(name, math.nan), None
        with gradients.actor.isolated():
            if not self.due and (math.isfinite(alpha) or not mixes):
                outcome = _unanalysed(gradients, gradients.mean(selection, settings, name, alpha))
            outcome = outcome or self._analysed(gradients, selection, settings, name)
        self.count += 1
        return outcome

    def _analysed(
        self, gradients: Gradients, selection: Selection, settings: Settings, name: str
    ) -> Outcome:
        actor = gradients.actor
        stats = gradients.summarise(selection, settings, name)
        found = estimate(
            stats, selection, settings, actor.sizes, 100 * torch.finfo(actor.dtype).eps
        )
        values, row = found.result.values, list(found.result.labels["estimator"]).index(name)
        gradient = values["gradient" if settings.clip is None else "clipped_gradient"][row]
        if not np.isfinite(gradient).all():
            reason = values["estimator_note"][row] or "its gradient is not finite"
            raise DeclinedError(f"{name} does not apply to this window: {reason}")
        self._alphas[name] = values["alpha"][row]
        unit = np.full(len(gradient), np.nan) if found.direction is None else found.direction
        warnings = "\n".join([*gradients.audit.warnings, *found.warnings])
        own = Result({"direction": unit, "warnings": warnings}, {"tensor": list(actor.weights)})
        return Outcome(torch.tensor(gradient), found.result | _counts(gradients) | own)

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
        selection = Selection(settings)
        name = selection.name_of(known_estimator(choice, settings.estimators))
        usual = [x for x in USUAL if x != "score_cv" or capabilities.gaussian]
        listed = settings.estimators or tuple(usual)
        if name not in (selection.listed or usual):
            listed = (*listed, choice)
        direction = settings.direction if "direction" in settings.model_fields_set else choice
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


def _counts(gradients: Gradients) -> Result:
    trajectories = gradients.trajectories
    return Result(
        {
            "trajectory_count": len(trajectories),
            "parameter_count": sum(gradients.actor.sizes),
            "simulator_steps": len(trajectories) * trajectories.horizon,
        }
    )
