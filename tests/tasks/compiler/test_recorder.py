"""A recording keeps torch.linalg's checks, and a refusal names the call and the user's line."""

import pytest
import torch

from gradsweep.tasks.compiler.passes import hoisted, simplified
from gradsweep.tasks.compiler.recorder import record
from gradsweep.tasks.spec.errors import UnsupportedError


def recorded(function, *inputs):
    inputs = inputs or [torch.eye(3).repeat(2, 1, 1)]
    return record(lambda: [function(*inputs)], inputs, user_code=True)


def line_of(function):
    return f"test_recorder.py:{function.__code__.co_firstlineno}"


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.linalg.solve(x, x[..., 0]),
        lambda x: torch.linalg.inv(x) + 1,
        lambda x: torch.linalg.cholesky(x) + 1,
        lambda x: torch.linalg.inv_ex(x, check_errors=True).inverse,
    ],
)
def test_a_replay_raises_for_a_singular_matrix_as_the_users_code_does(function):
    program, constants = recorded(function)
    run, good = simplified(program).module, torch.eye(3).repeat(2, 1, 1) + 0.5
    assert run(good, *constants)[0].equal(function(good))
    with pytest.raises(torch.linalg.LinAlgError):
        run(torch.ones(2, 3, 3), *constants)


def test_a_check_stays_with_the_call_that_it_checks():
    def step(x, fixed):
        return torch.linalg.inv(x) @ torch.linalg.inv(fixed)

    good, singular = torch.eye(2), torch.ones(2, 2)
    program, _ = recorded(step, good, good.clone())
    prelude, body = (part.module for part in hoisted(program, program.arguments[:1]))
    assert body(good, *prelude(good))[0].equal(good)
    for x, fixed in ((singular, good), (good, singular)):
        with pytest.raises(torch.linalg.LinAlgError):
            body(x, *prelude(fixed))


def test_an_operation_knows_its_call_and_line_but_the_key_does_not():
    functions = (
        lambda x: torch.linalg.eigh(x).eigenvalues,
        lambda y: torch.linalg.eigh(y).eigenvalues,
    )
    programs = [recorded(function)[0] for function in functions]
    assert programs[0].key == programs[1].key
    for function, program in zip(functions, programs, strict=True):
        error = program.operations[0].unsupported("it cannot compile", "Do without")
        assert str(error) == (
            f"it cannot compile `torch.linalg.eigh` at {line_of(function)}. Do without"
        )


@pytest.mark.parametrize(
    ("function", "call", "advice"),
    [
        (lambda x: x * x.sum().item(), "torch.Tensor.item", "torch.where"),
        (lambda x: x if x.sum() > 0 else -x, "torch.Tensor.__bool__", "torch.where"),
        (lambda x: x[x > 0], "torch.Tensor.__getitem__", "Keep every entry"),
        (lambda x: x + torch.randn(3), "torch.randn", "`init`"),
        (lambda x: torch.empty(3), "torch.empty", "zeros"),
        (lambda x: x.numpy(), "torch.Tensor.numpy", "torch operations"),
        (lambda x: x[0].mul_(2), "torch.Tensor.mul_", "`clone`"),
    ],
)
def test_a_refusal_names_the_call_and_the_line_and_says_what_to_change(function, call, advice):
    with pytest.raises(UnsupportedError, match=f"^`{call}` at {line_of(function)} .*{advice}"):
        recorded(function)
