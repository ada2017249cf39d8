"""Run a function of tensors through the native generator, and through autograd.

With `GRADSWEEP_TEST_DEVICE=cuda` the generated code runs there, and autograd stays on the CPU.
"""

from dataclasses import replace

import torch
from numerics import DEVICE

from gradsweep.tasks.compiler.native.function import Function
from gradsweep.tasks.compiler.native.probe import KernelProbe
from gradsweep.tasks.compiler.recorder import record
from gradsweep.tasks.core.trees import tree_map


def compiled(function, inputs):
    """`function` maps tensors with rows first to a list of such tensors."""
    leaves = [x.clone().requires_grad_(x.is_floating_point()) for x in inputs]
    program, constants = record(lambda: function(*leaves), leaves, user_code=True)
    program, constants = _on_device(program), _moved(constants, DEVICE)
    native = Function(program, len(inputs[0]), 0, constants, inputs[0].dtype)
    return _Probe(native, inputs, [], constants)


def _on_device(program):
    """As if it had been recorded there."""
    device = torch.empty(0, device=DEVICE).device
    operations = [
        replace(x, kwargs=x.kwargs | {"device": device}) if "device" in x.kwargs else x
        for x in program.operations
    ]
    layouts = {slot: x._replace(device=device) for slot, x in program.layouts.items()}
    return replace(program, operations=tuple(operations), layouts=layouts)


def _moved(tree, device):
    return tree_map(lambda x: x.to(device), tree)


class _Probe(KernelProbe):
    """It takes and gives tensors on the CPU."""

    def verify_jet(self):
        KernelProbe(self.function, _moved(self.inputs, DEVICE), [], self.constants).verify_jet()

    def _run(self, stage, given, wanted, direction=()):
        given = _moved({"x": self.inputs} | given, DEVICE)
        return _moved(super()._run(stage, given, wanted, direction), "cpu")


def autograd_adjoint(function, inputs, cotangents):
    leaves = [x.clone().requires_grad_(x.is_floating_point()) for x in inputs]
    pairs = zip(function(*leaves), cotangents, strict=True)
    pairs = [(y, g) for y, g in pairs if g is not None and y.requires_grad]
    if pairs:
        torch.autograd.backward(*zip(*pairs, strict=True))
    return [torch.zeros_like(x) if x.grad is None else x.grad for x in leaves]


def autograd_jet(function, inputs, firsts, seconds):
    """The two derivatives of a weighted sum of each row's outputs, and those weights."""
    t = torch.zeros(len(inputs[0]), dtype=inputs[0].dtype, requires_grad=True)
    moved = []
    for x, first, second in zip(inputs, firsts, seconds, strict=True):
        s = t.view(-1, *[1] * (x.ndim - 1))
        moved.append(x + s * first + s * s / 2 * second if x.is_floating_point() else x)
    outputs = function(*moved)
    weights = [torch.rand(y.shape, dtype=t.dtype) for y in outputs]
    total = sum((y * w).sum() for y, w in zip(outputs, weights, strict=True)) + (t**3).sum()
    (slope,) = torch.autograd.grad(total, t, create_graph=True)
    return slope.detach(), torch.autograd.grad(slope.sum(), t)[0], weights


def agree(found, expected, name, tolerance=1e-12):
    torch.testing.assert_close(
        found,
        expected,
        rtol=tolerance,
        atol=tolerance,
        equal_nan=True,
        msg=lambda x: f"{name}: {x}",
    )


def check_jets(function, inputs, probe=None):
    firsts, seconds = ([torch.randn(x.shape).to(x.dtype) for x in inputs] for _ in range(2))
    *expected, weights = autograd_jet(function, inputs, firsts, seconds)
    for found, wanted in zip(
        (probe or compiled(function, inputs)).jet(firsts, seconds), expected, strict=True
    ):
        terms = [(y * w).reshape(len(y), -1).sum(1) for y, w in zip(found, weights, strict=True)]
        agree(sum(terms), wanted, "jet", 1e-10)


def check_all(function, inputs):
    """Values, gradients and jets, of all outputs at once."""
    torch.manual_seed(0)
    probe, expected = compiled(function, inputs), function(*inputs)
    agree(probe.values(), expected, "values", 1e-10)
    cotangents = list(map(torch.randn_like, expected))
    found = probe.adjoint(cotangents)
    agree(found, autograd_adjoint(function, inputs, cotangents), "gradients", 1e-10)
    check_jets(function, inputs, probe)
    return probe
