"""Where autograd's double backward is wrong, the tools give the right value or an error."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations

from gradsweep import batch_hessian, hessian, hvp

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


def normed(weight_norm):
    layer = nn.Linear(2, 1, bias=False).double()
    layer.weight.data = torch.tensor([[3.0, 4.0]]).double()
    return weight_norm(layer)


def squared_output(layer):
    return layer(torch.tensor([1.0, 0.0]).double()).square()


@pytest.mark.parametrize("weight_norm", [nn.utils.weight_norm, parametrizations.weight_norm])
def test_weight_norm_equals_the_closed_form(weight_norm):
    found = hvp(squared_output, normed(weight_norm), torch.eye(3))
    assert found[0].tolist() == pytest.approx([0.72, 1.536, -1.152])
    torch.testing.assert_close(found, found.T)


def test_weight_norm_inside_torchscript_is_refused():
    fused = torch.jit.trace(lambda v: torch._weight_norm(v, v[:, :1] * 2), torch.ones(1, 2))
    with pytest.raises(ValueError, match="not symmetric"):
        hessian(lambda v: fused(v)[0, 0] ** 2, torch.tensor([[3.0, 4.0]]))


def transformer(x):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(4, 2, 8, 0.0, "gelu", batch_first=True)
    return layer.double().eval()(x[None])


@pytest.mark.parametrize(
    "fn",
    [
        transformer,
        lambda x: functional.scaled_dot_product_attention(*[x[None, None]] * 3, is_causal=True),
        functional.hardsigmoid,
        lambda x: functional.hardsigmoid(x * 2, inplace=True),
        lambda x: torch.cdist(x[:1], x[1:]),
        lambda x: torch.cdist(x[:1], x[1:], p=3),
        functional.pdist,
    ],
)
def test_fused_operations_equal_differences_of_their_gradient(fn):
    def loss(x):
        return fn(x).sin().sum()

    x, v = torch.randn(2, 3, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    sides = [torch.autograd.functional.jacobian(loss, x + step * v) for step in (1e-6, -1e-6)]
    found = (hessian(loss, x) * v).sum((2, 3))
    torch.testing.assert_close(found, (sides[0] - sides[1]) / 2e-6)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.norm() ** 2,
        lambda x: torch.linalg.vector_norm(x).square(),
        lambda x: x.square().sum().sqrt() ** 2,
        lambda x: x.abs().square().sum(),
        lambda x: torch.hypot(*x) ** 2,
    ],
)
def test_a_squared_norm_at_zero_is_refused(fn):
    with pytest.raises(ValueError, match="at exactly 0"):
        hessian(fn, torch.zeros(2))
    torch.testing.assert_close(hessian(fn, torch.ones(2)), 2 * torch.eye(2))


def test_a_kink_that_leaves_the_hessian_continuous_is_accepted():
    for fn in (lambda x: (x.abs() + x**2).sum(), lambda x: (x.abs() ** 3 + x**2).sum()):
        torch.testing.assert_close(hessian(fn, torch.zeros(2)), 2 * torch.eye(2))


@pytest.mark.parametrize(
    "cast", [torch.Tensor.half, torch.autocast("cpu", torch.bfloat16)(lambda x: x @ torch.eye(2))]
)
def test_16_bits_inside_a_function_are_refused(cast):
    x, layer = torch.ones(3, 2), nn.Linear(2, 2)
    for call in (
        lambda: hessian(lambda x: cast(x).float().square().sum(), x),
        lambda: batch_hessian(lambda x: cast(x).float().square().sum(1), x),
        lambda: hvp(lambda layer: cast(layer(x)).float().square().sum(), layer, torch.ones(6)),
    ):
        with pytest.raises(ValueError, match=r"partly in b?float16"):
            call()


def test_the_callers_autocast_and_a_float32_island_give_the_value():
    x = torch.tensor([[0.7, 1.3], [0.1, 0.9]])
    expected = torch.diag_embed(6 * x)
    with torch.autocast("cpu", torch.bfloat16):
        found = batch_hessian(lambda x: ((x @ torch.eye(2)) ** 3).sum(1), x)
    torch.testing.assert_close(found, expected)
    found = batch_hessian(lambda x: (x.float() ** 3).sum(1).double(), x.double())
    torch.testing.assert_close(found.float(), expected)


@pytest.mark.parametrize("fails", [False, True])
def test_modules_generators_and_flags_are_left_as_they_were(fails):
    layer, other = normed(nn.utils.weight_norm), nn.BatchNorm1d(1).double()

    def state():
        flags = torch.backends.cuda.flash_sdp_enabled(), torch.is_autocast_cache_enabled()
        draws = torch.get_rng_state().tolist(), np.random.get_state()[2], random.getstate()
        return id(layer.weight), other.running_mean.item(), flags, draws

    def fn(layer):
        x = torch.randn(4, 2).double() + np.random.rand() + random.random()
        return other(layer(x)).sin().sum() * (1 / (not fails))

    before = state()
    if fails:
        with pytest.raises(ZeroDivisionError):
            hvp(fn, layer, torch.ones(3))
    else:
        hvp(fn, layer, torch.ones(3))
        hessian(lambda x: fn(layer) * x.square(), torch.ones(()))
    assert state() == before
