"""A lowered program's kernels: its values, its adjoint and its jet. Each is compiled on first use.

Ports are named by a prefix and the position of an input or an output:

| Of input k | Of output k |                                                          |
|------------|-------------|----------------------------------------------------------|
| `x{k}`     | `y{k}`      | The value                                                |
| `gx{k}`    | `gy{k}`     | The cotangent                                            |
| `hx{k}`    | `hy{k}`     | Whether it has one, where autograd would not give `None` |
| `dx{k}`    | `dy{k}`     | The first derivative along the direction                 |
| `ddx{k}`   | `ddy{k}`    | The second                                               |
"""

from collections.abc import Collection, Sequence
from functools import cached_property

import torch
from torch import Tensor

from ...spec.errors import UnsupportedError
from ..program import Program, TensorType, slots_in
from .derivatives import Cotangent, Jets, Seed, adjoint
from .graph import Node, literal, load, spread
from .kernel import Kernel, in_lanes
from .lowering import lower


class Function:
    """The arguments are those of `lower`. `real` is the main float, which sets the lanes.

    Nothing depends on derivatives in the `still` inputs, or of the `unread` outputs. The adjoint
    adds to the cotangents that the `summed` inputs already have.
    """

    def __init__(
        self,
        program: Program,
        rows: int,
        weights: int,
        constants: Sequence[Tensor],
        real: torch.dtype,
        *,
        still: Collection[int] = (),
        unread: Collection[int] = (),
        summed: Collection[int] = (),
    ) -> None:
        self.program, self.rows, self.real, self.summed = program, rows, real, summed
        self.lowered = lower(program, rows, weights, constants)
        self.inputs = _differentiable(self.lowered.inputs, still)
        self.outputs = _differentiable(self.lowered.outputs, unread)
        self.input_types = [
            program.layouts[x] for x in program.arguments[: len(self.lowered.inputs)]
        ]
        slots = program.arguments[len(self.input_types) :][:weights]
        self.weight_types = [program.layouts[x] for x in slots]
        self.output_types = [program.layouts[x] for x in slots_in(program.outputs)]

    def tables(self, constants: Sequence[Tensor]) -> dict[str, Tensor]:
        """The ports that hold the constants."""
        tables = self.lowered.tables(constants)
        return {name: x if x.ndim == 1 else in_lanes(x, self.real) for name, x in tables.items()}

    def require_fit(
        self,
        arrays: Sequence[Tensor],
        types: Sequence[TensorType],
        weights: Sequence[Tensor],
        leading: Sequence[int],
    ) -> None:
        """The C trusts every size. `leading` stands in the place of the recorded rows."""
        expected = [((*leading, *x.shape[1:]), x.dtype) for x in types]
        expected += [x[:2] for x in self.weight_types if weights]
        if [(x.shape, x.dtype) for x in (*arrays, *weights)] != expected:
            raise UnsupportedError("the arrays differ from those that were recorded")

    @cached_property
    def values(self) -> Kernel:
        return Kernel(self._values(), self.real)

    @cached_property
    def adjoint(self) -> Kernel:
        """It computes the values again, which costs less than keeping them."""
        earlier = [Seed(x, given("x", k, x)) for k, x in self.inputs.items() if k in self.summed]
        found = adjoint(self.seeds() + earlier, self.inputs.values())
        return Kernel(self.cotangent_stores(found, self.inputs), self.real)

    @cached_property
    def jet(self) -> Kernel:
        known = {
            x: (load(f"dx{k}", x.dtype, x.size), load(f"ddx{k}", x.dtype, x.size))
            for k, x in self.inputs.items()
        }
        jets, stores = Jets(known, self.outputs.values()), self._values()
        for k, y in self.outputs.items():
            stores[f"dy{k}"] = jets.first[y] or _zeros(y)
            stores[f"ddy{k}"] = jets.second[y] or _zeros(y)
        return Kernel(stores, self.real)

    def seeds(self) -> list[Seed]:
        bystanders = self.lowered.bystanders
        return [Seed(y, given("y", k, y), bystanders[k]) for k, y in self.outputs.items()]

    def cotangent_stores(
        self, found: dict[Node, Cotangent], inputs: Collection[int]
    ) -> dict[str, Node]:
        stores = {}
        for k in inputs:
            x = self.inputs[k]
            stores[f"gx{k}"] = spread(found[x].or_zero, x.size) if x in found else _zeros(x)
            stores[f"hx{k}"] = found[x].present if x in found else literal(False, torch.bool)
        return stores

    def _values(self) -> dict[str, Node | None]:
        return {f"y{k}": y for k, y in enumerate(self.lowered.outputs)}


def given(side: str, k: int, like: Node) -> Cotangent:
    """The cotangent that the ports of an input or an output hold."""
    present = load(f"h{side}{k}", torch.bool)
    return Cotangent(load(f"g{side}{k}", like.dtype, like.size), frozenset([present]))


def _differentiable(nodes: tuple[Node | None, ...], skipped: Collection[int]) -> dict[int, Node]:
    return {
        k: x for k, x in enumerate(nodes) if x and x.dtype.is_floating_point and k not in skipped
    }


def _zeros(like: Node) -> Node:
    return spread(literal(0, like.dtype), like.size)
