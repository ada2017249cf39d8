"""The stages of a gradient analysis, on any source of trajectories."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from itertools import takewhile
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from ..backends.graph import ONLY_ONCE
from ..backends.simulator import Simulator
from ..core.devices import device_name
from ..curvature.block import Orders, measure_blocks
from ..curvature.hessian import hessian_parts
from ..curvature.pilot import Pilot, needs_pilot, run_pilot
from ..curvature.profile import profile
from ..curvature.samples import Samples
from ..curvature.step import measured_falls, measured_step, search_points, with_parabola, yardstick
from ..curvature.trust import UNRESOLVED, Curvature, trusted
from ..estimators.block import summarise_batch
from ..estimators.remedies import ladder
from ..estimators.selection import Selection
from ..spec.findings import Finding
from ..spec.remedies import Remedy
from ..spec.results import Result
from ..spec.settings import METHODS
from ..spec.stages import Analysis, merge
from ..stats.best_step import BestStep
from ..stats.estimate import Estimate, estimate
from ..stats.evidence import Evidence
from ..stats.gradient_stats import GradientStats
from ..stats.jumps import Jump
from ..stats.pool import Update
from ..stats.recipes import Question
from ..stats.verdict import FEWEST_TRAJECTORIES
from .source import Passes, TrajectorySource

Output = TypeVar("Output")


@dataclass(frozen=True, kw_only=True)
class Piloted(Estimate):
    """The estimate, and the pilot that says what the blocks are to measure along its direction."""

    pilot: Pilot
    no_rollouts: str = ""
    """Why nothing is simulated along the direction, or ""."""


class Driver(Analysis):
    """`microbatches` splits each block to save memory. `earlier` are the updates of a `Pool`."""

    def __init__(
        self, source: TrajectorySource, microbatches: int = 1, earlier: tuple[Update, ...] = ()
    ) -> None:
        self.source, self.microbatches, self.earlier = source, microbatches, earlier
        self.actor, self.settings = source.actor, source.settings
        self.selection, self.size = Selection(self.settings), sum(self.actor.sizes)
        self.methods = METHODS if self.settings.curvature is None else self.settings.curvature
        self.blocks = source.blocks
        self.curvature_blocks = self.blocks if self.methods or self.settings.searches else 0
        self._ladder: list[Remedy] = []
        """Block 0 scales it. A worker that lacks that block simulates it too, and so all agree."""
        if isinstance(vector := self.settings.direction, tuple) and len(vector) != self.size:
            raise ValueError(
                f"direction needs one entry for each of the policy's {self.size} trainable "
                f"parameters, found {len(vector)}"
            )

    def check(self) -> tuple[Finding, ...]:
        return self.source.check()

    def bundle_size(self, failures: tuple[Finding, ...]) -> int:
        # The rows of a faulty simulator may depend on which others run beside them.
        return 1 if failures else self._bundle_size

    def rollout(self, blocks: range, failures: tuple[Finding, ...] = ()) -> GradientStats:
        self.source.heed(failures)
        return reduce(merge, self._in_bundles(self._rollout, blocks))

    def _rollout(self, blocks: range) -> GradientStats:
        settings, selection = self.settings, self.selection
        with_direction = bool(self.curvature_blocks or settings.profile)
        second_order = "pathwise" in self.methods or settings.wants_hessian
        backward = second_order or selection.needs_pathwise(with_direction)
        only = None if second_order else selection.only_pass(with_direction)
        with self.actor.isolated():
            if settings.remedies and blocks != range(1) and not self._ladder:
                self._ladder = ladder(self.source.block(0, Passes(backward)).batch)
            seeks = 0 in blocks and backward and self._seeks_jumps
            given = self.source.block(blocks.start, Passes(backward, only, seeks, len(blocks)))
            batch, served = given.batch, given.served
            if settings.remedies and blocks == range(1) and not served:
                self._ladder = ladder(batch)
            wanted = selection.cotangents(
                batch.capabilities, with_direction, backward, self._ladder
            )
            starved = [x for x in wanted if served and x.needs_pathwise and x.name != served.name]
            able = [x for x in wanted if x not in starved]
            stats = summarise_batch(self.actor, batch, able, given.rows, self.microbatches)
        taken = f"{ONLY_ONCE}, and {served and served.name} took it"
        lengths = given.lengths[: len(given.rows)].cpu().numpy()
        return replace(
            stats,
            declined={**stats.declined, **{x.name: taken for x in starved}},
            usage=given.usage(),
            warnings=given.warnings + stats.warnings,
            lengths=np.bincount(lengths, minlength=settings.horizon + 1),
            jumps=given.jumps,
        )

    def find_jumps(self, stats: GradientStats) -> tuple[Jump, ...] | None:
        searched = stats.compares_pathwise and self._seeks_jumps
        return self.source.find_jumps(stats) if searched else stats.jumps

    def estimate(
        self, stats: GradientStats, failures: tuple[Finding, ...], jumps: tuple[Jump, ...] | None
    ) -> Estimate:
        searched = jumps is not None
        evidence = Evidence(failures, jumps or (), searched, self.earlier, self.source.may_end)
        precision = 100 * torch.finfo(self.actor.dtype).eps
        question = Question(
            self.settings, self.selection, self.actor.sizes, precision, self.source.advice
        )
        return estimate(stats, evidence, question)

    def further_blocks(self, estimate: Estimate) -> range:
        counts = estimate.result.values["trajectory_count"], estimate.next_count
        return range(*(count // self.settings.trajectories * self.blocks for count in counts))

    def pilot(self, estimate: Estimate) -> Piloted:
        settings, capabilities = self.settings, estimate.capabilities
        pilot, reason = Pilot(Orders(self.methods)), estimate.evidence.coupled
        if estimate.direction is None:
            reason = (
                f"there is no direction: the {self.selection.direction} gradient is 0 or missing"
            )
        if not reason and (self.curvature_blocks or settings.profile or settings.wants_hessian):
            reason = self.source.why_no_replay()
            if reason and self.methods:
                samples = self.source.own_samples(estimate, self._direction(estimate))
                pilot = replace(pilot, samples=samples)
            elif not reason and (settings.searches or needs_pilot(self.methods, capabilities)):
                first = range(min(self.bundle_size(estimate.evidence.failures), self.blocks))
                pilot = next(self._in_bundles(partial(self._pilot, estimate), first))
        return Piloted(**vars(estimate), pilot=pilot, no_rollouts=reason)

    def _pilot(self, estimate: Estimate, bundle: range) -> Pilot:
        with self._replaying(estimate) as simulator:
            direction = self._direction(estimate)
            return run_pilot(simulator, bundle, direction, self.methods, estimate.capabilities)

    def measure(self, piloted: Piloted, blocks: range) -> Samples:
        if piloted.no_rollouts:
            return Samples({})
        due = range(max(blocks.start, piloted.pilot.blocks), blocks.stop)
        return reduce(merge, self._in_bundles(partial(self._measure, piloted), due), Samples({}))

    def _measure(self, piloted: Piloted, blocks: range) -> Samples:
        with self._replaying(piloted) as simulator:
            direction, orders = self._direction(piloted), piloted.pilot.orders
            return measure_blocks(simulator, blocks, direction, orders, piloted.capabilities)

    def finish(self, piloted: Piloted, others: Samples | None) -> Result:
        settings, samples = self.settings, piloted.pilot.samples.merge(others or Samples({}))
        curvature, step = self._along_the_direction(piloted, samples)
        result, warnings = piloted.result | Result.of(curvature) | step, list(piloted.warnings)
        if settings.wants_hessian and not self.source.why_no_replay():
            with self._replaying(piloted) as simulator:
                parts, unresolved = hessian_parts(simulator, self._no_hessian(piloted, curvature))
            result, warnings = result | Result.of(parts), warnings + unresolved
        if settings.profile and not piloted.no_rollouts:
            reach = np.nan_to_num(curvature.step_size) or step.values["best_step"]
            with self._replaying(piloted) as simulator:
                result |= profile(simulator, self._direction(piloted), reach)
        if settings.diagnose:
            result |= self.source.diagnose()
        usage = piloted.usage.merge(samples.usage)
        failures = list(map(str, piloted.evidence.failures))
        unit = np.full(self.size, np.nan) if piloted.direction is None else piloted.direction
        values = {
            "direction": unit,
            "parameter_count": self.size,
            "simulator_steps": usage.steps,
            "backend": ", ".join(piloted.usage.backends),
            "backend_note": "\n".join(usage.notes),
            "device_name": device_name(self.actor.device),
            "checks": "\n".join(failures),
            "warnings": "\n".join([*failures, *warnings, *usage.warnings]),
        }
        methods = {"method": list(self.methods)} if self.methods else {}
        return result | Result(values, {"tensor": list(self.actor.weights)} | methods)

    @cached_property
    def _bundle_size(self) -> int:
        return self.source.bundle_size()

    def _in_bundles(self, stage: Callable[[range], Output], blocks: range) -> Iterator[Output]:
        """The stage on these blocks, in as few bundles as fit. A short last block runs alone."""
        last = self.blocks - 1 if self.settings.trajectories % self.settings.block else None
        while blocks:
            size = self._bundle_size if len(blocks) > 1 else 1
            size = len([*takewhile(lambda k: k % self.blocks != last, blocks[:size])]) or 1
            try:
                yield stage(blocks[:size])
                blocks = blocks[size:]
            except torch.OutOfMemoryError:
                if size == 1:
                    raise
                self._bundle_size = size // 2

    @property
    def _seeks_jumps(self) -> bool:
        settings = self.settings
        most = settings.max_trajectories or settings.trajectories
        return settings.check and most >= FEWEST_TRAJECTORIES

    def _replaying(self, estimate: Estimate) -> AbstractContextManager[Simulator]:
        self.source.heed(estimate.evidence.failures)
        return self.source.replaying()

    def _direction(self, estimate: Estimate) -> Tensor:
        return torch.tensor(estimate.direction, device=self.actor.device)

    def _along_the_direction(self, piloted: Piloted, samples: Samples) -> tuple[Curvature, Result]:
        """The curvature, and the results of the search for a step."""
        pilot, searches, obstacle = piloted.pilot, self.settings.searches, piloted.no_rollouts
        best = BestStep(obstacle or "no search was asked for; set step_search")
        if searches and not obstacle:
            best = measured_step(pilot, samples)
        falls = measured_falls(pilot, samples)
        step = Result.of(best) | Result.of(search_points(falls)) if searches else Result.of(best)
        if not self.methods:
            return Curvature("no method was asked for"), step
        size = yardstick(pilot, samples, best)
        curvature = trusted(samples, self.methods, piloted.capabilities, pilot.stencils, size)
        if piloted.unbounded and curvature.curvature_method != UNRESOLVED:
            by_method = {k: x for k, x in vars(curvature).items() if k.endswith("by_method")}
            return Curvature(piloted.unbounded, **by_method), step
        if obstacle and not samples.count:
            return replace(curvature, curvature_note=samples.failure or obstacle), step
        return with_parabola(curvature, falls, searches), step

    def _no_hessian(self, piloted: Piloted, curvature: Curvature) -> str:
        """Why the pathwise Hessian cannot be trusted, or ""."""
        capabilities = piloted.capabilities
        if capabilities.no_second_derivative or curvature.curvature_method == "pathwise":
            return capabilities.no_second_derivative
        if "pathwise" in self.methods and piloted.direction is not None:
            return curvature.curvature_note
        if capabilities.custom_backward:
            return "a hand-written backward needs the pathwise curvature to vouch for it"
        return ""
