import pytest
import torch

from gradsweep import select_loss


def test_an_infinite_branch_that_is_not_chosen_leaves_the_gradient_finite():
    x = torch.tensor([0.0, 2.0, -1.0, 4.0], requires_grad=True)
    weight = torch.tensor(3.0, requires_grad=True)
    naive = torch.where(x > 0, weight / x, weight * x)
    assert all(g.isnan().any() for g in torch.autograd.grad(naive.sum(), [x, weight]))

    loss = select_loss(x > 0, lambda x: weight / x, lambda x: weight * x, x)
    loss.sum().backward()
    assert loss.tolist() == [0, 1.5, -3, 0.75]
    assert x.grad.tolist() == [3, -3 / 4, 3, -3 / 16]
    assert weight.grad.item() == 1 / 2 - 1 + 1 / 4


def test_nested_and_keyword_arguments_are_split_by_sample():
    def first(batch, *, power):
        return batch["a"].sum(1) ** power

    def second(batch, *, power):
        return batch["b"][0]

    batch = {"a": torch.ones(3, 2), "b": (torch.arange(3.0),)}
    loss = select_loss(torch.tensor([False, True, False]), first, second, batch, power=3)
    assert loss.tolist() == [0, 8, 2]


@pytest.mark.parametrize("chosen", [True, False])
def test_a_branch_with_no_samples_is_not_called(chosen):
    def never(x):
        raise AssertionError

    branches = (torch.neg, never) if chosen else (never, torch.neg)
    assert select_loss(torch.full((2,), chosen), *branches, torch.ones(2)).tolist() == [-1, -1]


def test_second_derivatives_are_right():
    x = torch.tensor([-1.0, 2.0, 0.5], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: select_loss(x > 0, torch.log, torch.sin, x), x)


X = torch.tensor([1.0, -1.0, 2.0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((X > 0, X.log(), -X), "branches must be functions"),
        ((X, torch.log, torch.neg, X), "condition must be a boolean"),
        ((X > 0, torch.log, torch.neg, X[:2]), r"3 samples first, found shape \[2\]"),
        ((X > 0, torch.sum, torch.neg, X), "if_true must return one loss for each of the 2"),
        ((X > 0, torch.log, lambda _: X, X), "if_false must return one loss for each of the 1"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        select_loss(*arguments)
