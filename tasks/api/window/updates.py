"""What becomes of each window: a gradient or an update, with or without a whole analysis."""

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...backends.graph import ONLY_ONCE
from ...core.backward import mixed
from ...core.declining import Attempt
from ...core.devices import device_name
from ...core.distributions import DistParams
from ...core.trajectories import Trajectories
from ...estimators.batch import Batch
from ...estimators.block import completed
from ...estimators.damped import ByRule
from ...estimators.protocol import AnyEstimator, Estimator, Mixture, StepwiseMix
from ...estimators.selection import Selection
from ...estimators.stepwise import TotalPropagation
from ...optimizers.reuse import UsualStd
from ...per_sample.replay import Replay
from ...spec.capabilities import Capabilities
from ...spec.errors import GradsweepWarning
from ...spec.results import Result
from ...spec.settings import METHODS, NEED_A_REPLAY, Named, Settings, known_estimator
from ...spec.stages import run_stages
from ...stats.answer import HEAVY_TAILS
from ...stats.losses import Losses
from ...stats.pool import Pool
from ..driver import Driver
from ..source import Passes, TrajectorySource
from .audit import DeclinedError
from .descent import Descent
from .replay import Rerun
from .source import ClosedWindow, WindowSource

if TYPE_CHECKING:
    import xarray

USUAL = ("score", "pathwise", "score_cv", "hybrid")
"""The estimators that share one backward pass through the simulator."""


@dataclass(frozen=True)
class Finished:
    """A window that has been simulated."""

    trajectories: Trajectories
    capabilities: Capabilities
    source: Callable[[Settings, AnyEstimator], TrajectorySource]
    """From the settings of an analysis, and the estimator that has the first backward pass."""

    @classmethod
    def of(cls, window: ClosedWindow, rerun: Rerun | None) -> "Finished":
        def source(settings: Settings, chosen: AnyEstimator) -> WindowSource:
            wanted = rerun if _wants_rollouts(settings) else None
            return WindowSource(window, _measuring(settings, window, wanted), chosen, wanted)

        return cls(window.trajectories, window.capabilities, source)


class _Chosen(NamedTuple):
    name: str
    estimator: AnyEstimator
    parts: list[AnyEstimator]
    """A mixture's base and pathwise, or else the estimator itself."""


