"""The first blocks of the curvature stage, which find the distances that all the others use."""

import math
from dataclasses import dataclass, field, replace
from functools import reduce

import numpy as np
from torch import Tensor

from ..backends.simulator import Simulator
from ..spec.capabilities import Capabilities
from ..spec.stages import bundles
from ..stats.covariance import Array
from ..stats.line import Line
from ..stats.line_search import search, shortlist
from .block import Orders, losses_at, measure_blocks
from .differences import NARROW, WIDE, WIDTHS, Stencils, is_smooth, levels
from .samples import Samples
from .trust import wrong_double_backward

ENOUGH_TRAJECTORIES = 128
CHECKED_STEPS = 21
# Rollouts for the search, beyond those of finite differences: in the pilot, and in other blocks.
MOST_STEPS, SHARED_STEPS = 9, 2


@dataclass(frozen=True)
class Pilot:
    orders: Orders
    blocks: int = 0
    samples: Samples = field(default_factory=lambda: Samples({}))
    """With the losses at the distances of `orders` only."""
    losses: dict[float, Array] = field(default_factory=dict)
    """At every distance that the pilot tried."""
    stencils: Stencils = field(default_factory=Stencils)


def run_pilot(
    simulator: Simulator, direction: Tensor, methods: tuple[str, ...], capabilities: Capabilities
) -> Pilot:
    problem, settings = simulator.problem, simulator.problem.settings
    differences = _takes_differences(methods, capabilities)
    count = max(min(-(-ENOUGH_TRAJECTORIES // problem.block), problem.blocks // 3), 1)
    frugal = simulator.is_costly and settings.curvature is None

    def block(index: int, orders: Orders) -> Samples:
        return measure_blocks(simulator, range(index, index + 1), direction, orders, capabilities)

    if not (settings.searches or differences):  # Then the natural step is all there is to find.
        first = block(0, Orders(methods))
        return Pilot(Orders(_still_useful(methods, first), (), first.scale), 1, first)

    first = block(0, Orders(methods, (0.0,)))
    orders = Orders(_still_useful(methods, first), (0.0,), first.scale)
    samples = reduce(Samples.merge, (block(k, orders) for k in range(1, count)), first)
    losses, widths, errors = dict(samples.losses), list[float](), list[str]()

    def measure(*distances: float) -> dict[float, Array]:
        blocks = bundles(range(count), 1)
        parts = [losses_at(simulator, x, direction, distances, first.scale) for x in blocks]
        errors.extend(error for _, error in parts if error)
        return {x: np.concatenate([found[x] for found, _ in parts]) for x in distances}

    def add_pairs(*natural_steps: float) -> None:
        widths.extend(new := [x * first.scale for x in natural_steps])
        losses.update(measure(*(sign * width for width in new for sign in (1, -1))))

    if differences and not frugal and not samples.precision.skip_reason("finite_difference"):
        add_pairs(*WIDTHS)
        rough = "finite_difference" in methods and not is_smooth(losses, *widths)
        add_pairs(WIDE if rough else NARROW)
    else:
        add_pairs(WIDTHS[0])
    shared = list(losses)

    if settings.searches:
        # A frugal block takes 6 of its 7 rollouts. The rest go to the quick checks and the pilot.
        left = max(problem.blocks - math.ceil(CHECKED_STEPS / settings.horizon), 0)
        spare = SHARED_STEPS + left // count
        rollouts = min(spare, MOST_STEPS) if frugal else MOST_STEPS
        losses = search(lambda x: measure(x)[x], losses, rollouts)
        kept = shortlist(Line(losses), SHARED_STEPS) if count < problem.blocks else list(losses)
        shared = [*dict.fromkeys(shared + kept)]

    stencils = Stencils.of(problem.actor, direction, widths)
    samples = replace(samples, losses={x: losses[x] for x in shared}, usage=simulator.usage)
    samples = replace(samples, step_error=next(iter(errors), ""))
    if _checks_backward(methods, capabilities) and not samples.failure:
        samples = replace(
            samples, failure=wrong_double_backward(samples, levels(samples, stencils))
        )
    orders = Orders(_still_useful(methods, samples), tuple(shared), samples.scale)
    return Pilot(orders, count, samples, losses, stencils)


def needs_pilot(methods: tuple[str, ...], capabilities: Capabilities) -> bool:
    """Whether the curvature depends on a distance. A search for the step always does."""
    return "score" in methods or _takes_differences(methods, capabilities)


def _takes_differences(methods: tuple[str, ...], capabilities: Capabilities) -> bool:
    return "finite_difference" in methods or _checks_backward(methods, capabilities)


def _checks_backward(methods: tuple[str, ...], capabilities: Capabilities) -> bool:
    """A hand-written backward is checked even if no one asked."""
    wanted = "pathwise" in methods and not capabilities.no_second_derivative
    return wanted and capabilities.custom_backward


def _still_useful(methods: tuple[str, ...], samples: Samples) -> tuple[str, ...]:
    """A second derivative that has failed once is not taken again."""
    return tuple(x for x in methods if x != "pathwise" or not samples.failure)
