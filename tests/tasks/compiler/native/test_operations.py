"""Every operation of the native generator, held to torch and autograd."""

import math
from itertools import product

import pytest
import torch
from native_programs import agree, autograd_adjoint, check_jets, compiled
from torch.nn import functional as F

from gradsweep.tasks.spec.errors import UnsupportedError

SPECIAL = [0.0, 1.0, -1.0, 0.5, -2.0, 2.5, 30.0, -30.0, math.inf, -math.inf, math.nan]
NAMES = (
    "abs acos asin asinh atan atanh ceil cos cosh erf exp exp2 expm1 floor frac log log10 log1p "
    "log2 neg reciprocal relu round rsqrt sigmoid sign sin sinh sqrt square tan tanh trunc"
)
UNARY = {name: getattr(torch, name) for name in NAMES.split()} | {
    "softplus": lambda x: F.softplus(x, 2.0, 5.0),
    "elu": F.elu,
    "celu": lambda x: F.celu(x, 0.5),
    "selu": F.selu,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "mish": F.mish,
    "leaky_relu": F.leaky_relu,
    "hardtanh": F.hardtanh,
    "relu6": F.relu6,
    "threshold": lambda x: F.threshold(x, 0.5, 3.0),
    "clamp": lambda x: x.clamp(-1, 0.5),
    "clamp_min": lambda x: x.clamp(min=0),
    "clamp_max": lambda x: x.clamp_max(1),
    "nan_to_num": lambda x: x.nan_to_num(1.0, 2.0, 3.0),
    "finite": lambda x: torch.where(x.isfinite() & ~x.isinf() & ~x.isnan(), x, 7.0),
    **{f"pow{p}": lambda x, p=p: x**p for p in (0, 1, 3, 1.5, 0.5, -1, -2, 0.3)},
    "exponential": lambda x: 2.0**x,
}
BINARY = {
    **{x: getattr(torch, x) for x in ("add", "sub", "mul", "div", "maximum", "minimum", "atan2")},
    **{x: getattr(torch, x) for x in ("pow", "hypot", "fmod", "remainder", "logaddexp")},
    "floored": lambda a, b: torch.div(a, b, rounding_mode="floor"),
    "truncated": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
    "clamp": lambda a, b: a.clamp(b, b * b),
    "clamp_min": lambda a, b: a.clamp(min=b),
    "where": lambda a, b: torch.where(a >= b, a.sqrt(), b),
    "lerp": lambda a, b: torch.lerp(a, b, 0.3),
    "norm": lambda a, b: torch.stack([a, b], 1).norm(dim=1),
    "amax": lambda a, b: torch.stack([a, b, a], 1).amax(1),
    "min": lambda a, b: torch.stack([a, b], 1).min(1).values,
    "unused": lambda a, b: torch.stack([a, b], 1).sqrt()[:, 0],
    "detached": lambda a, b: a * b.sqrt().detach(),
}

LOOSE = ("remainder", "logaddexp")


def separately(functions, columns):
    """One program in which each function has inputs of its own."""
    count = len(columns)

    def together(*xs):
        return [f(*xs[count * k : count * (k + 1)]) for k, f in enumerate(functions.values())]

    return together, [x.clone() for _ in functions for x in columns]


@pytest.mark.parametrize(("functions", "arity"), [(UNARY, 1), (BINARY, 2)], ids=["unary", "binary"])
def test_values_and_gradients_match_at_kinks_ties_and_non_finite_numbers(functions, arity):
    torch.manual_seed(0)
    special = torch.tensor(list(product(SPECIAL, repeat=arity)), dtype=torch.float64)
    points = torch.cat([special, 2 * torch.randn(100, arity, dtype=torch.float64)])
    function, inputs = separately(functions, points.unbind(1))
    probe, cotangents = (
        compiled(function, inputs),
        [torch.rand_like(points[:, 0])] * len(functions),
    )
    gradients = probe.adjoint(cotangents), autograd_adjoint(function, inputs, cotangents)
    for k, (name, y, expected) in enumerate(
        zip(functions, probe.values(), function(*inputs), strict=True)
    ):
        # These differ only in the gradient at a value that is itself not finite.
        rows = points.isfinite().all(1) if name in LOOSE else slice(None)
        agree(y[rows], expected[rows], name)
        for j in range(arity * k, arity * (k + 1)):
            agree(gradients[0][j][rows], gradients[1][j][rows], f"gradient of {name}")