class Updates:
    """It lasts from window to window, to count and pool them, and to keep each mixture's weight
    and the first window's std."""

    def __init__(self, settings: Settings, replays: bool) -> None:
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
        self.settings, self.count = settings, 0
        self._alphas: dict[str, float] = {}
        self._pool, self._usual = Pool(settings.pool), UsualStd()

    def gradient(self, window: Finished, choice: str | Named, every: int) -> tuple[Tensor, Result]:
        """The estimate, and the results. Every so many windows are analysed."""
        source, chosen, due = self._plan(window, choice, every)
        gradient, trajectories = torch.tensor(math.nan), window.trajectories
        if not due and self.settings.clip is None:
            parts, result = _unanalysed(source, chosen)
            if parts and trajectories.loss.isfinite().all():
                with source.actor.isolated():
                    total = Replay(source.actor, trajectories).total(self._mixed(chosen, parts))
                gradient = total / len(trajectories)
        if not gradient.isfinite().all():  # An analysis leaves out the rows that are not finite.
            gradient, result = self._analysed(source, chosen)
        self.count += 1
        return gradient, result

    def update(self, window: Finished, choice: str | Named, every: int, descent: Descent) -> Result:
        """Step on the estimate. An analysis changes no step, except by a mixture's weight."""
        if self.settings.clip is not None:
            raise ValueError("an update takes no `clip`; step on trajectory_clip(norm) instead")
        source, chosen, due = self._plan(window, choice, every)
        parts, result = _unanalysed(source, chosen)
        if not parts:
            raise _declined(chosen.name, ONLY_ONCE)
        if due:
            _, result = self._analysed(source, chosen)
        cotangent, trajectories = self._mixed(chosen, parts), window.trajectories
        numbers = trajectories.costs, *cotangent, *trajectories.dist_params
        finite = torch.stack([x.flatten(1).isfinite().all(1) for x in numbers]).all(0)
        if lost := int((~finite).sum()):
            if lost == len(finite):
                raise _declined(chosen.name, "its gradient is not finite")
            trajectories = trajectories.where(finite)
            cotangent = tuple(x[finite] for x in cotangent)
            note = f"{lost} of {len(finite)} rows are not finite, and were left out"
            lines = [*filter(None, [result.values["warnings"]]), *[note] * (not due)]
            result |= Result({"warnings": "\n".join(lines)})
        result |= Result(descent(source.actor, trajectories, cotangent, self._usual))
        self.count += 1
        return result

    def state_dict(self) -> dict[str, Any]:
        own = {"count": self.count, "alphas": dict(self._alphas), "usual_std": self._usual.value}
        return own | self._pool.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.count, self._alphas = state["count"], dict(state["alphas"])
        self._usual = UsualStd(state["usual_std"])
        self._pool.load_state_dict(state)

    def _plan(
        self, window: Finished, choice: str | Named, every: int
    ) -> tuple[TrajectorySource, _Chosen, bool]:
        """Also whether an analysis is due."""
        name, settings = self._fitted(window, choice)
        selection = Selection(settings)
        estimator = selection.get(name, window.capabilities)
        names = (estimator.base, "pathwise") if isinstance(estimator, Mixture) else ()
        chosen = _Chosen(name, estimator, [selection.known[x] for x in names] or [estimator])
        known = name in self._alphas and (math.isfinite(self._alphas[name]) or not names)
        return window.source(settings, estimator), chosen, self.count % every == 0 or not known

    def _mixed(self, chosen: _Chosen, parts: list[DistParams]) -> DistParams:
        if len(parts) == 1:
            return parts[0]
        if not (alpha := self._alphas[chosen.name]):
            return parts[0]
        weight = parts[0][0].new_full((), alpha, dtype=torch.float64)
        return tuple(mixed(weight, *pair) for pair in zip(*parts, strict=True))

    def _analysed(self, source: TrajectorySource, chosen: _Chosen) -> tuple[Tensor, Result]:
        result, name = run_stages(Driver(source, earlier=self._pool.updates)), chosen.name
        values, row = result.values, list(result.labels["estimator"]).index(name)
        gradient = values["gradient" if self.settings.clip is None else "clipped_gradient"][row]
        if not np.isfinite(gradient).all():
            raise _declined(name, values["estimator_note"][row] or "its gradient is not finite")
        self._alphas[name] = float(values["alpha"][row])
        self._pool.add(result)
        return torch.tensor(gradient), result

    def _fitted(self, window: Finished, choice: str | Named) -> tuple[str, Settings]:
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


def require_every(every: int | None) -> None:
    if every is not None and (type(every) is not int or every < 1):
        raise ValueError(f"every must be a whole number of at least 1, found {every!r}")


def reported(result: Result, stacklevel: int) -> "xarray.Dataset":
    """The dataset, once its warnings have been issued."""
    for line in str(result.values.get("warnings", "")).splitlines():
        if not line.startswith(HEAVY_TAILS):  # It would come at most updates, in new words.
            warnings.warn(line, GradsweepWarning, stacklevel=stacklevel)
    return result.to_dataset()


def _declined(name: str, reason: str) -> DeclinedError:
    return DeclinedError(f"{name} does not apply to this window: {reason}")


def _unanalysed(source: TrajectorySource, chosen: _Chosen) -> tuple[list[DistParams], Result]:
    """The cotangents of its parts, or none if another took the only backward pass, and the results
    that cost nothing."""
    actor, estimator = source.actor, chosen.estimator
    plain = isinstance(estimator, Mixture) or (
        estimator.needs_pathwise and not isinstance(estimator, ByRule | TotalPropagation)
    )
    with actor.isolated():
        block = source.block(0, Passes(plain))
        if reason := estimator.skip_reason(block.batch.capabilities):
            raise _declined(chosen.name, reason)
        taken = block.served and block.served.name != chosen.name
        parts = [] if taken else [_cotangent(x, block.batch) for x in chosen.parts]
    loss, usage = Losses.without_slopes(block.batch.trajectories.loss.cpu().numpy()), block.usage()
    values = {
        "loss": loss.mean,
        "loss_se": loss.se,
        "trajectory_count": loss.count,
        "parameter_count": sum(actor.sizes),
        "device_name": device_name(actor.device),
        "simulator_steps": usage.steps,
        "warnings": "\n".join(block.warnings + usage.warnings),
    }
    backend = {"backend": ", ".join(usage.backends)} if usage.backends else {}
    return parts, Result(values | backend)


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
