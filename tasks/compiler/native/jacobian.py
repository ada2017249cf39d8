"""Many cotangents on few outputs: go back once for each output, and combine the results."""

import operator
from collections.abc import Mapping, Sequence
from functools import cached_property, reduce

import torch
from torch import Tensor

from .function import Function
from .graph import Node, load, route
from .kernel import NativeKernel, Stage, records

# A product in an elementwise loop takes as long as this many in a matrix product.
ELEMENTWISE_COST = 4


class Jacobian:
    """Of a function with no memory. The `backward` kernel fills the ports `lefts` from `gy`."""

    def __init__(
        self, function: Function, backward: NativeKernel, lefts: Mapping[Node, str]
    ) -> None:
        self.function, self.backward, self.lefts = function, backward, lefts
        self.entries = [(k, i) for k, y in function.outputs.items() for i in range(y.size)]

    def repays(self, channels: int, weights: int, cotangents: Sequence[Tensor]) -> bool:
        """A cotangent that is not finite must go back itself, since a dead unit would stop it."""
        outputs, size = len(self.entries), sum(x.size for x in self.lefts)
        cheaper = outputs * (weights + channels * size * ELEMENTWISE_COST) < channels * weights
        return cheaper and outputs > 0 and all(x.sum().isfinite() for x in cotangents)

    def stages(self, ports: dict[str, Tensor], steps: int) -> list[Stage]:
        """One for each entry of the outputs. It adds the ports that `combination` reads."""
        real, stages = self.function.real, []
        for k, i in self.entries:
            units = {
                f"gy{j}": torch.zeros(y.size, self.function.target.lanes, dtype=real)
                for j, y in self.function.outputs.items()
            }
            units[f"gy{k}"][i] = 1
            found = records(self.lefts, real, steps)
            stages.append(self.backward.bind(ports | units | found))
            ports |= {f"{port}_of_{k}_{i}": x for port, x in found.items()}
        return stages

    @cached_property
    def combination(self) -> NativeKernel:
        """It stands in for `backward`."""
        real, stores = self.function.real, {}
        given = {k: load(f"gy{k}", real, y.size) for k, y in self.function.outputs.items()}
        factors = {(k, i): route(1, [(given[k], ((i, 0),))]) for k, i in self.entries}
        for x, port in self.lefts.items():
            terms = [g * load(f"{port}_of_{k}_{i}", real, x.size) for (k, i), g in factors.items()]
            stores[port] = reduce(operator.add, terms)
        return NativeKernel(stores, self.function.target)