@pytest.mark.parametrize(("functions", "arity"), [(UNARY, 1), (BINARY, 2)], ids=["unary", "binary"])
def test_jets_match_double_backward(functions, arity):
    torch.manual_seed(0)
    columns = (0.05 + 0.9 * torch.rand(arity, 40, dtype=torch.float64)).unbind()
    function, inputs = separately(functions, columns)
    check_jets(function, inputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_elementary_functions_are_right_to_a_few_units_in_the_last_place(dtype):
    torch.manual_seed(0)
    names = "exp expm1 log log1p sin cos tan tanh atan asin acos erf sigmoid sqrt floor round"
    sizes = torch.cat(
        [
            10 ** torch.linspace(-44, 38, 4000, dtype=dtype),
            8 * torch.rand(20000, dtype=dtype),
            800 * torch.rand(4000, dtype=dtype),
        ]
    )
    x = torch.cat([sizes, -sizes])
    found = compiled(lambda x: [getattr(x, name)() for name in names.split()], [x]).values()
    info = torch.finfo(dtype)
    for name, y in zip(names.split(), found, strict=True):
        expected = getattr(x.double(), name)().to(dtype)
        torch.testing.assert_close(
            y,
            expected,
            rtol=4 * info.eps,
            atol=info.tiny,
            equal_nan=True,
            msg=lambda x, name=name: f"{name}: {x}",
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_matrices_of_every_remainder_in_both_layouts(dtype):
    """Small integers make every product exact. A NaN must stay in its own row."""
    generator = torch.Generator().manual_seed(0)

    def integers(*shape):
        return torch.randint(-4, 5, shape, generator=generator).to(dtype)

    shapes = [(rows, columns) for rows in (1, 3, 5, 8, 11, 22, 27) for columns in (3, 8, 13, 514)]
    matrices = [integers(*shape) for shape in shapes]

    def function(x):
        return [x[:, : m.shape[1]] @ m.T for m in matrices]

    x = integers(19, 514)
    x[6, 0] = math.nan
    probe, expected = compiled(function, [x]), function(x)
    cotangents = [integers(*y.shape) for y in expected]
    found = probe.values(), probe.adjoint(cotangents)
    expected = expected, autograd_adjoint(function, [x], cotangents)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


ROWS = 5
GENERATOR = torch.Generator().manual_seed(0)
MATRIX, MASSES, TERRAIN = (
    torch.randn(shape, dtype=torch.float64, generator=GENERATOR)
    for shape in ((6, 7), (ROWS,), (9, 9))
)
PAIRS = torch.tensor([0, 2, 2, 5])


def written(x, count):
    y = torch.zeros(len(x), 4, 2, dtype=x.dtype)
    y[:, :3] = x.view(-1, 3, 2)
    row = y[:, 1]
    y[:, 0, 1] += x[:, 5].sin()
    row.mul_(2).add_(1)
    y[:, 3].fill_(0.5)
    y[y > 1.5] = 0.25
    z = x.clone()
    z[:, [1, 3]] = x[:, :2] ** 2
    return [
        y,
        F.relu(z * 1, inplace=True),
        z.index_add(1, PAIRS, x[:, :4]),
        z.masked_fill(x < 0, 2),
    ]


def products(x, count):
    a, b = x[:, :3], x[:, 3:]
    outer = a[:, :, None] * b[:, None]
    return [
        x @ MATRIX,
        (MATRIX.T @ x.T).T,
        x @ MATRIX[:, 0],
        x.view(-1, 2, 3) @ MATRIX[:3, :2],
        MATRIX[:4, :6] @ x[:, :, None],
        (outer + torch.eye(3)) @ outer.mT,
        torch.einsum("nij,nj->ni", outer, a),
        torch.linalg.cross(a, b),
        F.linear(x, MATRIX.T, MATRIX[0]),
    ]


def reduced(x, count):
    grid = x.view(-1, 2, 3)
    return [
        grid.sum((1, 2)),
        grid.mean(1, keepdim=True),
        x.prod(1),
        x.cumsum(1),
        x.std(1),
        grid.var(2, correction=0),
        grid.norm(dim=2),
        x.norm(1, 1),
        x.norm(math.inf, 1),
        F.normalize(x),
        x.softmax(1),
        grid.log_softmax(1),
        x.logsumexp(1),
        grid.max(2).values,
        x.argmin(1),
        (x > 0).any(1) ^ (x > -1).all(1),
        F.layer_norm(x, [6], MATRIX[:, 0], MATRIX[:, 1]),
        F.batch_norm(x, *MATRIX.T[:4].exp().contiguous()),
    ]


def indexed(x, count):
    cell = (x[:, :2].tanh() * 4 + 4).long()
    return [
        x[:, PAIRS] - x.roll(1, 1).flip(1)[:, :4],
        x[torch.arange(len(x)), count % 6],
        x.gather(1, x.argmax(1, keepdim=True)),
        TERRAIN[cell[:, 0], cell[:, 1]] * x[:, 0],
        TERRAIN[count - 3],
        F.pad(x, (1, 2), value=3.0),
        torch.diag_embed(x[:, :3]) + x[:, None, :3].expand(-1, 3, 3).tril(),
        torch.zeros_like(x).scatter(1, count[:, None] % 6, 1.0) * x,
        torch.cat([x, count[:, None], x[:, :0], torch.ones(len(x), 1)], 1).exp(),
        x / MASSES.exp()[:, None] + MASSES[:, None],
    ]


def counted(x, count):
    return [
        count + 1,
        (count * 6364136223846793005 + 1442695040888963407) % 1000003,
        (count - 4) // 3,
        (count - 4).clamp(min=0).abs().int(),
        (count >= 3) | (x[:, 0] > 0),
        x * (count % 2 == 0)[:, None] + count[:, None] / 4,
        (x.float() * 2).double() * (x > 0).sum(1, keepdim=True),
    ]


def idioms(x, count):
    return [y for f in (written, products, reduced, indexed, counted) for y in f(x, count)]


def test_idioms_match_in_values_gradients_and_jets():
    torch.manual_seed(0)
    inputs = [torch.randn(ROWS, 6, dtype=torch.float64), torch.arange(ROWS) * 2]
    probe, expected = compiled(idioms, inputs), idioms(*inputs)
    for k, pair in enumerate(zip(probe.values(), expected, strict=True)):
        agree(*pair, f"output {k}")
    for k, y in enumerate(expected):
        if y.is_floating_point():
            cotangents = [None] * len(expected)
            cotangents[k] = torch.randn_like(y).float().to(y.dtype)
            found = probe.adjoint(cotangents)[0]
            agree(found, autograd_adjoint(idioms, inputs, cotangents)[0], f"output {k}")
    check_jets(lambda *xs: idioms(*xs)[:-1], inputs)


@pytest.mark.parametrize("rows", [3, 8])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x - x.mean(0),
        lambda x: x.roll(1, 0),
        lambda x: x + x[0],
        lambda x: x.flip(0).sin(),
        lambda x: (x @ x.T).sum(1),
        lambda x: x.cumsum(0),
        lambda x: x / x.norm(),
        lambda x: x.T.reshape(x.shape),
        lambda x: torch.cat([x[:1] * 2, x[1:]]),
    ],
)
def test_a_program_that_mixes_rows_is_declined(function, rows):
    with pytest.raises(UnsupportedError, match="mixes trajectories"):
        compiled(lambda x: [function(x)], [torch.randn(rows, 3)])


