"""Run one step of a function's kernels on plain tensors, and hold them to its program."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ...core.autograd import pull_back
from ...spec.errors import FailedError
from ..kernel import Group
from .function import Function, flat
from .graph import DIRECTION, WEIGHTS
from .kernel import Stage, run

# A power of the precision's epsilon. Sums run in another order here, and stiffness amplifies that.
TOLERANCE = 0.4
# Rounding can also put a row on the other side of a kink.
SHARE_OF_OUTLIERS = 0.1


def by_entry(x: Tensor, rows: int) -> Tensor:
    """A view [entry, row]. A tensor with no rows is the same for each."""
    return x.reshape(rows, -1).T if x.shape[:1] == (rows,) else x.reshape(-1, 1).expand(-1, rows)


class KernelProbe:
    def __init__(
        self,
        function: Function,
        inputs: Sequence[Tensor],
        weights: Sequence[Tensor],
        constants: Sequence[Tensor],
        with_graph: bool = False,
    ) -> None:
        """`verify_adjoint` needs the replay `with_graph`, which then serves `verify_values` too."""
        self.function, self.inputs, self.with_graph = function, inputs, with_graph
        self.weights, self.constants = [x.detach() for x in weights], constants
        self.tables = function.tables(constants)
        self.device, self.generator = function.target.device, torch.Generator().manual_seed(0)

    def values(self) -> list[Tensor]:
        function, wanted = self.function, {"y": self.function.output_types}
        with function.watching_faults(1, function.rows) as faults:
            return self._run(lambda x: function.values.bind(x | faults), {}, wanted)[0]

    def adjoint(self, cotangents: Group) -> list[Tensor]:
        function = self.function
        pairs = zip(cotangents, function.output_types, strict=True)
        with self.device:
            given = {
                "gy": [torch.zeros(y.shape, dtype=y.dtype) if x is None else x for x, y in pairs],
                "hy": [torch.full((), x is not None) for x in cotangents],
                "hx": [torch.full((), False)] * len(self.inputs),
            }
        return self._run(function.adjoint_stage, given, {"gx": function.input_types})[0]

    def jet(
        self, firsts: Sequence[Tensor], seconds: Sequence[Tensor], direction: Sequence[Tensor] = ()
    ) -> list[list[Tensor]]:
        types = self.function.output_types
        given, wanted = {"dx": firsts, "ddx": seconds}, {"dy": types, "ddy": types}
        return self._run(self.function.jet.bind, given, wanted, direction)

    def verify_values(self) -> None:
        self.require_close(self.values(), self._replay[1], "values")

    def verify_adjoint(self) -> None:
        leaves, outputs = self._replay
        cotangents = self.cotangents(outputs)
        found, moving = self.adjoint(cotangents), list(self.function.inputs)
        expected = pull_back(outputs, cotangents, [leaves[k] for k in moving])
        self.require_close([found[k] for k in moving], expected, "gradients")

    def verify_jet(self) -> None:
        """By the two derivatives of each row's share in a random sum of the outputs."""
        function = self.function
        t = torch.zeros((), dtype=torch.float64, device=self.device, requires_grad=True)
        rates = [
            self.random(x) * (k in function.inputs and x.shape[:1] == (function.rows,))
            for k, x in enumerate(self.inputs)
        ]
        direction = [self.random(x) / x.numel() ** 0.5 for x in self.weights]
        with torch.enable_grad():
            moved = [
                [
                    x + t.to(x.dtype) * rate if rate.any() else x
                    for x, rate in zip(*group, strict=True)
                ]
                for group in ((self.inputs, rates), (self.weights, direction))
            ]
            outputs = function.expanded.module(*moved[0], *moved[1], *self.constants)
            shares = [y if y is None else y.requires_grad_() for y in self.cotangents(outputs)]
            pairs = [(y, x) for y, x in zip(outputs, shares, strict=True) if x is not None]
            # The cube keeps both derivatives in the graph.
            total = sum((y * x).sum() for y, x in pairs) + t**3
            (slope,) = torch.autograd.grad(total, t, create_graph=True)
            (bend,) = torch.autograd.grad(slope, t, create_graph=True)
        for found, derivative in zip(
            self.jet(rates, [0 * x for x in rates], direction), (slope, bend), strict=True
        ):
            found = [y for y, x in zip(found, shares, strict=True) if x is not None]
            expected = pull_back([derivative], [torch.ones_like(t)], [x for _, x in pairs])
            self.require_close(found, expected, "second derivatives", only_finite=True)

    def program(self, inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> Any:
        with torch.enable_grad():
            return self.function.program.module(*inputs, *weights, *self.constants)

    @cached_property
    def _replay(self) -> tuple[list[Tensor], Any]:
        leaves = [
            x.clone().requires_grad_(self.with_graph and x.is_floating_point()) for x in self.inputs
        ]
        return leaves, self.program(leaves, self.weights)

    def cotangents(self, outputs: Sequence[Tensor]) -> list[Tensor | None]:
        return [
            self.random(y) if k in self.function.outputs else None for k, y in enumerate(outputs)
        ]

    def random(self, like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=self.generator, device="cpu").to(like)

    def require_close(
        self, found: Sequence[Tensor], expected: Group, what: str, only_finite: bool = False
    ) -> None:
        """On the scale of each row and of a typical one."""
        rows = self.function.rows
        wrong = torch.zeros(rows, dtype=torch.bool, device=self.device)
        for x, y in zip(found, expected, strict=True):
            if not x.numel() or (what != "values" and x.shape[:1] != (rows,)):
                continue
            x, y = (
                by_entry(z.detach(), rows) for z in (x, torch.zeros_like(x) if y is None else y)
            )
            if not x.is_floating_point():
                wrong |= (x != y).any(0)
                continue
            finite, eps = y.isfinite(), torch.finfo(self.function.real).eps
            size = torch.where(finite, y, 0.0).abs().amax(0)
            allowed = max(eps, torch.finfo(x.dtype).eps) ** TOLERANCE * (size + size.median())
            close = (x - y).abs() <= allowed + eps**0.75
            wrong |= ~torch.where(finite, close, ~x.isfinite() | only_finite).all(0)
        if wrong.sum() > max(SHARE_OF_OUTLIERS * rows, rows > 1):
            raise FailedError(f"its compiled step gives other {what} than the recording")

    def _run(
        self,
        stage: Callable[[dict[str, Tensor]], Stage],
        given: dict[str, Any],
        wanted: dict[str, Any],
        direction: Sequence[Tensor] = (),
    ) -> list[list[Tensor]]:
        rows, target = self.function.rows, self.function.target
        ports = self.tables | {
            name: flat(x) for name, x in ((WEIGHTS, self.weights), (DIRECTION, direction)) if x
        }
        for prefix, group in {"x": self.inputs, **given}.items():
            ports |= {
                f"{prefix}{k}": target.in_lanes(by_entry(x, rows)) for k, x in enumerate(group)
            }
        found = []
        for prefix, types in wanted.items():
            views = []
            for k, (shape, dtype, _) in enumerate(types):
                batched = shape[:1] == (rows,)
                size = shape[batched:].numel(), target.padded(rows)
                port = torch.zeros(size, dtype=dtype, device=self.device)
                ports[f"{prefix}{k}"] = port
                views.append((port.T[:rows] if batched else port[:, 0]).view(shape))
            found.append(views)
        run([stage(ports)], range(1), rows)
        return found
