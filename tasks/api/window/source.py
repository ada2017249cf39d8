"""A recorded window as the source of trajectories."""

from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cache, cached_property

import torch
from torch import Tensor

from ...backends.simulator import Simulator
from ...core.autograd import pull_back
from ...core.backward import PLAIN, Adjoint, BackwardRule
from ...core.distributions import DistParams
from ...core.trajectories import stack_steps
from ...core.trees import choose, tree_map
from ...curvature.samples import Samples
from ...diagnosis.advice import advice
from ...estimators.batch import Batch
from ...estimators.block import completed
from ...estimators.damped import ByRule
from ...estimators.protocol import AnyEstimator, Estimator, StepwiseMix
from ...estimators.selection import Selection
from ...estimators.stepwise import TotalPropagation
from ...per_sample.replay import Replay
from ...spec.findings import Finding
from ...spec.settings import Settings
from ...spec.usage import Usage
from ...stats.estimate import Estimate
from ..source import Block, Passes, TrajectorySource
from .audit import Audit, audit
from .own_curvature import own_samples
from .recording import WindowSteps
from .replay import Rerun

NO_SEARCH = "the measured step needs a replay: give Window the simulator as env, and step_search"
HAND_WRITTEN = "a hand-written backward may have a wrong second derivative"
COUPLED = Finding(
    "leakage",
    "failed",
    "one row's cost depends on another row's actions",
    "Detach any statistic that is taken over the batch, such as the rewards' std",
    "all",
)
# Rows are coupled at every step if at all, so a short backward pass finds it.
FIRST_STEPS = 3


class ClosedWindow:
    """Every backward pass through one window. It outlives an estimator that declines."""

    def __init__(self, steps: WindowSteps, known: Audit | None = None) -> None:
        """`known` is for steps that have no graph to audit."""
        self.steps, self.actor, self.audit = steps, steps.actor, known or audit(steps)
        self.capabilities = self.audit.capabilities
        if self.capabilities.custom_backward:
            self.capabilities = replace(self.capabilities, no_double_backward=HAND_WRITTEN)
        self.trajectories = steps.trajectories(self._direct() if self.audit.direct else ())
        self.trajectories.require_positive_std()
        self.served: Estimator | None = None
        """The estimator that took the only backward pass, if pathwise did not."""
        self._served_pass: Adjoint | None = None

    def batch(self, settings: Settings, chosen: AnyEstimator, backward: bool) -> Batch:
        """Where there can be only one backward pass, a `chosen` remedy has it before pathwise."""
        capabilities = self.capabilities
        free = not (self.steps.graph.spent or chosen.skip_reason(capabilities))
        if capabilities.single_pass and not self._served_pass:
            own = free and isinstance(chosen, ByRule | TotalPropagation)
            self.served = chosen if own and isinstance(chosen, Estimator) else None
        plain = backward and not (self.served or capabilities.not_differentiable)
        pathwise = self._pathwise if plain else ()
        vjp = self._only_pass if self.served else self._vjp
        return Batch(self.trajectories, settings, capabilities, pathwise, vjp, actor=self.actor)

    @cached_property
    def _pathwise(self) -> DistParams:
        return self._vjp(PLAIN).cotangent or ()

    def _only_pass(self, rule: BackwardRule) -> Adjoint:
        self._served_pass = self._served_pass or self._vjp(rule)
        return self._served_pass

    def _vjp(self, rule: BackwardRule) -> Adjoint:
        adjoint = self.steps.vjp(rule)
        zeros = tuple(map(torch.zeros_like, self.trajectories.dist_params))
        return replace(adjoint, cotangent=adjoint.cotangent or zeros)

    @cached_property
    def coupled(self) -> bool:
        """A hand-written backward may not survive another pass, and is not examined."""
        if self.capabilities.custom_backward or self.capabilities.no_pathwise:
            return False
        earned = self.steps.earned[:FIRST_STEPS]
        outputs = [x for draw in self.steps.draws[:FIRST_STEPS] for x in draw.to_sample]
        weights = torch.zeros_like(earned[0])
        weights[::2] = torch.linspace(1, 2, len(weights[::2]), device=weights.device)
        found = [x for x in pull_back(earned, [weights] * len(earned), outputs) if x is not None]
        return bool(found and torch.stack([x[1::2].nan_to_num(0).any() for x in found]).any())

    def _direct(self) -> DistParams:
        """No action lies between the loss and these copies, so the simulator is not entered."""
        steps, costs = [draw.to_user for draw in self.steps.draws], self.steps.costs
        found = iter(pull_back([costs], [torch.ones_like(costs)], [x for xs in steps for x in xs]))
        parts = tree_map(lambda x: torch.zeros_like(x) if (y := next(found)) is None else y, steps)
        return stack_steps(parts)  # type: ignore[no-any-return]


class WindowSource(TrajectorySource):
    """`chosen` is the estimator that the user asked for. Without `rerun` there is no replay."""

    def __init__(
        self, window: ClosedWindow, settings: Settings, chosen: AnyEstimator, rerun: Rerun | None
    ) -> None:
        self.window, self.chosen, self.rerun = window, chosen, rerun
        self.actor, self.settings, self.advice = window.actor, settings, advice(settings)
        self.may_end = window.steps.may_end

    def check(self) -> tuple[Finding, ...]:
        return (COUPLED,) if self.settings.check and self.window.coupled else ()

    def block(self, index: int, passes: Passes) -> Block:
        window, steps = self.window, self.window.steps
        batch = window.batch(self.settings, self.chosen, passes.backward)
        rows, spent, warnings = range(steps.rows), Usage(steps.ends.numel()), window.audit.warnings
        return Block(batch, rows, steps.lengths, lambda: spent, window.served, warnings=warnings)

    def why_no_replay(self) -> str:
        return self.rerun.mismatch if self.rerun else NO_SEARCH

    def replaying(self) -> AbstractContextManager[Simulator]:
        assert self.rerun is not None
        return self.rerun.simulator(self.settings)

    def own_samples(self, estimate: Estimate, direction: Tensor) -> Samples:
        if self.rerun:  # A replay that differs from the loop may have overwritten its graph.
            reason = self.rerun.mismatch
            return Samples({}, failure=reason, usage=Usage(warnings=(reason,)))
        trajectories = self.window.trajectories

        @cache
        def cotangent() -> DistParams:
            batch, parts = self.window.batch(self.settings, self.chosen, True), []
            selection = Selection(self.settings)
            for name, share in estimate.shares.items():
                if share:
                    found = selection.estimator(name).cotangent(batch)
                    found = found.cotangent if isinstance(found, StepwiseMix) else found
                    parts.append([share * x for x in completed(name, found, trajectories)])
            return tuple(
                torch.stack(x).sum(0).nan_to_num(0, 0, 0) for x in zip(*parts, strict=True)
            )

        def chosen_by(rows: Tensor) -> Tensor:
            if not estimate.shares:
                return direction
            part = tuple(choose(rows, x, 0.0) for x in cotangent())
            return Replay(self.actor, trajectories).total(part).double() / rows.sum()

        return own_samples(self.window.steps, self.window.audit, estimate, chosen_by)
