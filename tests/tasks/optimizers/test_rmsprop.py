import math

import pytest
import torch

from gradsweep import RMSProp


def first_step(optimizer, gradient, **arguments):
    x = torch.zeros(1, requires_grad=True)
    x.grad = torch.tensor([gradient])
    optimizer([x], **arguments).step()
    return -x.item()


def test_epsilon_is_inside_the_root():
    assert first_step(RMSProp, 1e-5, lr=1) == pytest.approx(0.3147, abs=5e-5)
    outside = first_step(torch.optim.RMSprop, 1e-5, lr=1, alpha=0.9, eps=1e-9)
    assert outside == pytest.approx(3.161, abs=5e-4)


def test_maximize_steps_the_other_way():
    assert first_step(RMSProp, 2.0, lr=1, maximize=True) == -first_step(RMSProp, 2.0, lr=1)


def test_a_gradient_whose_square_overflows_still_steps():
    assert first_step(RMSProp, 1e30, lr=1) == pytest.approx(math.sqrt(10))


def test_groups_a_scheduler_a_closure_and_a_reload_follow_the_rule():
    x, idle = (torch.ones((), dtype=torch.float64, requires_grad=True) for _ in range(2))

    def build():
        return RMSProp([{"params": [x], "rho": 0.5}, {"params": [idle]}], lr=0.1, eps=0.01)

    def closure():
        x.grad = None
        (x**4).backward()
        return x.item() ** 4

    optimizer, value, square = build(), 1.0, 0.0
    for step in range(6):
        halve = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        assert optimizer.step(closure) == pytest.approx(value**4)
        halve.step()
        square = 0.5 * square + 0.5 * (4 * value**3) ** 2
        value -= 0.1 * 0.5**step * 4 * value**3 / math.sqrt(square + 0.01)
        state, optimizer = optimizer.state_dict(), build()
        optimizer.load_state_dict(state)
    assert (x.item(), idle.item()) == (pytest.approx(value, rel=1e-12), 1)


@pytest.mark.parametrize("bad", [{"lr": -1}, {"rho": 1}, {"eps": 0}, {"lr": math.nan}])
def test_bad_settings_are_named(bad):
    with pytest.raises(ValueError, match=f"{next(iter(bad))} must be"):
        RMSProp([torch.zeros(1)], **{"lr": 1} | bad)
