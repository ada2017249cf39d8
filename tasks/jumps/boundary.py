"""Whether a step's results jump at a switch, or join continuously as a ramp's do.

Newton's method moves each trajectory's inputs onto the switch's boundary, whether or not any
trajectory got there. The step then runs just either side of it, at two distances.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .steps import Site, StepCall

NEWTON_STEPS = 8
# Distances are in standard deviations of the switch's level, over the batch.
LONGEST_MOVE, NEAR, WIDENING = 3.0, 1e-3, 16
SMALLEST_JUMP = 1e-3  # In standard deviations of the result.


class Crossing(NamedTuple):
    tested: int
    """How many trajectories could be put on both sides."""
    jumps: bool


def cross(call: StepCall, site: Site, distances: Tensor, spread: Tensor) -> Crossing:
    """Each trajectory goes to the nearest of the site's entries, by `distances` [row, entry]."""
    distance, entry = distances.min(1, keepdim=True)
    unit, usable = spread[entry], distance.isfinite()
    point = {k: x for k in call.movable if (x := call.by_row(call.inputs[k])) is not None}
    variances = {k: deviation(x, call.alive).square() for k, x in point.items()}
    switch = call.run({})[0][site]
    boundary = switch.boundary.gather(1, entry)

    def margin(at: dict[int, Tensor]) -> tuple[Tensor, Tensor]:
        switches, outputs = call.run(at)
        return (switches[site].level.gather(1, entry) - boundary) / unit, call.results_at(
            site, outputs
        )

    for _ in range(NEWTON_STEPS):
        leaves = {k: x.detach().requires_grad_() for k, x in point.items()}
        with torch.enable_grad():
            off = torch.where(usable, margin(leaves)[0], 0.0)
            if not off.requires_grad:  # No action moves it, or it only follows another switch.
                return Crossing(0, False)
            slopes = torch.autograd.grad(off.sum(), [*leaves.values()], materialize_grads=True)
        # The shortest move, in the inputs' own standard deviations, that raises the margin by 1.
        ways = {k: variances[k] * slope for k, slope in zip(point, slopes, strict=True)}
        rate = sum(
            (way * slope).sum(1, keepdim=True)
            for way, slope in zip(ways.values(), slopes, strict=True)
        )
        ways = {k: (way / rate).nan_to_num(0, 0, 0) for k, way in ways.items()}
        move = off.detach().nan_to_num(0).clamp(-LONGEST_MOVE, LONGEST_MOVE)
        point = {k: (x - move * ways[k]).to(x.dtype) for k, x in point.items()}
        if (move.abs() < NEAR / 4).double().mean() > 0.75:
            break

    def sides(distance: float) -> list[tuple[Tensor, Tensor]]:
        return [
            margin({k: (x + d * ways[k]).to(x.dtype) for k, x in point.items()})
            for d in (distance, -distance)
        ]

    (above, ahead), (below, behind) = sides(NEAR)
    (_, far_ahead), (_, far_behind) = sides(NEAR * WIDENING)
    tested = usable & (above > 0) & (below < 0)
    smooth = (far_ahead - far_behind - ahead + behind) / (WIDENING - 1)
    rounding = 100 * torch.finfo(switch.level.dtype).eps * ahead.abs()
    allowed = 5 * smooth.abs() + rounding + SMALLEST_JUMP * deviation(ahead, tested[:, 0])
    return Crossing(
        int(tested.sum()), bool((tested & ((ahead - behind - smooth).abs() > allowed)).any())
    )


def deviation(x: Tensor, rows: Tensor) -> Tensor:
    """Each column's standard deviation over these rows, where it is finite."""
    x = torch.where(rows[:, None] & x.isfinite(), x.double(), torch.nan)
    return (x - x.nanmean(0)).square().nanmean(0).sqrt().nan_to_num(0)
