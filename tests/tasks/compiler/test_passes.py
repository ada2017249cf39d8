"""A rewritten program gives the same values in fewer calls, and leaves its arguments alone."""

import pytest
import torch

from gradsweep.tasks.compiler.interpreter import uncompiled
from gradsweep.tasks.compiler.passes import hoisted, simplified
from gradsweep.tasks.compiler.recorder import record


def writing(x, w):
    first, second = torch.zeros_like(x), torch.zeros_like(x)
    first[0] += x[1] * w[0]
    return [first + second, second]


FUNCTIONS = {
    "repeats": lambda x, w: [x.sin() * x.sin() + x.detach().sin(), x.sin()],
    "products": lambda x, w: [x * w - x, x - x * x, torch.add(x * w[0], x, alpha=3)],
    "mixed types": lambda x, w: [x.float() * w.float() + x, (x > 0) * (w > 0) + (x < w)],
    "a view outlives its base": lambda x, w: [(y := x + w).t(), -y, y.tanh() + 1],
    "a result is read twice": lambda x, w: [(y := x @ w) * y, torch.addmm(z := x * 2, z, w)],
    "a fixed result is added to": lambda x, w: [(w * w + x).tanh(), w.exp(), None, x],
    "a smaller result is added to": lambda x, w: [-x[0] + x],
    "equal branches": lambda x, w: [torch.where(x > 0, w[0], w[0]), torch.where(x > 0, x, x)],
    "a mask that passes all": lambda x, w: [-torch.where(x < 9, y := x * w, x), y.sin()],
    "ones": lambda x, w: [torch.ones_like(x) * x[0], torch.ones_like(x[0, 0]).expand(3, 3) * x],
    "numbers of two types": lambda x, w: [(x > 0) * 1, (x > 0) * 1.0],
    "writes": writing,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_values_stay(name):
    torch.manual_seed(0)
    w, *xs = torch.randn(4, 3, 3, dtype=torch.float64)
    program, _ = record(lambda: FUNCTIONS[name](xs[0], w), [xs[0], w], user_code=False)
    prelude, body = hoisted(simplified(program), program.arguments[:1])
    shared = prelude.module(w)
    for x in xs:
        found = uncompiled(body)(x, *shared)
        torch.testing.assert_close(list(found), FUNCTIONS[name](x, w))


def test_repeats_and_fixed_work_leave_the_loop():
    x, w = torch.ones(2, 3), torch.ones(3, 3)
    program, _ = record(lambda: [x.sin() @ w.t() + x.sin() * x], [x, w], user_code=False)
    _, body = hoisted(simplified(program), program.arguments[:1])
    names = [operation.func.overloadpacket.__name__ for operation in body.operations]
    assert names == ["sin", "mm", "addcmul"]
