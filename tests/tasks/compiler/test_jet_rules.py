"""Every rule gives the derivatives that autograd does, on the path x + s u + s² w / 2."""

import pytest
import torch
from torch.linalg import solve
from torch.nn import functional

from gradsweep.tasks.compiler.jet_rules import RULES, jet_of
from gradsweep.tasks.compiler.jets import Taylor, moving
from gradsweep.tasks.spec.errors import UnsupportedError

INDEX = torch.tensor([2, 0, 2])
FIXED = torch.linspace(-1, 1, 9, dtype=torch.float64).view(3, 3)
FUNCTIONS = {
    **{name: getattr(torch, name) for name in ("abs", "atan", "cos", "erf", "exp", "expm1", "neg")},
    **{name: getattr(torch, name) for name in ("sigmoid", "sin", "tan", "tanh", "tril", "triu")},
    **{name: getattr(functional, name) for name in ("elu", "gelu", "leaky_relu", "relu", "silu")},
    "softplus": lambda x: functional.softplus(x, 2, 1),
    "positive": lambda x: (y := x * x + 1).log() + y.log1p() + y.sqrt() + y.rsqrt() + 1 / y,
    "powers": lambda x: x**0 + x**1 + x**2 + x**3 + (x * x) ** 0.7,
    "sums": lambda x: torch.add(x, x[0], alpha=3) - (2 - x) * torch.rsub(x, x.T, alpha=2) + FIXED,
    "broadcast": lambda x: (FIXED + x[0]).sum(0) + (FIXED - x[1]).mean(),
    "quotients": lambda x: x / x.T + FIXED / x + x / 3 + x.div(0.3, rounding_mode="floor"),
    "remainders": lambda x: (x % 0.7) * x.fmod(0.4),
    "products": lambda x: x @ x + FIXED @ x + x @ x[0] + x[0] @ x[1] + (x[None] @ x[None])[0],
    "cross": lambda x: torch.linalg.cross(x, x.T),
    "linear": lambda x: functional.linear(x, x.T, x[0]) * functional.linear(FIXED, FIXED, x[1]),
    "linear on a constant": lambda x: functional.linear(FIXED, x, FIXED[0]).tanh(),
    "joins": lambda x: torch.cat([x, FIXED]) * torch.stack([FIXED, x.sin()]).flatten(0, 1),
    "splits": lambda x: x.unbind(1)[0] * x.split(1)[1] * x.split([1, 2])[0] * x.unsafe_split(1)[2],
    "views": lambda x: x.t().reshape(9)[1:].view(2, 4).permute(1, 0).transpose(0, 1)[...],
    "shapes": lambda x: x[:1].squeeze(0).expand(2, 3).repeat(2, 1).roll(1).flip(0).cumsum(1),
    "diagonals": lambda x: torch.diag_embed(x.diagonal()),
    "indices": lambda x: x[INDEX] * x.index_select(1, INDEX) * x.gather(0, INDEX[None]),
    "embedding": lambda x: functional.embedding(INDEX, x),
    "choices": lambda x: torch.where(x > 0, x, 2.0) * x.masked_fill(x < 0.3, 1.0),
    "clamps": lambda x: x.clamp(-0.5, 0.5) * x.clamp_min(0) + x.clamp_max(0.2) ** 2,
    "moving bounds": lambda x: FIXED.clamp(min=x) * x.clamp(x.T - 1, x[0] + 1) + x.clamp(max=x.T),
    "moving exponents": lambda x: x.abs() ** x.T + 2**x + (INDEX + 1) ** x + x.abs() ** FIXED,
    "angles": lambda x: x.atan2(x.T) + x.hypot(FIXED) + (x / 4).acos() * (x / 4).asin(),
    "hyperbolic": lambda x: x.sinh() * x.cosh() + x.asinh() * (x / 4).atanh(),
    "ties": lambda x: torch.maximum(x, x.T) * torch.minimum(x, FIXED),
    "layer norm": lambda x: functional.layer_norm(x, [3], x[0], x[1]),
    "bare layer norm": lambda x: functional.layer_norm(x, [3, 3]),
    "norms": lambda x: x.norm() * x.norm(dim=1) * torch.linalg.vector_norm(x, 2, 0, True),
    "solve": lambda x: (
        solve(x, x.T) + solve(FIXED + torch.eye(3), x, left=False) + solve(x, FIXED[0])
    ),
    "solve a batch": lambda x: solve(y := torch.stack([x, x.exp()]), y[:, 0]) + solve(y, x[1]),
    "solve for a batch": lambda x: solve(x, torch.stack([x.sin(), FIXED])),
    "inverse": torch.linalg.inv,
    "triangular": lambda x: (
        torch.linalg.solve_triangular(x, x.T, upper=True)
        + torch.linalg.solve_triangular(x, FIXED, upper=False, left=False, unitriangular=True)
    ),
    "cholesky": lambda x: torch.cholesky_solve(x, torch.linalg.cholesky(x @ x.T)[None]),
    "upper cholesky": lambda x: FIXED.cholesky_solve(
        torch.linalg.cholesky(x.T @ x, upper=True), True
    ),
    "fixed cholesky": lambda x: torch.cholesky_solve(x, FIXED.tril() + 3 * torch.eye(3)),
    "in place": lambda x: (2 * x).mul_(x.T).add_(x).tanh_(),
    "constants": lambda x: x * x.detach() * x.sign() + x.floor() + torch.ones_like(x),
    "casts": lambda x: x.to(torch.float64, copy=True) * x.long(),
}


