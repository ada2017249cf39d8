"""Each row's own gradient in the weights, for a function that is applied at every step.

For one tile of rows at a time, each cotangent goes back through the activations, and the products
of each layer's inputs and cotangents are summed over time while they are cached. Only a CPU
runs this, since on a GPU torch's batched products do the same.
"""

from array import array
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...core.autograd import pull_back
from ...spec.errors import FailedError
from .derivatives import adjoint
from .function import Function, flat
from .graph import WEIGHTS, Node, literal, reads_weights
from .jacobian import Jacobian
from .kernel import Target, ports_of, records, run_in_c
from .probe import TOLERANCE, KernelProbe
from .toolchain import hand_written


class _Term(NamedTuple):
    """The weight at `start + down * i + across * j` gains `left[i] * right[j]`. If it `scatters`,
    the one at `start + right[i]` gains `left[i]`."""

    left: Node
    right: Node
    start: int
    down: int = 1
    across: int = 1
    scatters: bool = False

    @property
    def span(self) -> tuple[int, int]:
        """The weights that it reaches, if they are consecutive."""
        rows, columns = self.left.size, self.right.size
        last = self.down * (rows - 1) + self.across * (columns - 1)
        whole = not self.scatters and last + 1 == rows * columns
        return (self.start, self.start + last + 1) if whole else (-1, -1)


class Contraction:
    """The function's last `carried` outputs are the next step's last inputs."""

    def __init__(self, function: Function, carried: int) -> None:
        self.function, self.real, self.count = function, function.real, carried
        self.size = sum(x.shape.numel() for x in function.weight_types)
        inputs, outputs = len(function.input_types), len(function.output_types)
        self.carried = {
            inputs - k: outputs - k for k in range(1, carried + 1) if inputs - k in function.inputs
        }
        found = adjoint(function.seeds(), [function.inputs[k] for k in self.carried], weights=True)
        one, masked = literal(1, self.real), dict[object, Node]()
        self.terms = [
            _term(x, masked.setdefault(g, g.or_zero), one)
            for x, g in found.items()
            if reads_weights(x)
        ]
        spans = sorted(term.span for term in self.terms)
        edges = [0, *(edge for span in spans for edge in span)]
        self.disjoint = edges[::2] == [*edges[1::2], self.size]
        """Whether each weight is reached exactly once."""

        lefts = dict.fromkeys(term.left for term in self.terms)
        self.lefts = {x: f"left{k}" for k, x in enumerate(lefts)}
        stores = function.cotangent_stores(found, self.carried)
        self.backward = function.backward_kernel(stores | {k: x for x, k in self.lefts.items()})
        self.jacobian = None if self.carried else Jacobian(function, self.backward, self.lefts)

    def gradients(
        self,
        inputs: Sequence[Tensor],
        cotangents: Sequence[Sequence[Tensor]],
        shared: Mapping[str, Tensor],
        out: Tensor,
        activations: Mapping[str, Tensor] | None = None,
    ) -> None:
        """Fill `out` [cotangent, row, weight]. Inputs and cotangents are [row, step, ...].

        Without `activations`, each tile first goes forward to compute them.
        """
        real, (channels, rows, size), steps = self.real, out.shape, inputs[0].shape[1]
        outputs = self.function.output_types[: len(self.function.output_types) - self.count]
        given = [x for parts in cotangents for x in parts]
        self.function.require_fit(given, outputs * channels, (), (rows, steps))
        assert (len(inputs[0]), size, out.dtype, out.stride(2)) == (rows, self.size, real, 1)
        target, kept = self.function.target, self.function.activations
        count, width = target.lanes, target.padded(rows)
        ports = {**shared, **{f"x{k}": by_step(x, target) for k, x in enumerate(inputs)}}
        ports |= activations or records(kept, real, steps)
        ports |= records(self.lefts, real, steps)
        present = torch.ones(1, count, dtype=torch.bool)
        ports |= {f"hy{k}": present for k in range(len(outputs))}
        stages, kernel = [] if activations else [self.function.values.bind(ports)], self.backward
        if self.jacobian and self.jacobian.repays(channels, size, given):
            stages += self.jacobian.stages(ports, steps)
            kernel = self.jacobian.combination
        for parts in cotangents:
            ports |= {f"gy{k}": by_step(x, target) for k, x in enumerate(parts)}
            for k, j in self.carried.items():
                node = self.function.inputs[k]
                ports[f"gx{k}"] = ports[f"gy{j}"] = torch.zeros(node.size, width, dtype=node.dtype)
                ports[f"hx{k}"] = ports[f"hy{j}"] = torch.zeros(1, width, dtype=torch.bool)
            stages.append(kernel.bind(ports))
        terms, ones = array("q"), torch.ones(1, count, dtype=real)
        for left, right, *place in self.terms:
            factors = ports[self.lefts[left]], ports[kept[right]] if right in kept else ones
            terms.extend(ports_of(factors, target))
            terms.extend([left.size, right.size, *place])
        run_in_c(
            hand_written(__package__, "contraction.c", real).contract,
            *(stages, len(stages) - channels, channels),
            *(terms, len(self.terms), int(self.disjoint), steps),
            *(out, out.stride(0), out.stride(1), rows, size),
            torch.empty(target.padded(size), count, dtype=real),
        )

    def verify(self, probe: KernelProbe) -> None:
        """By the first row's gradient at one step."""
        inputs = [x[:1].expand(x.shape).contiguous() for x in probe.inputs]
        weights = [x.detach().requires_grad_() for x in probe.weights]
        outputs = probe.program(inputs, weights)[: len(self.function.output_types) - self.count]
        cotangents = [probe.random(y) for y in outputs]
        for x in cotangents:
            x[1:] = 0
        pairs = zip(pull_back(outputs, cotangents, weights), weights, strict=True)
        expected = flat([torch.zeros_like(x) if g is None else g.to_dense() for g, x in pairs])
        shared = self.function.tables(probe.constants) | {WEIGHTS: flat(weights)}
        found = expected.new_empty(1, 1, len(expected))
        first = [[x[:1, None] for x in group] for group in (inputs, cotangents)]
        self.gradients(first[0], first[1:], shared, found)
        if (found - expected).norm() > torch.finfo(self.real).eps ** TOLERANCE * expected.norm():
            raise FailedError("its compiled policy gives other gradients than the recording")


def by_step(x: Tensor, target: Target) -> Tensor:
    """From [row, step, ...] to a port that is only read, with no copy if it came from one."""
    x = x.reshape(*x.shape[:2], x.shape[2:].numel()).permute(1, 2, 0)
    return x if x.stride(2) == 1 and x.shape[2] % target.lanes == 0 else target.in_lanes(x)


def _term(node: Node, cotangent: Node, one: Node) -> _Term:
    start = node.detail.start
    if node.op == "dense":
        return _Term(cotangent, node.args[0], start, *node.detail[-2:])
    if node.op == "lookup":
        return _Term(cotangent, node.args[0], start, scatters=True)
    return _Term(cotangent, one, start)
