"""Each decomposition has its operation's values and derivatives, at kinks and far out too."""

import pytest
import torch
from torch.nn import functional

from gradsweep.tasks.compiler.decompositions import DECOMPOSITIONS
from gradsweep.tasks.compiler.expansion import decomposed
from gradsweep.tasks.compiler.jet_rules import jet_of
from gradsweep.tasks.compiler.jets import Taylor, moving
from gradsweep.tasks.compiler.recorder import record

X = torch.tensor([[0, 1, -1], [0.3, -0.6, 2.5], [-800, 0.5, 800]], dtype=torch.float64)
MEAN = torch.tensor([0.5, 1, 2], dtype=torch.float64)
FUNCTIONS = {
    **{
        name: getattr(functional, name)
        for name in ("elu", "selu", "gelu", "hardtanh", "leaky_relu", "silu", "logsigmoid")
    },
    "mish": lambda x: functional.mish(x / 8),  # Autograd itself overflows further out.
    "celu": lambda x: functional.celu(x, 0.5),
    "tanh gelu": lambda x: functional.gelu(x, approximate="tanh"),
    "softplus": lambda x: functional.softplus(x) + functional.softplus(x, 2, 1.5),
    "threshold": lambda x: functional.threshold(x, 0.3, -2),
    "in place": lambda x: functional.elu(y := 2 * x, inplace=True) * y,
    "softmax": lambda x: x.softmax(1) + x.log_softmax(0) + torch.ops.aten._safe_softmax(x, 0),
    "logsumexp": lambda x: x.logsumexp(1) + x.logsumexp((0, 1), True),
    "spread": lambda x: x.var() + x.var(0, correction=0) + x.std(1, keepdim=True),
    "layer norm": lambda x: (
        functional.layer_norm(x, [3], x[0], x[1]) + functional.layer_norm(x, [3, 3])
    ),
    "batch norm": lambda x: functional.batch_norm(x, MEAN, MEAN, x[0], x[1]),
    "added": lambda x: x.addcmul(x, x.T, value=2) + x.addcdiv(x, x + 3),
    "products": lambda x: x.addmm(x, x.T, beta=2, alpha=3) + x[0].addmv(x, x[1]) + x[0] @ x[1],
    "batched": lambda x: torch.baddbmm(x, x[None], x[None], beta=0) + x.mv(x[0]),
    "lerp": lambda x: x.lerp(x.T, x[1]) + x.lerp(x.T, 0.2) + x.lerp(x.T, 0.7),
    "bases": lambda x: (x * x + 1).log2() + (x * x + 1).log10() + x.sin().exp2() + x.frac(),
    "angles": lambda x: x.deg2rad().sin() + x.rad2deg() + (x + 0.1).sinc(),
    "tables": lambda x: x.take(torch.searchsorted(MEAN, x) + torch.bucketize(x, MEAN, right=True)),
    "losses": lambda x: (
        functional.huber_loss(x, x.T, reduction="none", delta=0.8)
        + functional.smooth_l1_loss(x, x.T, reduction="none", beta=0.8)
        + functional.smooth_l1_loss(x, x.cos(), beta=0)
        + functional.smooth_l1_loss(x, 0 * X)
        + functional.mse_loss(x, x.sin())
        + functional.mse_loss(x, X.T, reduction="sum")
    ),
    "pairs": lambda x: functional.pairwise_distance(x, x.T),
}
# Autograd has no second derivative of these.
ONCE = {
    "distances": lambda x: torch.cdist(x, x + 1).sum() + torch.cdist(x.sin().repeat(9, 1), x),
    "terrain": lambda x: functional.grid_sample(
        X.sin()[None, None], x[None, None, :, :2] + 0.1, align_corners=False
    ),
}
CELLS = {"_thnn_fused_gru_cell": torch.nn.GRUCell, "_thnn_fused_lstm_cell": torch.nn.LSTMCell}


def along_a_line(function):
    """The values, and the two derivatives of their weighted sum."""
    s = torch.zeros((), dtype=torch.float64, requires_grad=True)
    values = function(X + s * X.cos())
    (slope,) = torch.autograd.grad(weighted(values) + s**3, s, create_graph=True)
    return values, slope, torch.autograd.grad(slope, s)[0]


def weighted(x):
    return X.new_zeros(()) if x is None else x.flatten() @ torch.arange(1, x.numel() + 1).double()


def program_of(function):
    x = X.clone()
    return record(lambda: [function(x)], [x], user_code=True)


def names(program):
    return {x.func.overloadpacket.__name__.removesuffix("_") for x in program.operations}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_decomposed_program_and_its_jet_agree_with_autograd(name):
    function = FUNCTIONS[name]
    (program, constants), expected = program_of(function), along_a_line(function)
    program = decomposed(program, ())
    assert not names(program) & DECOMPOSITIONS.keys()
    torch.testing.assert_close(along_a_line(lambda x: program.module(x, *constants)[0]), expected)
    with moving([x := X.clone()], [(X.cos(), None)]), Taylor():
        output = function(x)
    torch.testing.assert_close([*map(weighted, jet_of(output))], expected[1:])


@pytest.mark.parametrize("function", ONCE.values(), ids=ONCE)
def test_a_jet_that_autograd_lacks_agrees_with_differences(function):
    low, middle, high = (weighted(function(X + s * X.cos())) for s in (-1e-3, 0, 1e-3))
    with moving([x := X.clone()], [(X.cos(), None)]), Taylor():
        output = function(x)
    expected = [middle, (high - low) / 2e-3, (high - 2 * middle + low) / 1e-6]
    found = [*map(weighted, (output, *jet_of(output)))]
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


def test_every_decomposition_is_tested():
    used = set().union(*(names(program_of(f)[0]) for f in (FUNCTIONS | ONCE).values()))
    assert used | CELLS.keys() >= DECOMPOSITIONS.keys()


@pytest.mark.parametrize("name", CELLS)
def test_the_fused_cells_of_a_gpu_are_those_of_a_cpu(name):
    cell, (hidden, before) = CELLS[name](3, 3).double(), (X.sin(), X.cos())
    lstm = isinstance(cell, torch.nn.LSTMCell)
    products = X.tanh() @ cell.weight_ih.T, hidden @ cell.weight_hh.T
    found = DECOMPOSITIONS[name](*products, before if lstm else hidden, cell.bias_ih, cell.bias_hh)
    torch.testing.assert_close(found, cell(X.tanh(), (hidden, before) if lstm else hidden))


def test_an_operation_that_has_a_rule_stays():
    assert names(decomposed(program_of(functional.mish)[0], {"softplus"})) == {
        "softplus",
        "tanh",
        "mul",
    }
