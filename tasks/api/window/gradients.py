"""From a recorded window to a `Batch`, and from there by the stages of `analyze` to gradients."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from ...backends.graph import ONLY_ONCE
from ...core.autograd import pull_back
from ...core.backward import PLAIN, Adjoint, BackwardRule, mixed
from ...core.declining import Attempt
from ...core.distributions import DistParams
from ...core.trajectories import stack_steps
from ...core.trees import tree_map
from ...estimators.batch import Batch
from ...estimators.block import completed, summarise_batch
from ...estimators.damped import ByRule
from ...estimators.protocol import AnyEstimator, Estimator, Mixture, StepwiseMix
from ...estimators.remedies import ladder
from ...estimators.selection import Selection
from ...estimators.stepwise import TotalPropagation
from ...per_sample.replay import Replay
from ...spec.settings import Settings
from ...stats.gradient_stats import GradientStats
from .audit import DeclinedError, audit
from .recording import Recording


@dataclass
class _Computed(Estimator):
    """An estimator whose backward pass cannot be repeated."""

    name: str
    found: DistParams | StepwiseMix

    def cotangent(self, batch: Batch) -> DistParams | StepwiseMix:
        return self.found


def _declining(estimator: Estimator, batch: Batch) -> DistParams | StepwiseMix:
    with Attempt() as attempt:
        return estimator.cotangent(batch)
    raise DeclinedError(f"{estimator.name} does not apply to this window: {attempt.failure}")


class Gradients:
    """Every backward pass through one window. It outlives an estimator that declines."""

    def __init__(self, recording: Recording) -> None:
        self.recording, self.actor = recording, recording.actor
        self.audit = audit(recording)
        self.capabilities = self.audit.capabilities
        self.trajectories = recording.trajectories(self._direct() if self.audit.direct else ())
        self.trajectories.require_positive_std()
        self._taken: _Computed | None = None

    def summarise(self, selection: Selection, settings: Settings, name: str) -> GradientStats:
        """The moments of all that `selection` lists. A single backward pass goes to `name`."""
        rows, capabilities = range(self.recording.rows), self.capabilities
        backward = selection.needs_pathwise(True) or settings.curvature != ()
        estimators = selection.cotangents(capabilities, True, backward)
        own = self._own_pass(selection.get(name, capabilities), settings)
        if own is None:
            batch = self._batch(settings, backward)
            if settings.remedies:
                estimators = selection.cotangents(capabilities, True, backward, ladder(batch))
            return summarise_batch(self.actor, batch, estimators, rows)
        rest = [x for x in estimators if x.name != name]
        able = [*(x for x in rest if not x.needs_pathwise), own]
        stats = summarise_batch(self.actor, self._batch(settings, False), able, rows)
        spent = {x.name: f"{ONLY_ONCE}, and {name} took it" for x in rest if x.needs_pathwise}
        return replace(stats, declined={**stats.declined, **spent})

    def mean(
        self, selection: Selection, settings: Settings, name: str, alpha: float
    ) -> Tensor | None:
        """The estimate alone, with the weight `alpha` if it is a mixture. None if it takes
        per-trajectory gradients: to clip them, or to leave out one that is not finite."""
        if settings.clip is not None:
            return None
        chosen = selection.get(name, self.capabilities)
        if reason := chosen.skip_reason(self.capabilities):
            raise DeclinedError(f"{name} does not apply to this window: {reason}")
        if isinstance(chosen, Mixture):
            batch, names = self._batch(settings, True), (chosen.base, "pathwise")
            pairs = zip(*(self._cotangent(selection.known[x], batch) for x in names), strict=True)
            weight = torch.tensor(alpha, dtype=torch.float64)
            cotangent = tuple(mixed(weight, *pair) for pair in pairs)
        else:
            own = self._own_pass(chosen, settings)
            plain = chosen.needs_pathwise and not isinstance(chosen, ByRule | TotalPropagation)
            batch = self._batch(settings, plain)
            cotangent = self._cotangent(own or chosen, batch)
        gradient = Replay(self.actor, self.trajectories).total(cotangent) / self.recording.rows
        return gradient if (gradient.sum() + self.trajectories.loss.sum()).isfinite() else None

    def _cotangent(self, estimator: AnyEstimator, batch: Batch) -> DistParams:
        assert isinstance(estimator, Estimator)
        found = _declining(estimator, batch)
        found = found.cotangent if isinstance(found, StepwiseMix) else found
        return completed(estimator.name, found, self.trajectories)

    def _own_pass(self, estimator: AnyEstimator, settings: Settings) -> _Computed | None:
        """Where there can be only one backward pass, let a remedy have it before pathwise does."""
        capabilities = self.capabilities
        takes = isinstance(estimator, ByRule | TotalPropagation) and capabilities.custom_backward
        if takes and not (self.recording.graph.spent or estimator.skip_reason(capabilities)):
            assert isinstance(estimator, Estimator)
            found = _declining(estimator, self._batch(settings, False))
            self._taken = _Computed(estimator.name, found)
        return self._taken if self._taken and self._taken.name == estimator.name else None

    def _batch(self, settings: Settings, backward: bool) -> Batch:
        differentiable = backward and not self.capabilities.not_differentiable
        pathwise = self._pathwise if differentiable else ()
        return Batch(
            self.trajectories, settings, self.capabilities, pathwise, self._vjp, actor=self.actor
        )

    @cached_property
    def _pathwise(self) -> DistParams:
        return self._vjp(PLAIN).cotangent or ()

    def _vjp(self, rule: BackwardRule) -> Adjoint:
        adjoint = self.recording.vjp(rule)
        zeros = tuple(map(torch.zeros_like, self.trajectories.dist_params))
        return replace(adjoint, cotangent=adjoint.cotangent or zeros)

    def _direct(self) -> DistParams:
        """No action lies between the loss and these copies, so the simulator is not entered."""
        steps, costs = [draw.to_user for draw in self.recording.draws], self.recording.costs
        found = iter(pull_back([costs], [torch.ones_like(costs)], [x for xs in steps for x in xs]))
        parts = tree_map(lambda x: torch.zeros_like(x) if (y := next(found)) is None else y, steps)
        return stack_steps(parts)  # type: ignore[no-any-return]
