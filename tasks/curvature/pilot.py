"""The first blocks of the curvature stage, which find the distances that all the others use."""

import math
from collections.abc import Sequence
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
    """Of the trajectories that chose the distances, at every distance that they tried."""
    stencils: Stencils = field(default_factory=Stencils)


def run_pilot(
    simulator: Simulator,
    bundle: range,
    direction: Tensor,
    methods: tuple[str, ...],
    capabilities: Capabilities,
) -> Pilot:
    """It measures all of the first `bundle`, but only its first few blocks choose the distances."""
    problem, settings = simulator.problem, simulator.problem.settings
    differences = _takes_differences(methods, capabilities)
    count = max(min(-(-ENOUGH_TRAJECTORIES // problem.block), problem.blocks // 3), 1)
    frugal = simulator.is_costly and settings.curvature is None

    def at_zero(blocks: range, orders: Orders) -> Samples:
        return measure_blocks(simulator, blocks, direction, orders, capabilities)

    if not (settings.searches or differences):  # Then the natural step is all there is to find.
        first = at_zero(bundle, Orders(methods))
        return Pilot(Orders(_still_useful(methods, first), (), first.scale), len(bundle), first)

    first = at_zero(bundle, Orders(methods, (0.0,)))
    orders = Orders(_still_useful(methods, first), (0.0,), first.scale)
    rest = bundles(range(len(bundle), count), len(bundle))
    samples = reduce(Samples.merge, (at_zero(blocks, orders) for blocks in rest), first)
    losses = {0.0: samples.losses[0.0][: count * problem.block]}
    widths, errors = list[float](), list[str]()

    def measure(distances: Sequence[float], blocks: range = range(count)) -> dict[float, Array]:
        each = bundles(blocks, len(bundle))
        parts = [losses_at(simulator, x, direction, distances, first.scale) for x in each]
        errors.extend(error for _, error in parts if error)
        return {x: np.concatenate([[], *(found[x] for found, _ in parts)]) for x in distances}

    def add_pairs(*natural_steps: float) -> None:
        widths.extend(new := [x * first.scale for x in natural_steps])
        losses.update(measure([sign * width for width in new for sign in (1, -1)]))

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
        rollouts = min(SHARED_STEPS + left // count, MOST_STEPS) if frugal else MOST_STEPS
        losses = search(lambda x: measure([x])[x], losses, rollouts)
        kept = shortlist(Line(losses), SHARED_STEPS) if count < problem.blocks else list(losses)
        shared = [*dict.fromkeys(shared + kept)]

    others = measure(shared[1:], bundle[count:])
    whole = samples.losses | {x: np.concatenate([losses[x], others[x]]) for x in others}
    samples = replace(samples, losses=whole, usage=simulator.usage)
    samples = replace(samples, step_error=next(iter(errors), ""))
    stencils = Stencils.of(problem.actor, direction, widths)
    if _checks_backward(methods, capabilities) and not samples.failure:
        samples = replace(
            samples, failure=wrong_double_backward(samples, levels(samples, stencils))
        )
    orders = Orders(_still_useful(methods, samples), tuple(shared), samples.scale)
    return Pilot(orders, max(count, len(bundle)), samples, losses, stencils)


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
