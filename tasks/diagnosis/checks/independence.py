"""Checks that a trajectory depends on its own random numbers and on nothing else."""

import inspect
from contextlib import suppress
from functools import cached_property

import torch
from torch import Tensor

from ...spec.findings import Finding, RuledOut
from .probe import Probe, ProbeRun

TOLERANCE = 1e-4  # Room for sums whose order varies, and for solvers that stop as a batch.
KICKS = (5.0, 50.0)  # In stds: enough to end episodes early.


class Independence:
    """Disturbs every second trajectory and watches the others."""

    def __init__(self, probe: Probe, losses_only: bool = False) -> None:
        self.probe, self.base, self.losses_only = probe, probe.base, losses_only
        self.moved = torch.arange(probe.rows, device=self.base.costs.device) % 2 == 1
        self.kept = ~self.moved

    @cached_property
    def disturbed(self) -> ProbeRun:
        return self._kick(1.0)

    @property
    def actions_matter(self) -> bool:
        return bool(self._differ(self.base.costs, self.disturbed.costs)[self.moved].any())

    def replay(self) -> Finding:
        again = self.probe.run(gradient=True)
        change = self._change(again, everyone := torch.ones_like(self.kept))
        if not change:
            return Finding("replay", "passed", "the same seed gives the same trajectories")
        detail = f"repeating a rollout with the same seed changed {change}"
        if not self.probe.policy_repeats():
            remedy = (
                "The policy gives two outputs for one observation: return the mean and std, not "
                "a sample, and freeze running statistics (gradsweep.Normalized does both)"
            )
        elif self._differ(self.base.costs, again.costs).any():
            remedy = (
                "Draw from the generator passed to init, or from the global ones, or give the "
                "environment a seed(int) method; and make reset() clear all of its state"
            )
        else:
            remedy = "Zero the simulator's own gradient buffers after each backward pass"
        noisy = self._rules_out(again, everyone) == "all"
        return Finding("replay", "failed", detail, remedy, "nothing" if noisy else "pathwise")

    def leakage(self) -> Finding:
        if reason := self._cannot_disturb():
            return Finding("leakage", "skipped", reason)
        if change := self._change(self.disturbed, self.kept):
            if not torch.equal(self.base.lengths, self.disturbed.lengths):
                # It may be a reset that leaks, and the first step comes before any.
                first = Independence(self.probe.shortened(int(self._first_end())), self.losses_only)
                if not first._change(first.disturbed, first.kept):
                    return Finding("leakage", "passed", "none before the first episode ends")
            return Finding(
                "leakage",
                "failed",
                f"changing the actions of half the batch changed {change} of the others",
                "Remove what couples trajectories in the simulator or the policy: statistics "
                "over the batch, shared buffers, or contacts between copies of the scene",
                self._rules_out(self.disturbed, self.kept),
            )
        return Finding("leakage", "passed", "trajectories do not affect each other")

    def reset(self, kicks: tuple[float, ...] = KICKS) -> Finding:
        if reason := self._cannot_disturb():
            return Finding("reset", "skipped", reason)
        ended = not torch.equal(self.base.lengths, self.disturbed.lengths)
        if not ended and not self.probe.problem.adapter.fixed_size:
            return Finding("reset", "skipped", "a pure environment does not reset")
        runs = [self.disturbed] if ended else []
        if (forced := self._forced_reset()) is not None:
            runs.append(forced)
        if not runs and (provoked := self._provoked_reset(kicks)) is not None:
            runs.append(provoked)
        if not runs:
            return Finding("reset", "skipped", "no episode could be made to end early")
        for run in runs:
            if change := self._change(run, self.kept):
                return Finding(
                    "reset",
                    "failed",
                    f"ending some episodes early changed {change} of the others",
                    "Reset with torch.where, so that the other rows keep their values, their "
                    "graph and their random numbers; or turn early termination off",
                    self._rules_out(run, self.kept),
                )
        return Finding("reset", "passed", "an episode's end leaves the other trajectories alone")

    def _cannot_disturb(self) -> str:
        return "there is only one environment" if self.probe.rows < 2 else ""

    def _first_end(self) -> Tensor:
        return torch.minimum(self.base.lengths, self.disturbed.lengths).min()

    def _kick(self, size: float) -> ProbeRun:
        return self.probe.run(size * self.moved, gradient=True, counted=self.kept)

    def _provoked_reset(self, kicks: tuple[float, ...]) -> ProbeRun | None:
        # A simulator has every right to refuse such large actions.
        with suppress(AssertionError, ArithmeticError, RuntimeError, ValueError):
            for run in map(self._kick, kicks):
                if not torch.equal(self.base.lengths, run.lengths):
                    return run
        return None

    def _forced_reset(self) -> ProbeRun | None:
        """Reset half the batch midway, if the environment has DiffRL's `reset(env_ids)`."""
        env, horizon = self.probe.env, self.probe.settings.horizon
        reset = getattr(env, "reset", None)
        if horizon < 2 or reset is None or "env_ids" not in inspect.signature(reset).parameters:
            return None

        def before_step(step: int) -> None:
            if step == horizon // 2:
                reset(env_ids=self.moved.nonzero()[:, 0].to(getattr(env, "device", None)))

        try:
            return self.probe.run(gradient=True, counted=self.kept, before_step=before_step)
        except (AssertionError, NotImplementedError):  # It can only reset all of them.
            return None

    def _rules_out(self, run: ProbeRun, rows: Tensor) -> RuledOut:
        return "all" if self._differ(self.base.costs, run.costs)[rows].any() else "pathwise"

    def _change(self, run: ProbeRun, rows: Tensor) -> str:
        """What differs from the undisturbed batch in these rows, in words."""
        total = int(rows.sum())
        if changed := int(self._differ(self.base.costs, run.costs)[rows].sum()):
            return f"the losses of {changed} of {total}"
        before, after = self.base.gradient, run.gradient
        if before is None or self.losses_only:
            return ""
        after = torch.zeros_like(before) if after is None else after
        differ = self._differ(before, after) & rows
        if differ.any():
            share = ((after - before).norm(dim=1) / before.norm(dim=1))[differ].nanmedian()
            return f"the gradients (by {share:.0%}) of {int(differ.sum())} of {total}"
        # Only `rows` were counted, so no gradient may reach another trajectory's noise.
        if (after[~rows].nan_to_num(0, 0, 0).norm(dim=1) > _allowance(before).nanmedian()).any():
            return "the source of the gradients"
        return ""

    def _differ(self, before: Tensor, after: Tensor) -> Tensor:
        same = (before == after) | (before.isnan() & after.isnan())
        gap: Tensor = torch.where(same, 0.0, after - before).norm(dim=1)
        rounding: Tensor = 16 * self.probe.epsilon * before.nan_to_num(0, 0, 0).norm(dim=1)
        return ~(gap <= _allowance(before) + rounding)


def _allowance(values: Tensor) -> Tensor:
    """A small share of how much each row stands out from the typical one."""
    finite = values.nan_to_num(0, 0, 0)
    spread: Tensor = (finite - finite.median(0).values).norm(dim=1)
    return TOLERANCE * (spread + spread.median())
