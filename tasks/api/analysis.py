"""The four stages of a gradient analysis, which `analyze`, `train` and the Dask graph all run."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from ..adapters import adapt, runs_own_analysis
from ..backends.choice import choose_backends
from ..backends.recording.recorder import RecordingCache
from ..backends.simulator import Simulator
from ..core.backend import Backend
from ..core.backward import PLAIN
from ..core.devices import device_name
from ..core.problem import Problem
from ..core.value import Value
from ..curvature.block import Orders, measure_block
from ..curvature.hessian import hessian_parts
from ..curvature.pilot import Pilot, run_pilot, takes_differences
from ..curvature.profile import profile
from ..curvature.samples import Samples
from ..curvature.step import measured_falls, measured_step, search_points, with_parabola, yardstick
from ..curvature.trust import Curvature, trusted
from ..diagnosis.advice import advice
from ..diagnosis.checks import quick_findings
from ..diagnosis.search import diagnosis_of
from ..estimators.block import summarise_batch
from ..estimators.estimate import Estimate, estimate
from ..estimators.remedies import ladder
from ..estimators.selection import Selection
from ..estimators.simulated_batch import simulate_batch
from ..jumps.search import early_ends, is_engine, simulated_jumps, watched_jumps
from ..jumps.steps import watched_steps
from ..spec.remedies import Remedy
from ..spec.results import Result
from ..spec.settings import METHODS, Settings
from ..spec.stages import Analysis
from ..stats.best_step import BestStep
from ..stats.gradient_stats import GradientStats
from ..stats.verdict import FEWEST_TRAJECTORIES


def plan_analysis(
    env: Any,
    policy: nn.Module,
    settings: Settings,
    *,
    value: Value | None = None,
    microbatches: int = 1,
    recordings: RecordingCache | None = None,
    checks_passed: bool = False,
    repeats: int = 1,
) -> Analysis:
    """The stages for one cell. `microbatches` splits each block to save memory.

    `checks_passed` skips the quick checks, all but the search for jumps, which the verdict needs.
    `repeats` is as in `choose_backends`.
    """
    if runs_own_analysis(env):
        own: Analysis = env.analysis(policy, settings)
        return own
    problem = Problem(adapt(env, settings), policy, settings, value)
    backends = choose_backends(problem, recordings or RecordingCache(), repeats)
    return GradientAnalysis(problem, backends, microbatches, checks_passed)


@dataclass(frozen=True, kw_only=True)
class Piloted(Estimate):
    """The estimate, and the pilot that says what the blocks are to measure along its direction."""

    pilot: Pilot


class GradientAnalysis:
    def __init__(
        self, problem: Problem, backends: Sequence[Backend], microbatches: int, checks_passed: bool
    ) -> None:
        self.problem, self.actor, self.settings = problem, problem.actor, problem.settings
        self.checks_passed = checks_passed
        self.microbatches, self.backends = microbatches, backends
        self.selection, self.size = Selection(self.settings), sum(self.actor.sizes)
        self.methods = METHODS if self.settings.curvature is None else self.settings.curvature
        self.blocks = problem.blocks
        self.curvature_blocks = self.blocks if self.methods or self.settings.searches else 0
        self._ladder: list[Remedy] = []
        """Block 0 scales it. A worker that lacks that block simulates it too, and so all agree."""
        if isinstance(vector := self.settings.direction, tuple) and len(vector) != self.size:
            raise ValueError(
                f"direction needs one entry for each of the policy's {self.size} trainable "
                f"parameters, found {len(vector)}"
            )

    def rollout(self, block: int) -> GradientStats:
        simulator = self.simulator()
        with_direction = bool(self.curvature_blocks or self.settings.profile)
        second_order = "pathwise" in self.methods or self.settings.wants_hessian
        backward = second_order or self.selection.needs_pathwise(with_direction)
        problem = self.problem
        alone = problem.stateful and not second_order
        first = self.selection.only_rule(with_direction) if alone else PLAIN
        # A stateful simulator is watched now, because another rollout of it would cost too much.
        watching = block == 0 and problem.stateful and backward and self._seeks_jumps
        with self.actor.isolated():
            if self.settings.remedies and block and not self._ladder:
                self._ladder = ladder(simulate_batch(self.simulator(), 0, backward))
            with watched_steps(problem) if watching else nullcontext() as steps:
                batch = simulate_batch(simulator, block, backward, first)
            if self.settings.remedies and block == 0:
                self._ladder = ladder(batch)
            estimators = self.selection.cotangents(
                batch.capabilities, with_direction, backward and first.plain, self._ladder
            )
            rows = problem.rows(block)
            stats = summarise_batch(self.actor, batch, estimators, rows, self.microbatches)
            jumps = None if steps is None else watched_jumps(steps)
            unread = batch.capabilities.custom_backward or is_engine(problem)
        if block == 0 and self._seeks_jumps and unread and not jumps:
            jumps = early_ends(batch.trajectories) or jumps
        return replace(stats, usage=simulator.usage, jumps=jumps)

    def estimate(self, stats: GradientStats) -> Piloted:
        compared = not stats.capabilities.no_pathwise and {"score", "pathwise"} <= {
            *stats.estimators
        }
        if compared and self._seeks_jumps and not self._hides_code():
            # Counting crossings costs a rollout, so only a growing batch counts in later blocks.
            blocks = 1 + 2 * (stats.count // self.settings.trajectories - 1).bit_length()
            with self.actor.isolated():
                jumps = simulated_jumps(
                    self.simulator(), min(blocks, self._blocks_of(stats.count)), stats.count
                )
            stats = replace(stats, jumps=jumps or stats.jumps or ())
        precision = 100 * torch.finfo(self.actor.dtype).eps
        hint = advice(self.settings, self.problem.value is not None)
        found = estimate(stats, self.selection, self.settings, self.actor.sizes, precision, hint)
        return Piloted(**vars(found), pilot=self._pilot(found))

    def further_blocks(self, estimate: Estimate) -> range:
        done = self._blocks_of(estimate.result.values["trajectory_count"])
        return range(done, self._blocks_of(estimate.next_count))

    def curvature(self, estimate: Piloted, block: int) -> Samples:
        if estimate.direction is None or block < estimate.pilot.blocks:
            return Samples({})
        with self.actor.isolated():
            direction = torch.tensor(estimate.direction, device=self.actor.device)
            return measure_block(
                self.simulator(), block, direction, estimate.pilot.orders, estimate.capabilities
            )

    def finish(self, estimate: Piloted, others: Samples | None) -> Result:
        problem, settings = self.problem, self.settings
        samples = estimate.pilot.samples.merge(others or Samples({}))
        curvature, step = self._along_the_direction(estimate, samples)
        result, warnings = estimate.result | Result.of(curvature) | step, list(estimate.warnings)
        if settings.wants_hessian:
            reason = self._no_hessian(estimate, curvature)
            with self.actor.isolated():
                parts, unresolved = hessian_parts(self.simulator(), reason)
            result, warnings = result | Result.of(parts), warnings + unresolved
        if settings.profile and estimate.direction is not None:
            reach = np.nan_to_num(curvature.step_size) or step.values["best_step"]
            with self.actor.isolated():
                direction = torch.tensor(estimate.direction, device=self.actor.device)
                result |= profile(self.simulator(), direction, reach)
        if settings.diagnose:
            result |= diagnosis_of(problem.env, problem.policy, settings, problem.value).result()
        usage = estimate.usage.merge(samples.usage)
        findings = (
            quick_findings(
                problem.env, problem.policy, settings, problem.value, usage.episode_ended
            )
            if settings.check and not self.checks_passed
            else []
        )
        unit = np.full(self.size, np.nan) if estimate.direction is None else estimate.direction
        values = {
            "direction": unit,
            "parameter_count": self.size,
            "simulator_steps": usage.steps,
            "backend": ", ".join(estimate.usage.backends),
            "backend_note": "\n".join(usage.notes),
            "device_name": device_name(self.actor.device),
            "checks": "\n".join(findings),
            "warnings": "\n".join([*warnings, *usage.warnings, *findings]),
        }
        methods = {"method": list(self.methods)} if self.methods else {}
        return result | Result(values, {"tensor": list(self.actor.weights)} | methods)

    @property
    def _seeks_jumps(self) -> bool:
        settings = self.settings
        return (
            settings.check
            and (settings.max_trajectories or settings.trajectories) >= FEWEST_TRAJECTORIES
        )

    def _hides_code(self) -> bool:
        with self.actor.isolated():
            return self.problem.stateful or is_engine(self.problem)

    def _blocks_of(self, count: int) -> int:
        return count // self.settings.trajectories * self.blocks

    def simulator(self) -> Simulator:
        return Simulator(self.problem, self.backends, self.microbatches)

    def _pilot(self, estimate: Estimate) -> Pilot:
        needed = self.settings.searches or takes_differences(self.methods, estimate.capabilities)
        if estimate.direction is None or not needed or self.further_blocks(estimate):
            return Pilot(Orders(self.methods))
        with self.actor.isolated():
            direction = torch.tensor(estimate.direction, device=self.actor.device)
            return run_pilot(self.simulator(), direction, self.methods, estimate.capabilities)

    def _along_the_direction(self, estimate: Piloted, samples: Samples) -> tuple[Curvature, Result]:
        """The curvature, and the results of the search for a step."""
        pilot, searches = estimate.pilot, self.settings.searches
        lost = f"there is no direction: the {self.selection.direction} gradient is 0 or missing"
        best = BestStep(lost if searches else "no search was asked for; set step_search")
        if searches and estimate.direction is not None:
            best = measured_step(pilot, samples)
        falls = measured_falls(pilot, samples)
        step = Result.of(best) | Result.of(search_points(falls)) if searches else Result.of(best)
        if not self.methods:
            return Curvature("no method was asked for"), step
        size = yardstick(pilot, samples, best)
        curvature = trusted(samples, self.methods, estimate.capabilities, pilot.stencils, size)
        if estimate.direction is None:
            return replace(curvature, curvature_note=lost), step
        return with_parabola(curvature, falls, searches), step

    def _no_hessian(self, estimate: Estimate, curvature: Curvature) -> str:
        """Why the pathwise Hessian cannot be trusted, or ""."""
        capabilities = estimate.capabilities
        if capabilities.no_pathwise or curvature.curvature_method == "pathwise":
            return capabilities.no_pathwise
        if "pathwise" in self.methods and estimate.direction is not None:
            return curvature.curvature_note
        if capabilities.custom_backward:
            return "a hand-written backward needs the pathwise curvature to vouch for it"
        return ""
