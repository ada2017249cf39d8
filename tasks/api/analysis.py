"""`analyze`, and the stages behind it."""

import warnings
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import nn

from ..adapters import adapt, runs_own_analysis
from ..backends.simulator import Simulation
from ..core.randomness import TURN
from ..core.value import Value
from ..curvature.block import Samples, measure_block
from ..curvature.landscape import Hessian, hessian_values, profile
from ..curvature.trust import trusted, unresolved
from ..diagnosis.checks import quick_findings
from ..estimators.block import GradientStats, roll_block
from ..estimators.estimate import Estimate, channels_for, estimate
from ..spec.errors import GradsweepWarning
from ..spec.results import Result
from ..spec.settings import METHODS, Settings
from ..spec.stages import Analysis, run_stages

if TYPE_CHECKING:
    import xarray


def analyze(
    env: Any, policy: nn.Module, *, value: Value | None = None, **settings: Any
) -> "xarray.Dataset":
    """Measure the gradient estimators and the curvature of a policy's loss in an environment.

    `value` is an optional terminal value function, from observations to one number each. The other
    keywords are the fields of `Settings`: `horizon`, `trajectories`, `sigma`, `seed` and so on.
    The policy, its gradients and the global random state are left as they were.
    """
    with TURN:
        result = run_stages(prepare(env, policy, Settings.from_keywords(settings), value=value))
    for line in str(result.values.get("warnings", "")).splitlines():
        warnings.warn(line, GradsweepWarning, stacklevel=2)
    return result.to_dataset()


def prepare(
    env: Any,
    policy: nn.Module,
    settings: Settings,
    *,
    value: Value | None = None,
    microbatches: int = 1,
) -> Analysis:
    """The stages for one cell. `pieces` splits each block to save memory."""
    if runs_own_analysis(env):
        own: Analysis = env.analysis(policy, settings)
        return own
    return GradientAnalysis(adapt(env, settings), policy, settings, value, microbatches)


class GradientAnalysis:
    def __init__(
        self,
        env: Any,
        policy: nn.Module,
        settings: Settings,
        value: Value | None,
        microbatches: int,
    ) -> None:
        self.env, self.settings, self.microbatches = env, settings, microbatches
        self.simulation = Simulation(env, policy, settings, value)
        self.actor = self.simulation.actor
        self.size = sum(self.actor.sizes)
        self.methods = METHODS if settings.curvature is None else settings.curvature
        if not isinstance(settings.direction, str) and len(settings.direction) != self.size:
            raise ValueError(
                f"direction needs one entry for each of the policy's {self.size} trainable "
                f"parameters, found {len(settings.direction)}"
            )

    @property
    def blocks(self) -> int:
        return self.simulation.blocks

    @property
    def curvature_blocks(self) -> int:
        return self.blocks if self.methods else 0

    def rollout(self, block: int) -> GradientStats:
        settings = self.settings
        wanted = channels_for(settings, bool(self.methods or settings.profile))
        if "pathwise" in self.methods or settings.wants_hessian:
            wanted.add("pathwise")
        with self.actor.isolated():
            return roll_block(self.simulation, block, wanted, self.microbatches)

    def estimate(self, rollouts: GradientStats) -> Estimate:
        precision = 100 * torch.finfo(self.actor.dtype).eps
        return estimate(rollouts, self.settings, self.actor.sizes, precision)

    def curvature(self, estimate: Estimate, block: int) -> Samples:
        if estimate.direction is None:
            return Samples({})
        with self.actor.isolated():
            direction = torch.tensor(estimate.direction, device=self.actor.device)
            return measure_block(
                self.simulation,
                block,
                direction,
                self.methods,
                estimate.capabilities,
                self.microbatches,
            )

    def finish(self, estimate: Estimate, curvatures: Samples | None) -> Result:
        values = estimate.values | self._curvature_values(estimate, curvatures)
        with self.actor.isolated():
            extras, warnings = self._landscape(estimate, values)
        findings = self._findings()
        if failure := estimate.capabilities.compile_failure or (
            curvatures and curvatures.compile_failure
        ):
            warnings.append(f"could not compile the step, so it ran uncompiled: {failure}")
        values |= extras | {
            "direction": np.full(self.size, np.nan)
            if estimate.direction is None
            else estimate.direction,
            "trajectory_count": self.settings.trajectories,
            "parameter_count": self.size,
            "simulator_steps": estimate.steps + (curvatures.steps if curvatures else 0),
            "checks": "\n".join(findings),
            "warnings": "\n".join([*estimate.warnings, *warnings, *findings]),
        }
        labels = {
            "estimator": estimate.names,
            "other_estimator": estimate.names,
            "tensor": list(self.actor.weights),
        }
        return Result(values, labels | ({"method": list(self.methods)} if self.methods else {}))

    def _curvature_values(self, estimate: Estimate, curvatures: Samples | None) -> dict[str, Any]:
        if curvatures is None:
            return unresolved("no method was asked for")
        values = trusted(curvatures, self.methods, estimate.capabilities)
        if estimate.direction is None:
            name = self.settings.direction
            return values | unresolved(
                f"there is no direction: the {name} gradient is 0 or missing"
            )
        return values

    def _landscape(
        self, estimate: Estimate, values: dict[str, Any]
    ) -> tuple[dict[str, Any], list[str]]:
        skip_reason = estimate.capabilities.no_pathwise
        if not skip_reason and values["curvature_method"] != "pathwise":
            if "pathwise" in self.methods and estimate.direction is not None:
                skip_reason = values["curvature_note"]
            elif estimate.capabilities.custom_backward:
                skip_reason = "a hand-written backward needs the pathwise curvature to vouch for it"
        extras, warnings = hessian_values(Hessian(self.simulation, self.microbatches), skip_reason)
        if self.settings.profile and estimate.direction is not None:
            direction = torch.tensor(estimate.direction, device=self.actor.device)
            extras |= profile(self.simulation, direction, values["step_size"], self.microbatches)
        return extras, warnings

    def _findings(self) -> list[str]:
        if not self.settings.check:
            return []
        return quick_findings(self.env, self.actor.policy, self.settings, self.simulation.value)
