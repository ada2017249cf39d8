"""Checks that a trajectory depends on its own random numbers and on nothing else."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...compiler.sources import users_line
from ...core.autograd import with_autograd, without_autograd
from ...core.randomness import preserved_globals, seed_globals
from ...core.torch_private import inside_custom_function
from ...spec.findings import GRADIENTS_ON, Finding, RuledOut
from ..experiment import Experiment, Trial
from ..signals import Handover, differs, finite, first, largest

TOLERANCE = 1e-4  # Room for sums whose order varies, and for solvers that stop as a batch.
KICKS = (5.0, 50.0)  # In stds: enough to end episodes early.
REFUSALS = (AssertionError, ArithmeticError, RuntimeError, ValueError)
"""A simulator has every right to refuse such large actions."""
_KEPT = slice(0, None, 2)
_ORDER_OF_SUMS = (
    "It starts as rounding, so the order of a sum varies, as it does in index_add, scatter_add "
    "and atomic adds on a GPU. The estimates stay right on average, but a run does not repeat "
    "exactly, and finite differences are noisier. To fix the order in torch, call "
    "torch.use_deterministic_algorithms(True)"
)


class _Difference(NamedTuple):
    what: str
    in_losses: bool
    faint: bool
    """Whether it starts no larger than rounding."""

    @property
    def rules_out(self) -> RuledOut:
        return "nothing" if self.faint else "all" if self.in_losses else "pathwise"


class Independence:
    """Repeats a batch, disturbs every second trajectory, and watches the others."""

    def __init__(self, experiment: Experiment, gradients: bool = True) -> None:
        self.experiment, self.gradients = experiment, gradients
        self.moved = experiment.each % 2 == 1
        self.kept, self.everyone = ~self.moved, experiment.each >= 0
        on, off = _UsersCalls(), _UsersCalls()
        # The search for the user's line stops at this call, and so never finds the caller's.
        self.base: Trial = with_autograd(lambda: self._run(watch=on))
        # Code that takes forces by `autograd.grad` needs gradients on.
        watch = off if on.takes_gradients else _without_gradients(off)
        experiment.base = with_autograd(lambda: experiment.run(keep=True, watch=watch))
        skipped = (f"{line} runs only without them" for line in off.lines if line not in on.lines)
        self.depends_on_gradients = off.query or next(skipped, "")
        """Where the user's code notices whether gradients are on, or ""."""
        self.order_varies = False
        """Known once `replay` has run."""

    @cached_property
    def disturbed(self) -> Trial:
        return self._kick(1.0)

    @property
    def actions_matter(self) -> bool:
        return bool(self._differ(self.base.costs, self.disturbed.costs)[self.moved].any())

    def all_alike(self) -> bool:
        """Whether the rollouts that are needed anyway show no difference that could be chance."""
        runs = (self.experiment.base, self.everyone), (self.disturbed, self.kept)
        return self.experiment.rows > 1 and not any(self._difference(*run) for run in runs)

    def blocks(self, replay: Finding) -> bool:
        return replay.status == "failed" and not self.order_varies

    def replay(self) -> Finding:
        base, again = self.base, self._run()
        found = self._difference(again, self.everyone)
        pairs = (base.costs, again.costs), (base.gradient, again.gradient)
        exact = all(x is None or y is None or finite(x).equal(finite(y)) for x, y in pairs)
        self.order_varies = found.faint if found else not exact
        if not found:
            return Finding("replay", "passed", "the same seed gives the same trajectories")
        rules_out: RuledOut = "nothing"  # Each estimator is right on the trajectories drawn.
        same_start = base.before.observation[0].equal(again.before.observation[0])
        if found.faint:
            remedy = _ORDER_OF_SUMS
        elif same_start and not base.decisions[0].allclose(again.decisions[0], equal_nan=True):
            rules_out = "all"
            remedy = (
                "The policy gives two outputs for one observation: return the mean and std, not "
                "a sample, and freeze running statistics (gradsweep.Normalized does both)"
            )
        elif found.in_losses:
            remedy = (
                "Draw from the generator passed to init, or from the global ones, or give the "
                "environment a seed(int) method; and make reset() clear all of its state"
            )
        else:
            rules_out = "pathwise"
            remedy = "Zero the simulator's own gradient buffers after each backward pass"
        detail = f"repeating a rollout with the same seed changed {found.what}"
        return Finding("replay", "failed", detail, remedy, rules_out)

    def gradients_on(self) -> Finding:
        found = self._difference(self.experiment.base, self.everyone)
        if not found or found.faint:  # torch may choose other kernels for a graph.
            return Finding(GRADIENTS_ON, "passed", "the losses are the same with and without")
        return Finding(
            GRADIENTS_ON,
            "failed",
            f"turning gradients on changed {found.what} trajectories"
            + (self.depends_on_gradients and f", and {self.depends_on_gradients}"),
            "Compute the same values whether or not the action requires a gradient. Until then "
            "pathwise is the gradient of another simulation",
            "pathwise",
        )

    def leakage(self) -> Finding:
        if self.experiment.rows < 2:
            return Finding("leakage", "skipped", "there is only one environment")
        if not (found := self._leak(self.disturbed)):
            return Finding("leakage", "passed", "trajectories do not affect each other")
        if not self.base.alive.equal(self.disturbed.alive):
            # It may be a reset that leaks, and the first step comes before any.
            steps = int(first(~(self.base.alive & self.disturbed.alive).all(1)))
            shorter = Experiment.small(self.experiment.problem, len(self.kept), horizon=steps)
            early = Independence(shorter, self.gradients)
            early.order_varies = self.order_varies
            if not early._leak(early.disturbed):
                return Finding("leakage", "passed", "none before the first episode ends")
        return Finding(
            "leakage",
            "failed",
            f"changing the actions of half the batch changed {found.what} of the others",
            "Remove what couples trajectories in the simulator or the policy: statistics "
            "over the batch, shared buffers, or contacts between copies of the scene",
            found.rules_out,
        )

    def reset(self, kicks: tuple[float, ...] = KICKS) -> Finding:
        if self.experiment.rows < 2:
            return Finding("reset", "skipped", "there is only one environment")
        ended = not self.base.alive.equal(self.disturbed.alive)
        if not ended and not hasattr(self.experiment.problem.adapter.env, "reset"):
            return Finding("reset", "skipped", "the environment does not reset by itself")
        runs = [run for run in (self.disturbed if ended else None, self._forced_reset()) if run]
        if not (runs := runs or self._provoked_reset(kicks)):
            return Finding("reset", "skipped", "no episode could be made to end early")
        if found := next(filter(None, map(self._leak, runs)), None):
            # Noise that is drawn after a reset is then other noise, which harms no estimate.
            shifted = found.in_losses and self._is_noisy()
            return Finding(
                "reset",
                "failed",
                f"ending some episodes early changed {found.what} of the others"
                + ", perhaps only by shifting their random numbers" * shifted,
                "Reset with torch.where, so that the other rows keep their values, their "
                "graph and their random numbers; or turn early termination off",
                "nothing" if shifted else found.rules_out,
            )
        return Finding("reset", "passed", "an episode's end leaves the other trajectories alone")

    def _run(self, counted: slice = slice(None), **options: Any) -> Trial:
        return self.experiment.differentiated(counted if self.gradients else None, **options)

    def _kick(self, size: float) -> Trial:
        experiment = self.experiment
        if not experiment.gaussian:  # It may take no noise, so these take their neighbours' draws.
            return self._run(_KEPT, samples=self.base.samples.roll(1, 1), only=self.moved)
        kick = size * self.moved[:, None] * experiment.normal(0)
        return self._run(_KEPT, noise=experiment.noise + kick)

    def _is_noisy(self) -> bool:
        """Whether the losses depend on what the steps draw from the global generators."""

        def steer(step: int, given: Handover) -> Handover:
            seed_globals(step, self.experiment.problem.actor.device)
            return given

        return bool(self._differ(self.base.costs, self.experiment.run(steer=steer).costs).any())

    def _provoked_reset(self, kicks: tuple[float, ...]) -> list[Trial]:
        with suppress(*REFUSALS):
            for run in map(self._kick, kicks):
                if not self.base.alive.equal(run.alive):
                    return [run]
        return []

    def _forced_reset(self) -> Trial | None:
        """Reset half the batch midway, if the environment has DiffRL's `reset(env_ids)`."""
        env, horizon = self.experiment.problem.env, self.experiment.horizon
        reset = getattr(env, "reset", None)
        if horizon < 2 or reset is None or "env_ids" not in inspect.signature(reset).parameters:
            return None

        def steer(step: int, given: Handover) -> Handover:
            if step == horizon // 2:
                with preserved_globals(self.experiment.problem.actor.device):
                    reset(env_ids=self.moved.nonzero()[:, 0].to(getattr(env, "device", None)))
            return given

        try:
            return self._run(_KEPT, steer=steer)
        except (AssertionError, NotImplementedError):  # It can only reset all of them.
            return None

    def _leak(self, run: Trial) -> _Difference | None:
        found = self._difference(run, self.kept)
        return None if found and found.faint and self.order_varies else found

    def _difference(self, run: Trial, rows: Tensor) -> _Difference | None:
        """Between this run and the undisturbed one, in these rows."""
        total = int(rows.sum())
        if (differ := self._differ(self.base.costs, run.costs) & rows).any():
            faint = self._grows_from_rounding(run)[differ].double().mean() > 0.5
            return _Difference(f"the losses of {int(differ.sum())} of {total}", True, bool(faint))
        if self.base.gradient is None or run is self.experiment.base:
            return None
        before = self.base.gradient.transpose(1, 2).flatten(0, 1)
        after = 0 * before if run.gradient is None else run.gradient.transpose(1, 2).flatten(0, 1)
        if (differ := self._differ(before, after) & rows).any():
            share = ((after - before).norm(dim=0) / before.norm(dim=0))[differ].nanmedian()
            what = f"the gradients (by {100 * share:.3g}%) of {int(differ.sum())} of {total}"
            return _Difference(what, False, bool(share < 0.01))
        # Only `rows` were counted, so no gradient may reach another trajectory's noise.
        if (stray := finite(after[:, ~rows]).norm(dim=0) / _allowance(before).median()).gt(1).any():
            return _Difference("the source of the gradients", False, bool(stray.max() < 100))
        return None

    def _differ(self, before: Tensor, after: Tensor) -> Tensor:
        """For each trajectory, from [entry, trajectory]."""
        return differs(before, after, self.experiment.epsilon, 0, _allowance(before)).any(0)

    def _grows_from_rounding(self, run: Trial) -> Tensor:
        """Whether no step widens a trajectory's gap by more than stiffness or chaos could."""
        ours, theirs = (
            finite(torch.cat([x.after.observation, x.decisions, x.costs[..., None]], 2))
            for x in (self.base, run)
        )
        sizes, epsilon = ours.abs().amax((0, 1)), self.experiment.epsilon
        gaps = largest(finite((ours - theirs) / sizes.clamp(min=sizes.median() / 10)))
        so_far = torch.cat([0 * gaps[:1], gaps[:-1]]).cummax(0).values + epsilon
        # From a gap of 1% on, a contact may be made in one run and missed in the other.
        return torch.all((gaps < so_far * epsilon**-0.4) | (so_far > 0.01), 0)


def _allowance(values: Tensor) -> Tensor:
    """A small share of how much each trajectory stands out from the typical one."""
    values = finite(values)
    spread: Tensor = (values - values.median(1, keepdim=True).values).norm(dim=0)
    return TOLERANCE * (spread + spread.median())


class _UsersCalls(TorchFunctionMode):
    """Notes the user's lines that call torch, and what they ask of autograd."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: dict[str, None] = {}
        self.query, self.takes_gradients = "", False

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        self.takes_gradients |= func in (torch.autograd.grad, Tensor.backward)
        if not inside_custom_function() and (line := users_line()):
            self.lines[line] = None
            read = getattr(getattr(func, "__self__", None), "__name__", "")
            if read in ("requires_grad", "grad_fn", "is_leaf") and not self.query:
                self.query = f"{line} asks whether they are on"
        return func(*args, **(kwargs or {}))


@contextmanager
def _without_gradients(calls: _UsersCalls) -> Iterator[None]:
    with without_autograd(), calls:
        yield
