"""`CurvatureSGD` measures a closure's curvature only if differences can be trusted."""

import itertools
import math
import random

import numpy as np
import pytest
import torch

from gradsweep import CurvatureSGD, GradsweepWarning

pytestmark = pytest.mark.filterwarnings("error")


def measured(loss, dtype=torch.float64):
    x = torch.tensor([[0.7]], dtype=dtype, requires_grad=True)
    optimizer = CurvatureSGD([x])

    def closure():
        optimizer.zero_grad()
        loss(x).sum().backward()

    optimizer.step(closure)
    assert x.item() < 0.7
    return optimizer.state[x]["curvature"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "states",
    [
        lambda: (0.9**k for k in itertools.count()),
        lambda: itertools.cycle([1, 2]),
        lambda: iter([1, 1, 2, 2]),
        lambda: iter(np.random.default_rng(0).normal(size=4)),
    ],
    ids=["a simulator", "two minibatches", "a late change", "its own generator"],
)
def test_a_closure_that_does_not_repeat_is_noticed(states, dtype):
    states = states()
    with pytest.warns(GradsweepWarning, match="does not repeat"):
        assert math.isnan(measured(lambda x: (x * next(states)).square(), dtype))


@pytest.mark.parametrize("draw", [np.random.rand, random.random])
def test_the_global_generators_repeat_and_advance_once(draw):
    np.random.seed(0)
    random.seed(0)
    expected = [draw(), draw()]
    np.random.seed(0)
    random.seed(0)
    assert measured(lambda x: draw() * x.square()) == pytest.approx(2 * expected[0])
    assert draw() == expected[1]


@pytest.mark.parametrize(
    ("loss", "dtype"),
    [
        (torch.autocast("cpu", torch.bfloat16)(lambda x: x @ x), torch.float32),
        (lambda x: x.half().square(), torch.float32),
        (torch.square, torch.bfloat16),
    ],
)
def test_16_bits_leave_the_curvature_unmeasured(loss, dtype):
    with pytest.warns(GradsweepWarning, match="float16"):
        assert math.isnan(measured(loss, dtype))


def test_a_float32_island_gets_a_longer_probe():
    assert measured(lambda x: 3 * x.float().square()) == pytest.approx(6, rel=1e-4)
