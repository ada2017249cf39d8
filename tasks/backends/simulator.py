"""Runs one stage's rollouts, each on the first backend that takes it, and keeps the account."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from ..core.backend import Backend, Derivatives, Rollout
from ..core.backward import Adjoint, BackwardRule
from ..core.declining import Attempt
from ..core.env_adapters import StatefulEnv
from ..core.precision import Precision
from ..core.problem import Problem
from ..core.randomness import BatchKey, Purpose, Stream, global_state, seed_globals
from ..core.step import Start
from ..core.trajectories import Trajectories
from ..core.unfused import unfused
from ..spec.errors import UnsupportedError
from ..spec.usage import Usage
from .choice import was_requested
from .eager import AutogradRollout, EagerBackend
from .graph import require_no_state
from .recording.step import RecordedStep

Output = TypeVar("Output")


class Simulator:
    """`microbatches` splits each block to save memory. `backends` are from `choose_backends`."""

    def __init__(
        self, problem: Problem, backends: Sequence[Backend], microbatches: int = 1
    ) -> None:
        self.problem, self.backends, self.microbatches = problem, backends, microbatches
        self.eager = cast(EagerBackend, backends[-1])
        self.usage = Usage()
        self.is_costly = problem.stateful
        """Whether every rollout runs the user's own code, so that few should be spent."""
        self.has_jets = not problem.stateful
        """False where the simulator could keep a tangent after the rollout."""
        self._earlier_ends = self._episode_ends()
        self._starts: dict[BatchKey, Start] = {}

    def keys(self, block: int, purpose: Purpose, blocks: int = 1) -> list[BatchKey]:
        """The block's microbatches, which hold the same trajectories as the whole block."""
        key = self.problem.key(block, purpose, blocks)
        if self.microbatches == 1 or self.problem.stateful or not self.draws_nothing:
            return [key]
        count = min(self.microbatches, key.size)
        edges = [key.size * k // count for k in range(count + 1)]
        return [replace(key, first=first, last=last) for first, last in pairwise(edges)]

    def rollout(
        self,
        key: BatchKey,
        *,
        noisy: bool = True,
        offset: Tensor | None = None,
        rule: BackwardRule | None = None,
    ) -> Rollout:
        """`offset` is added to the weights after the warm-up. A pass like `rule` may follow."""
        start = self._start(key) if noisy else self._start(key).without_noise
        with self.problem.actor.shifted(offset):
            return self._first(start, lambda backend: backend.rollout(start, rule))

    def side_by_side(self, key: BatchKey, offsets: Sequence[Tensor]) -> list[Rollout]:
        """A rollout for each offset, if the first backend can make them in one pass, or else []."""
        backend = self.backends[0]
        if hasattr(backend, "side_by_side"):
            with Attempt():
                found = backend.side_by_side(start := self._start(key), offsets)
                return [self._done(backend, start, rollout, "") for rollout in found]
        return []

    @torch.no_grad()
    def trajectories(self, keys: Sequence[BatchKey]) -> Trajectories:
        return Trajectories.join([self.rollout(key).trajectories() for key in keys])

    @torch.no_grad()
    def costs(
        self, keys: Sequence[BatchKey], *, noisy: bool = True, offset: Tensor | None = None
    ) -> Tensor:
        return torch.cat([self.rollout(key, noisy=noisy, offset=offset).costs for key in keys])

    def zero_noise_costs(self, keys: Sequence[BatchKey], count: int) -> Tensor | None:
        """Of the first `count` trajectories, if that is the baseline."""
        wanted = self.problem.settings.baseline == "zero_noise"
        return self.costs(keys, noisy=False)[:count] if wanted else None

    def vjp(
        self, key: BatchKey, rule: BackwardRule, rollout: Rollout | None = None
    ) -> tuple[Rollout, Adjoint]:
        """A backward pass, through an earlier `rollout` of this key if that allows one."""
        if self.problem.stateful:
            require_no_state(rule)
        if rollout is not None:
            with Attempt():
                return rollout, rollout.vjp(rule)
        start = self._start(key)

        def both_passes(backend: Backend) -> tuple[Rollout, Adjoint]:
            rollout = backend.rollout(start, rule)
            return rollout, rollout.vjp(rule)

        return self._first(start, both_passes, "" if rule.plain else "a backward rule")

    def jet(self, key: BatchKey, direction: Tensor) -> Derivatives:
        start, parts = self._start(key), list(self.problem.actor.unflatten(direction).values())
        found: Derivatives = self._first(
            start, lambda backend: _optional(backend, "jet")(start, parts), "forward derivatives"
        )
        return found

    def precision(self, key: BatchKey) -> tuple[Precision, Rollout | None]:
        """The types in which the rollout computes, and the rollout if finding them took one."""
        start = self._start(key)
        for backend in self.backends[:-1]:
            with Attempt():
                return _optional(backend, "precision")(start)  # type: ignore[no-any-return]
        del self._starts[key]
        return self._done(self.eager, start, self.eager.precision(start), "precision")

    def recorded(self, key: BatchKey) -> tuple[RecordedStep, Start] | None:
        """The verified recording of a step, if a backend has one, and the start that it fits."""
        for backend in self.backends[:-1]:
            with Attempt():
                return _optional(backend, "recorded")(self._start(key)), self._start(key)
        self.eager.spare = None
        return None

    def run_users_code(self, key: BatchKey) -> AutogradRollout:
        """A rollout with its whole graph, for second derivatives by autograd."""
        return self._with_graph(key, self.eager.run)

    def watch_users_code(self, key: BatchKey) -> tuple[Precision, AutogradRollout]:
        """`precision` and `run_users_code` from one rollout."""
        return self._with_graph(key, self.eager.watch)

    def _with_graph(self, key: BatchKey, run: Callable[[Start], Output]) -> Output:
        self._starts.pop(key, None)
        start = self._new_start(key)
        with unfused():
            output = run(start)
        self._count(key.count * len(start.noise))
        return output

    def _count(self, steps: int) -> None:
        ends = self._episode_ends()
        ended = ends is None or ends != self._earlier_ends
        self.usage = self.usage.merge(Usage(steps, episode_ended=ended))

    def _episode_ends(self) -> int | None:
        adapter = self.problem.adapter
        return int(adapter.episode_ends) if isinstance(adapter, StatefulEnv) else None

    def _first(self, start: Start, work: Callable[[Backend], Output], job: str = "") -> Output:
        """`job` names the work if it is more than a plain rollout."""
        for backend in self.backends[:-1]:
            with Attempt() as attempt:
                return self._done(backend, start, work(backend), job)
            self._note(backend, attempt, job)
        del self._starts[start.key]  # The user's code may change it.
        return self._done(self.eager, start, work(self.eager), job)

    def _done(self, backend: Backend, start: Start, output: Output, job: str) -> Output:
        self._count(start.noise.shape[:2].numel())
        self.usage = self.usage.merge(Usage(backends=() if job else (backend.name,)))
        return output

    def _note(self, backend: Backend, attempt: Attempt, job: str) -> None:
        settings, reason = self.problem.settings, attempt.failure
        note = f"{backend.name} declined{f' {job}' if job else ''}: {reason}"
        warns = attempt.unexpected or (not job and was_requested(backend, settings))
        warning = f"the {backend.name} backend could not run, so another did: {reason}"
        warnings = (warning,) if warns else ()
        self.usage = self.usage.merge(Usage(notes=(note,), warnings=warnings))

    def _start(self, key: BatchKey) -> Start:
        """Rollouts of one block share their starts, for as long as only fast backends run."""
        if key not in self._starts:
            self._starts = {x: start for x, start in self._starts.items() if x.whole == key.whole}
            self._starts[key] = self._new_start(key)
        return self._starts[key]

    def _new_start(self, key: BatchKey) -> Start:
        before, start = self.problem.warmup_steps, self.problem.start(key)
        self._count(self.problem.warmup_steps - before)
        return start

    @cached_property
    def draws_nothing(self) -> bool:
        """Whether a rollout leaves the global generators alone, so rows can be regrouped."""
        key = BatchKey(self.problem.settings.seed, 0, Purpose.CHECK, 2)
        device = self.problem.actor.device
        seed_globals(key.integer(Stream.GLOBAL_STEPS), device)
        before = global_state(device)
        with torch.no_grad():
            self.eager.run(self.problem.start(key))
        return global_state(device) == before


def _optional(backend: Backend, method: str) -> Any:
    if not hasattr(backend, method):
        raise UnsupportedError(f"it has no `{method}` method")
    return getattr(backend, method)
