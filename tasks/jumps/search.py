"""The switches that trajectories come near and at which results jump, and who crossed them."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends.simulator import Simulator
from ..core.declining import Attempt, refusals_as
from ..core.problem import Problem
from ..core.randomness import Purpose
from ..spec.errors import UnsupportedError
from ..stats.jumps import Jump
from .boundary import cross, deviation
from .steps import Site, StepCall, recorded_steps, traced_steps, watched_steps

REACH = 6.0
"""A boundary matters within this many of the batch's standard deviations of some trajectory."""
STEPS_TESTED, ENOUGH_TESTED = 3, 48


class _Approach(NamedTuple):
    """How near one step's trajectories came to a site's boundaries."""

    call: StepCall
    distances: Tensor
    spread: Tensor
    crossed: Tensor
    """Whether a trajectory's outcome is not the usual one."""


def simulated_jumps(simulator: Simulator, blocks: int, count: int) -> tuple[Jump, ...]:
    """Of a pure environment, in a batch of `count`. Up to `blocks` run while few have crossed."""
    problem, found = simulator.problem, dict[Site, Jump]()
    for block in range(blocks):
        key = simulator.keys(block, Purpose.GRADIENT)[0]
        if traced := traced_step(problem):
            if not traced.switches.can_switch:
                break
            with torch.no_grad():
                calls = traced_steps(traced, simulator.eager.run(problem.start(key)))
        elif recorded := simulator.recorded(key):
            calls = recorded_steps(problem, *recorded)
        else:
            with watched_steps(problem) as calls:
                simulator.eager.run(problem.start(key))
        for site, jump in _jumps(calls, found if block else None):
            found[site] = found[site].merge(jump) if block else jump
        if not any(jump.is_rare(count) for jump in found.values()):
            break
    return tuple(found.values())


def is_engine(problem: Problem) -> bool:
    """Whether its step is traced, but too large to search. Only the ends of episodes then show."""
    return (traced := traced_step(problem)) is not None and not traced.readable


def traced_step(problem: Problem) -> Any:
    """The step as another library has traced it, if the adapter offers that."""
    physics = getattr(problem.adapter, "physics", None)
    return physics and physics(problem.actor)


def watched_jumps(calls: Sequence[StepCall]) -> tuple[Jump, ...]:
    return tuple(jump for _, jump in _jumps(calls, None))


@torch.no_grad()
def _jumps(calls: Sequence[StepCall], known: Iterable[Site] | None) -> list[tuple[Site, Jump]]:
    """`known` are the sites that jump, if an earlier block has shown that."""
    approaches: dict[Site, list[_Approach]] = {}
    for site, approach in _approaches(calls):
        approaches.setdefault(site, []).append(approach)
    sites = (
        [site for site, x in approaches.items() if _is_jump(site, x)] if known is None else known
    )
    jumps = []
    for site in sites:
        crossed = torch.zeros_like(calls[0].alive)
        for approach in approaches.get(site, ()):
            crossed |= approach.crossed
        jumps.append((site, Jump(site.source or site.operation, int(crossed.sum()), len(crossed))))
    return jumps


def _approaches(calls: Sequence[StepCall]) -> Iterator[tuple[Site, _Approach]]:
    """At the steps where a site is within reach."""
    levels = []
    for call in calls:
        if call.alive.sum() > 1:
            with Attempt(), refusals_as(UnsupportedError, IndexError):
                levels.append((call, call.run({})[0]))
    for t, (call, switches) in enumerate(levels):
        for site, switch in switches.items():
            level = torch.where(call.alive[:, None], switch.level, torch.nan)
            spread = deviation(level, call.alive)
            # A level that stays as it is, such as a random goal's, is not moved by actions.
            neighbour = levels[t - 1 if t else min(1, len(levels) - 1)][1].get(site, switch)
            if neighbour is not switch and neighbour.level.shape == level.shape:
                spread = spread * ((neighbour.level != level) & call.alive[:, None]).any(0)
            distances = ((level - switch.boundary).abs() / spread).nan_to_num(torch.inf, torch.inf)
            if distances.min() <= REACH:
                outcome = switch.outcome[call.alive].median(0).values
                crossed = ((switch.outcome != outcome) & distances.isfinite()).any(1)
                yield site, _Approach(call, distances, spread, crossed)


def _is_jump(site: Site, approaches: list[_Approach]) -> bool:
    """A step that cannot run on other inputs is taken to jump."""
    nearest = sorted(approaches, key=lambda x: float(x.distances.amin(1).median()))
    tested = 0
    for call, distances, spread, _ in nearest[:: -(-len(nearest) // STEPS_TESTED)]:
        with Attempt() as attempt, refusals_as(UnsupportedError, IndexError):
            crossing = cross(call, site, distances, spread)
        if attempt.failure or crossing.jumps:
            return True
        if (tested := tested + crossing.tested) >= ENOUGH_TESTED * STEPS_TESTED:
            break
    return False
