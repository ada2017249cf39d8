"""What robots' code does besides arithmetic: distances, terrains, scatters and sorts."""

import pytest
import torch
from native_programs import agree, autograd_adjoint, check_all, compiled
from torch.nn import functional as F

GENERATOR = torch.Generator().manual_seed(0)
X, TERRAIN, OWN_TERRAINS, OBSTACLES = (
    torch.randn(shape, dtype=torch.float64, generator=GENERATOR)
    for shape in ((10, 12), (9, 7), (10, 2000), (40, 3))
)
KNOTS, LINKS, ROWS = TERRAIN[:, 0].sort().values, torch.tensor([0, 2, 2, 3]), torch.arange(10)


def cell(x, size):
    return (x.sigmoid() * size).long()


def terrains(x):
    k = cell(x[:, 0], 7)
    return [
        TERRAIN[:, 2][k] * x[:, 1],
        TERRAIN.T[k, k + 1] + TERRAIN.flip(0)[k, 0],
        TERRAIN.flatten().expand(10, -1).gather(1, cell(x, 63)),
        OWN_TERRAINS[ROWS, cell(x[:, 0], 2000)],
        OWN_TERRAINS.gather(1, cell(x[:, :2], 2000)),
        x.repeat(1, 8).gather(1, cell(x[:, :2], 96)),
        x * (x > 0).gather(1, k[:, None]),
    ]


def scatters(x):
    points, k, y, z = x.view(10, 4, 3), cell(x[:, 0], 4), x.clone(), x.clone().view(10, 4, 3)
    y[ROWS, k - 4] = x[:, 1].sin()
    z[ROWS, k] += x[:, :3].square()
    return [
        y,
        z,
        points.index_add(1, LINKS, points.cos(), alpha=-1),
        x.scatter_add(1, cell(x[:, :5], 3), x[:, 5:10].sin()),
        x.slice_scatter(x[:, :2].exp(), 1, 3, 5),
        F.pad(x[:, None], (1, 2), "replicate"),
        torch.einsum("bki,k,bkj->bij", points, KNOTS[:4], points),
        x.copysign(x.roll(1, 1)),
    ]


@pytest.mark.parametrize("function", [terrains, scatters])
def test_values_gradients_and_jets(function):
    check_all(function, [X])


def test_a_sort_keeps_ties_in_order_and_puts_nan_last():
    def function(x):
        return [*x.sort(1), *x.view(10, 4, 3).sort(dim=1, descending=True, stable=True)]

    x = X.round()
    x[0, [1, 4, 5]] = torch.nan
    probe, cotangents = compiled(function, [x]), [X, None, X.view(10, 4, 3), None]
    agree(probe.values(), function(x), "values")
    agree(probe.adjoint(cotangents), autograd_adjoint(function, [x], cotangents), "gradients")


def test_operations_that_autograd_cannot_differentiate_twice():
    def function(x):
        points, image = x.view(10, 4, 3), TERRAIN[None, None]
        grid = x[:, :8].reshape(10, 4, 1, 2)
        return [
            torch.cdist(points, points),
            torch.cdist(points, points.cos(), 1),
            torch.cdist(x[:, :3], OBSTACLES),
            F.pairwise_distance(x, x.sin()),
            F.grid_sample(image.expand(10, -1, -1, -1), grid, "bilinear", "border", True),
            F.grid_sample(image, grid.view(1, 10, 4, 2), align_corners=False)[0, 0],
            x * torch.searchsorted(KNOTS, x)
            + torch.bucketize(x.round(), KNOTS.round(), right=True),
            TERRAIN.take(cell(x, 63)) * x.deg2rad() + x.relu().sinc(),
        ]

    probe, expected = compiled(function, [X]), function(X)
    agree(probe.values(), expected, "values")
    agree(probe.adjoint(expected), autograd_adjoint(function, [X], expected), "gradients", 1e-10)
    probe.verify_jet()