FALLIBLE = {
    "table": (lambda x, k: TERRAIN[k, 0] > x[:, 0], [9, -10, -(2**62), 2**32 + 1, 2**31, -(2**32)]),
    "table of masks": (lambda x, k: (TERRAIN > 0)[k, 1], [9]),
    "table of integers": (lambda x, k: PAIRS[k], [4]),
    "index_select": (lambda x, k: TERRAIN.index_select(0, k), [-1, 9]),
    "embedding": (lambda x, k: F.embedding(k, TERRAIN), [-1]),
    "gather": (lambda x, k: x.gather(1, k[:, None]), [-1, 4]),
    "scatter": (lambda x, k: x.scatter_add(1, torch.stack([k, k - 1], 1), x), [0, 4]),
    "quotient": (lambda x, k: (k + 7) // k, [0]),
    "remainder": (lambda x, k: (k + 7) % k, [0]),
}


@pytest.mark.parametrize(("function", "bad"), FALLIBLE.values(), ids=FALLIBLE)
def test_a_row_on_which_torch_raises_declines_the_pass(function, bad):
    inputs = [TERRAIN[:3, :4].clone(), torch.tensor([1, 2, 3])]
    probe = compiled(lambda *xs: [function(*xs)], inputs)
    agree(probe.values()[0], function(*inputs), "values")
    for k in bad:
        inputs[1][1] = k
        with pytest.raises((IndexError, RuntimeError)):
            function(*inputs)
        with pytest.raises(UnsupportedError, match="for some trajectory"):
            probe.values()