def path(with_second):
    generator = torch.Generator().manual_seed(0)
    x, u, w = torch.randn(3, 3, 3, generator=generator, dtype=torch.float64)
    return x.clone(), u, w if with_second else None


@pytest.mark.parametrize("with_second", [False, True])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_rule_matches_autograd(name, with_second):
    x, u, w = path(with_second)
    with moving([x], [(u, w)]), Taylor():
        output = FUNCTIONS[name](x)
    s = torch.zeros((), dtype=torch.float64, requires_grad=True)
    expected = FUNCTIONS[name](x + s * u + (s * s / 2 * w if with_second else 0))
    weights = torch.rand(output.shape, generator=torch.Generator().manual_seed(1)).double()
    total = (weights * expected).sum()
    for part in jet_of(output):
        total = torch.autograd.grad(total + 0 * s * s, s, create_graph=True)[0]
        found = 0.0 if part is None else (weights * part).sum().item()
        assert found == pytest.approx(total.item(), rel=1e-9, abs=1e-10)


def test_every_rule_is_tested(monkeypatch):
    used = set()
    for name, rule in RULES.items():
        monkeypatch.setitem(
            RULES, name, lambda *a, _n=name, _r=rule, **k: used.add(_n) or _r(*a, **k)
        )
    x, u, w = path(True)
    with moving([x], [(u, w)]), Taylor():
        for function in FUNCTIONS.values():
            function(x)
    assert used == set(RULES)


def write_through_a_view(x):
    y = torch.zeros_like(x)
    y[0] = x[0]
    return y


def write_under_a_view(x):
    y = 2 * x
    row = y[0]
    y.mul_(x)
    return row


@pytest.mark.parametrize(
    "function",
    [
        torch.linalg.det,
        write_through_a_view,
        write_under_a_view,
        torch.no_grad()(torch.sin),
        lambda x: x * torch.ones(1, requires_grad=True),
        lambda x: FIXED % x,
        lambda x: functional.embedding(INDEX, x, padding_idx=0),
        lambda x: functional.batch_norm(x, None, None, training=True),
    ],
)
def test_what_it_cannot_follow_is_refused(function):
    x, u, w = path(True)
    with moving([x], [(u, w)]), pytest.raises(UnsupportedError), Taylor():
        function(x)
