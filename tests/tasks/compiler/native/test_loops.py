"""Python loops stay loops in the generated code, and give what autograd gives."""

import math
from functools import partial

import pytest
import torch
from native_programs import agree, autograd_adjoint, check_all, compiled
from numerics import DEVICE

from gradsweep.envs import PlanarHopper
from gradsweep.tasks.compiler.native import function as functions
from gradsweep.tasks.compiler.native import kernel, repeats
from gradsweep.tasks.compiler.native.graph import ancestors, loop_of
from gradsweep.tasks.spec.errors import UnsupportedError

X, U = torch.randn(2, 5, 7, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
NEIGHBOURS = torch.eye(7).roll(1, 0).double() - torch.eye(7)


@pytest.fixture(autouse=True)
def short_loops_count(monkeypatch):
    monkeypatch.setattr(repeats, "FEWEST_SAVED", 8)
    monkeypatch.setattr(repeats, "FEWEST_SAVED_WITH_SLICES", 8)


def force(x, u):
    return u.tanh() - (x @ NEIGHBOURS).sin() - 0.3 * x


def euler(x, u, count=6):
    v, inverse = torch.zeros_like(x), 1 / (2 + x.cos())
    for _ in range(count):
        v = v + 0.1 * inverse * force(x, u)
        x = x + 0.1 * v
    return [x, v]


def other_ends(x, u):
    for k in range(8):
        if k == 0:
            mass = 2 + x.cos()
        x = x + 0.1 * force(x, u) / mass
        if k < 7:
            u = 0.9 * u
    return [x]


def nested(x, u):
    for _ in range(3):
        x, v = euler(x, u, 4)
        u = u - 0.1 * v.square()
    return [x, u]


def runge_kutta(x, u):
    for _ in range(4):
        a = force(x, u)
        b = force(x + 0.05 * a, u)
        c = force(x + 0.05 * b, u)
        x = x + (a + 2 * b + 2 * c + force(x + 0.1 * c, u)) / 60
    return [x]


def own_numbers_and_results(x, u):
    path, gains = [], u.exp()
    for k in range(7):
        pushed = force(x, u * (k / 7)) * gains[:, k, None]
        x = x + 0.1 * pushed
        path.append(x.square().sum(1))
    return [torch.stack(path, 1), pushed]


def in_place(x, u):
    x, work = x.clone(), torch.zeros_like(x[:, 0])
    head = x[:, :2]
    for _ in range(5):
        pushed = force(x * 1, u)
        pushed[:, 0] += head.sum(1)
        x[:, 1:] += 0.1 * pushed[:, :-1]
        work += pushed.square().sum(1)
    return [x, head * 1, work]


def two_steps(x, u):
    old = x
    for _ in range(9):
        old, x = x, 2 * x - old + 0.01 * force(x, u)
    return [x, old]


def rows_last(x, u):
    x = x.T
    for _ in range(5):
        x = x + 0.1 * force(x.T, u).T
    return [x.T]


def overwrites_the_last_result(x, u):
    x, kept = x * 1, []
    for _ in range(6):
        x[:, 0] = 0.5
        kept.append(x := x + 0.1 * force(x * 1, u))
    return [torch.stack(kept, 1)]


def overwrites_its_carry(x, u):
    x = x * 1
    for _ in range(6):
        x[:, 0] -= 0.1
        x = x + 0.1 * force(x * 1, u)
    return [x]


def own_indices(x, u):
    for k in range(6):
        x = x + 0.1 * force(x, u)[:, [k, 0, 1, 2, 3, 4, 5]]
    return [x]


def loops_in(probe):
    nodes = ancestors(filter(None, probe.function.lowered.outputs))
    return {loop_of(x) for x in nodes if x.op == "carry"}


@pytest.mark.parametrize(
    ("function", "depth"),
    [
        (euler, 1),
        (other_ends, 1),
        (nested, 2),
        (runge_kutta, 2),
        (own_numbers_and_results, 1),
        (in_place, 1),
        (two_steps, 2),
        (rows_last, 1),
        (overwrites_the_last_result, None),
        (overwrites_its_carry, 1),
        (own_indices, 0),
    ],
)
def test_values_gradients_and_jets(function, depth):
    found = max((x.depth for x in loops_in(check_all(function, [X, U]))), default=0)
    assert depth in (found, None)


def test_the_source_does_not_grow_with_the_substeps():
    few, many = (compiled(partial(euler, count=n), [X, U]).function for n in (6, 60))
    for job in ("values", "adjoint", "jet"):
        assert getattr(many, job).lines < 1.05 * getattr(few, job).lines
    assert many.values.workspace == few.values.workspace
    assert many.adjoint.workspace <= (1 if DEVICE == "cpu" else 10) * few.adjoint.workspace


def test_the_source_does_not_depend_on_where_nodes_lie_in_memory(monkeypatch):
    """Or a new process would miss the cache."""
    env, sources, emit = PlanarHopper(substeps=3), set(), kernel.emit
    inputs = [env.init(5, torch.Generator()), U[:, :3]]
    function = compiled(lambda *xs: list(env.transition(*xs)), inputs).function
    monkeypatch.setattr(kernel, "emit", lambda *xs: (sources.add(emit(*xs).text), emit({}))[1])
    type(function).values.func(function)
    first = set(sources)
    for _ in range(10):
        type(function).values.func(function)
    assert sources == first


def test_numbers_that_no_longer_agree_between_substeps_do_not_fit():
    probe = compiled(euler, [X, U])
    assert probe.function.fits([x if x.ndim else 2 * x for x in probe.constants])
    assert not probe.function.fits([*probe.constants[:-1], 2 * probe.constants[-1]])
    assert not probe.function.fits([x + 0.5 if x.ndim else x for x in probe.constants])


def masked_roots(x, u):
    mask, root = NEIGHBOURS[0].abs(), u
    for _ in range(5):
        x = x + 0.1 * (force(x, x) + mask * u.sqrt())
        root = (root * x.cos().square()).sqrt()
    return [x, root]


@pytest.mark.parametrize("function", [masked_roots, nested, in_place, own_numbers_and_results])
def test_a_folded_zero_still_passes_on_a_nan(function):
    inputs = [X, U.abs()]
    probe = compiled(function, inputs)
    probe.values()
    assert "fallback" not in vars(probe.function.values)
    inputs[1][:3, 3] = torch.tensor([-1, 0, math.nan])
    expected = function(*inputs)
    agree(probe.values(), expected, "values")
    assert expected[0].isnan().any()
    # The last output has no cotangent, so its infinite slopes must not count.
    cotangents = [torch.ones_like(expected[0]), *[None] * (len(expected) - 1)]
    agree(probe.adjoint(cotangents), autograd_adjoint(function, inputs, cotangents), "gradients")


def test_a_cotangent_that_overflows_only_into_a_folded_zero_leaves_the_true_gradient():
    """Autograd multiplies the infinity by the zero, though the mask cuts that path."""
    mask = NEIGHBOURS[0].abs()

    def function(x, u, scale=1e200):
        for _ in range(5):
            x = x + 0.1 * force(x, x)
        return [x + scale * (scale * ((1 - mask) * (mask * u)))]

    cotangents = [torch.ones_like(X)]
    assert autograd_adjoint(function, [X, U], cotangents)[1].isnan().any()
    expected = autograd_adjoint(partial(function, scale=1), [X, U], cotangents)
    agree(compiled(function, [X, U]).adjoint(cotangents), expected, "gradients")


def test_the_jets_of_a_loop_that_is_not_scalarized(monkeypatch):
    monkeypatch.setattr(functions, "MOST_SCALARS", 0)
    assert check_all(nested, [X, U]).function.known is None


def test_an_index_out_of_range_in_one_substep_declines_the_pass():
    def walk(x, u):
        for _ in range(6):
            x = (x + u) * (NEIGHBOURS[0][(x[:, :1] * 0.1).long()] < 5) * 1.0
            u = -u
        return [x]

    inputs = [X, U.clone()]
    probe = compiled(walk, inputs)
    assert loops_in(probe)
    agree(probe.values(), walk(*inputs), "values")
    inputs[1][2] = 100
    with pytest.raises(UnsupportedError, match=r"for some trajectory .* at test_loops.py"):
        probe.values()
