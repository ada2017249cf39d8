"""Loops of random statements, with views and writes in place, against autograd."""

import os
import random

import pytest
import torch
from native_programs import agree, autograd_adjoint, check_jets, compiled

from gradsweep.tasks.compiler.native import repeats

PROGRAMS = int(os.environ.get("GRADSWEEP_TEST_PROGRAMS", "4"))
MASK = torch.tensor([1.0, 0, -1, 0.5], dtype=torch.float64)
# None leaves a variable itself to autograd, since a later write would spoil it.
STATEMENTS = [
    "{0} = (({1} + 1) * ({2} - 1)).sin()",
    "{0} = {0} + 0.1 * {1}.tanh()",
    "{0} = {1} * MASK - {2} * 0.5",
    "{0} = ({1} * 1).cos() * (k + 1) / 8",
    "{0} = torch.where({1} > 0, {2}, {0}.detach() * 1)",
    "{0} = {1} + u[:, k % 4, None]",
    "{0} = torch.zeros_like({1})",
    "{0}, {1} = {1}, {0}",
    "{0} = {1}",
    "{0} = {1}[:, :]",
    "{0} += 0.1 * {1}",
    "{0}[:, 1:3] = {1}[:, :2] * 0.5",
    "kept.append({0})",
    "if k == 0: {0} = {1} * 0.9",
    "if k < 3: {0} = {0} - {1}",
]


def random_function(seed):
    choose = random.Random(seed)

    def block(depth, count):
        lines = []
        for _ in range(count):
            statement = choose.choice(STATEMENTS).format(*choose.sample("abcd", 3))
            lines.append(" " * depth + statement)
        return lines

    lines = ["def function(x, u):", " a, b, c, d, k, kept = x * 1, u * 1, x + u, x - u, 0, []"]
    lines += [*block(1, 2), f" for k in range({choose.randint(4, 7)}):", *block(2, 5)]
    if choose.random() < 0.4:
        lines += ["  for _ in range(3):", *block(3, 4)]
    lines += [*block(2, 1), *block(1, 2), " return [y * 1 + 0 * x for y in (a, b, c, d, *kept)]"]
    text = "\n".join(lines)
    exec(text, scope := {"torch": torch, "MASK": MASK})
    return scope["function"], text


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_values_gradients_and_jets(seed, monkeypatch):
    monkeypatch.setattr(repeats, "FEWEST_SAVED", 2)
    monkeypatch.setattr(repeats, "FEWEST_SAVED_WITH_SLICES", 2)
    torch.manual_seed(seed)
    (function, text), inputs = random_function(seed), list(torch.randn(2, 5, 4).double())
    probe, expected = compiled(function, inputs), function(*inputs)
    agree(probe.values(), expected, text, 1e-10)
    agree(probe.adjoint(expected), autograd_adjoint(function, inputs, expected), text, 1e-10)
    check_jets(function, inputs, probe)
