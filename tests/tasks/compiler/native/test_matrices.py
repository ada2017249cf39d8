"""Small dense linear algebra in generated code, held to torch and autograd."""

import pytest
import torch
from native_programs import agree, check_all, compiled
from torch import linalg

from gradsweep.tasks.spec.errors import UnsupportedError

GENERATOR = torch.Generator().manual_seed(0)
A, B = (torch.randn(11, 4, n, dtype=torch.float64, generator=GENERATOR) for n in (4, 2))
FIXED = A[0] @ A[0].T + torch.eye(4)
ROOT = linalg.cholesky(FIXED)


def general(a, b):
    lu = linalg.lu_factor(a)
    return [
        linalg.solve(a, b),
        linalg.solve(a, b[..., 0]),
        linalg.solve(a, b.mT, left=False),
        linalg.solve(FIXED, b),
        linalg.solve(a[:, 3:, 3:], b[:, :1]),
        linalg.inv(a),
        linalg.lu_solve(*lu, b),
        linalg.lu_solve(*lu, b, adjoint=True),
        linalg.det(a),
        linalg.slogdet(a[:, :3, :3]).logabsdet,
    ]


def triangular(a, b):
    a = a + 5 * torch.eye(4)
    return [
        linalg.solve_triangular(a, b, upper=False),
        linalg.solve_triangular(a, b, upper=True, unitriangular=True),
        linalg.solve_triangular(a, b.mT, upper=True, left=False),
    ]


def definite(a, b):
    mass = a @ a.mT + torch.eye(4)
    lower, upper = linalg.cholesky(mass), linalg.cholesky_ex(mass, upper=True).L
    return [
        lower,
        torch.cholesky_solve(b, lower),
        torch.cholesky_solve(b, upper, upper=True),
        torch.cholesky_solve(b, 2 * lower),
        torch.cholesky_solve(b, ROOT),
        torch.cholesky_inverse(lower),
    ]


def in_a_loop(a, b):
    mass = a @ a.mT + torch.eye(4)
    for _ in range(9):
        b = b + 0.1 * linalg.solve(mass, b.sin()) + 0.1 * linalg.solve(mass + b @ b.mT, b)
    return [b]


@pytest.mark.parametrize("function", [general, triangular, definite, in_a_loop])
def test_values_gradients_and_jets(function):
    a = A.clone()
    a[:3, 0, 0] = 0  # These need another pivot.
    check_all(function, [a, B])


def test_a_system_too_large_to_write_out():
    a, b = (torch.randn(5, 17, n, dtype=torch.float64, generator=GENERATOR) for n in (17, 1))
    check_all(lambda a, b: [linalg.solve(a + 6 * torch.eye(17).flip(0), b)], [a, b])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: linalg.solve(a, b),
        lambda a, b: linalg.inv_ex(a).inverse,
        lambda a, b: torch.cholesky_solve(b, linalg.cholesky_ex(a).L),
    ],
)
def test_a_singular_matrix_is_left_to_torch(function, dtype):
    # Rows of very different sizes are not singular.
    scales = torch.tensor([1e-6, 1, 1e6, 1])
    a = (A @ A.mT + torch.eye(4)) * scales * scales[:, None]
    inputs = [a.to(dtype), (B * scales[:, None]).to(dtype)]
    probe = compiled(lambda *xs: [function(*xs) > 0], inputs)
    agree(probe.values()[0], function(*inputs) > 0, "signs")
    for singular in (torch.zeros(4, 4), torch.ones(4, 4), B[0] @ B[0].T):
        inputs[0][9] = singular
        with pytest.raises(UnsupportedError, match=r"for some trajectory .* at test_matrices.py"):
            probe.values()


def test_the_factors_of_lapack_are_not_imitated():
    with pytest.raises(UnsupportedError, match=r"cannot read the factors of .*lu_factor"):
        compiled(lambda a: [linalg.lu_factor(a).LU.sum(1)], [A])
