"""A whole diagnosis: which searches run, and which findings are causes and not symptoms."""

import math
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import nn

from ..adapters import adapt, adapt_value, runs_own_analysis
from ..core.autograd import with_autograd
from ..core.notices import announced
from ..core.problem import Problem
from ..core.randomness import Purpose
from ..core.value import Value
from ..spec.errors import UnsupportedError
from ..spec.results import Result
from ..spec.settings import Settings
from .adjoints import adjoints_of
from .checks import obstacle_to_differences
from .derivatives import derivative_fault, search_derivatives
from .experiment import Experiment
from .explosion import explosion_fault
from .faults import Diagnosis, Fault
from .float64 import in_float64, replayed
from .jumps import JumpSearch
from .nonfinite import nonfinite_fault
from .precision import precision_fault
from .profile import Profile
from .survey import Survey, survey

SEARCHED_BLOCKS = 4
"""All blocks are surveyed. The searches by finite differences take this many."""
FEWEST_PATHS, MOST_PATHS_A_ROW = 128, 4
"""A small batch is searched for jumps along several paths from each trajectory."""
WELL_COVERED = 0.75
_UNMEASURED = Result({"lyapunov_exponent": math.nan, "pareto_k": math.nan})


def diagnosis_of(
    env: Any, policy: nn.Module, settings: Settings, value: Value | None = None
) -> Diagnosis:
    if runs_own_analysis(env):
        return Diagnosis(
            (), ("Anything: this environment runs an analysis of its own.",), _UNMEASURED
        )
    problem = Problem(adapt(env, settings), policy, settings, adapt_value(value))
    with problem.actor.isolated(), announced("diagnosing, which takes many rollouts"):
        # The search for the user's line stops at this call, and so never finds the caller's.
        found: Diagnosis = with_autograd(_Examination(problem).run)
    return found


class _Examination:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.unchecked: list[str] = []
        self.searched: list[tuple[Experiment, Survey]] = []

    def run(self) -> Diagnosis:
        nonfinite, profiles = self._survey()
        if not profiles:
            return Diagnosis(tuple(nonfinite), tuple(self.unchecked), _UNMEASURED)
        profile = Profile.join(profiles)
        explosion = explosion_fault(profile)
        if obstacle := obstacle_to_differences(self.problem):
            self.unchecked.append(
                f"Derivatives, jumps and precision, since {obstacle.detail}. {obstacle.remedy}."
            )
            faults = [*nonfinite, *filter(None, [explosion])]
        else:
            faults = self._causes(nonfinite, explosion)
        return Diagnosis(tuple(faults), tuple(self.unchecked), profile.result())

    def _causes(self, nonfinite: list[Fault], explosion: Fault | None) -> list[Fault]:
        experiment, first = self.searched[0]
        precision = self._precision(experiment, first)
        derivatives = self._derivatives()
        # A wrong derivative may well grow, and so does one near a singularity.
        if derivatives or (nonfinite and explosion and explosion.step is not None):
            explosion = None
        if precision and explosion:
            if self._explodes_in_float64(experiment):
                precision = None
            else:
                explosion = None
        jumps = self._jumps(explosion is not None, precision is not None)
        # Rounding far from the origin is a symptom of a simulation that diverges.
        precision = None if nonfinite else precision
        return [*nonfinite, *derivatives, *filter(None, [precision, explosion]), *jumps]

    def _survey(self) -> tuple[list[Fault], list[Profile]]:
        profiles, lost, total, worst = [], 0, 0, 0
        for block in range(self.problem.blocks):
            experiment = Experiment(self.problem, self.problem.key(block, Purpose.GRADIENT))
            diverged = ~experiment.base.loss.isfinite()
            if found := survey(experiment):
                profiles.append(found.profile)
                self.searched += [(experiment, found)] * (block < SEARCHED_BLOCKS)
            else:
                reason = experiment.no_pathwise
                self.unchecked = [f"All but NaNs in the loss, since only score applies: {reason}."]
            count = int((found.lost if found else diverged).sum())
            lost, total = lost + count, total + experiment.rows
            # A NaN on the way forward also spoils the way back, so it comes first.
            if (rank := (count > 0) + int(diverged.any())) > worst:
                broken, worst = (experiment, found), rank
        return [nonfinite_fault(*broken, lost, total)] if lost else [], profiles

    def _derivatives(self) -> list[Fault]:
        settled, alive = [], []
        for experiment, found in self.searched:
            search = search_derivatives(experiment, found.adjoints)
            # A slope can change within a range too narrow for differences in float32 to see.
            if (wrong := search.wrong).any():
                wrong = wrong & replayed(experiment, _wrong_derivatives, wrong)
            if wrong.any():
                return [derivative_fault(experiment, search.locate(wrong))]
            settled.append(search.settled & experiment.base.alive)
            alive.append(experiment.base.alive)
        tested, counted = torch.cat(settled, 1), torch.cat(alive, 1)
        if (share := (tested.sum() / counted.sum()).item()) < WELL_COVERED:
            blind = int((counted.any(1) & ~tested.any(1)).sum())
            self.unchecked.append(
                f"Derivatives in {1 - share:.0%} of the trajectories' steps, where finite "
                "differences did not settle, through rounding, chaos or NaNs."
                + (f" {blind} steps were checked in no trajectory." if blind else "")
            )
        if self.problem.blocks > SEARCHED_BLOCKS:
            self.unchecked.append(
                f"Derivatives and jumps beyond the first {tested.shape[1]} trajectories."
            )
        return []

    def _jumps(self, chaos: bool, rounded: bool) -> list[Fault]:
        rows = sum(experiment.rows for experiment, _ in self.searched)
        paths = range(min(-(-FEWEST_PATHS // rows), MOST_PATHS_A_ROW))
        for path, (experiment, _) in product(paths, self.searched):
            search = JumpSearch(experiment, chaos, path)
            if found := search.crossings():
                # Coarse rounding makes a staircase of any slope.
                if rounded and not replayed(experiment, partial(_has_jump, chaos, path), True):
                    return []
                if faults := search.faults(found):
                    return faults
        return []

    def _precision(self, experiment: Experiment, found: Survey) -> Fault | None:
        try:
            return in_float64(experiment, lambda x: precision_fault(x, found.adjoints, found.lost))
        except UnsupportedError as error:
            self.unchecked.append(f"Precision, since there is no float64 replay: {error}.")
            return None

    def _explodes_in_float64(self, experiment: Experiment) -> bool:
        def size(trial: Experiment) -> torch.Tensor:
            found = adjoints_of(trial)
            logs: torch.Tensor = found.decisions.norm(dim=2).log() + found.log_scale
            return logs.nan_to_num(0, 700).amax(0).quantile(0.9)

        narrow = size(experiment)
        return replayed(experiment, lambda wide: bool(size(wide) > narrow - 3), True)


def _has_jump(chaos: bool, path: int, experiment: Experiment) -> bool:
    return JumpSearch(experiment, chaos, path).crossings() is not None


def _wrong_derivatives(experiment: Experiment) -> torch.Tensor:
    return search_derivatives(experiment, adjoints_of(experiment)).wrong
