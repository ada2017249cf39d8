"""A straight line of ATen operations, and the parts that can be cut from it."""

import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import fx

from ..core.torch_private import writes_in_place

aten = torch.ops.aten

# The same operations through their Python bindings, which take half as long to call.
_DIRECT = {
    getattr(getattr(aten, name), overload): getattr(torch, name, name)
    for overload, names in {
        "Tensor": "add sub mul div add_ sub_ mul_ div_",
        "default": "neg sin cos tanh addcmul mm addmm t reshape stack cat unsqueeze "
        "neg_ tanh_ addcmul_ addmm_",
        "int": "select",
        "self": "where",
    }.items()
    for name in names.split()
}


class Slot(str):
    """The name of a tensor in a program."""


class TensorType(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


class Operation(NamedTuple):
    func: Any
    args: Any
    kwargs: dict[str, Any]
    results: Any

    @property
    def reads(self) -> Iterator[Slot]:
        return slots_in([self.args, list(self.kwargs.values())])


@dataclass(frozen=True)
class Program:
    """An output of None stays None."""

    arguments: tuple[Slot, ...]
    operations: tuple[Operation, ...]
    outputs: tuple[Slot | None, ...]
    layouts: dict[Slot, TensorType] = field(repr=False)

    @cached_property
    def key(self) -> tuple[str, tuple[TensorType, ...]]:
        """Equal for two programs that do the same to the same shapes."""
        return repr(self), tuple(self.layouts[x] for x in self.arguments)

    @cached_property
    def mutates(self) -> bool:
        return any(writes_in_place(operation.func) for operation in self.operations)

    def between(self, arguments: Iterable[Slot], outputs: Iterable[Slot | None]) -> "Program":
        """Only the operations that lead from these arguments to these outputs."""
        arguments, outputs = tuple(arguments), tuple(outputs)
        given = set(arguments)
        needed, kept = set(slots_in(outputs)) - given, []
        for operation in reversed(self.operations):
            if writes_in_place(operation.func) or not needed.isdisjoint(
                slots_in(operation.results)
            ):
                kept.append(operation)
                needed |= set(operation.reads) - given
        return replace(self, arguments=arguments, operations=tuple(kept[::-1]), outputs=outputs)

    def following(self, sources: Iterable[Slot]) -> set[Slot]:
        """The sources, and all that is computed from them."""
        found = set(sources)
        for operation in self.operations:
            if not found.isdisjoint(operation.reads):
                found.update(slots_in(operation.results))
        return found

    @cached_property
    def module(self) -> fx.GraphModule:
        graph = fx.Graph()
        nodes = {slot: graph.placeholder(f"x{k}") for k, slot in enumerate(self.arguments)}
        for func, args, kwargs, results in self.operations:
            args, kwargs = renamed((args, kwargs), nodes.__getitem__)
            call = graph.call_method if isinstance(_DIRECT.get(func), str) else graph.call_function
            node = call(_DIRECT.get(func, func), tuple(args), kwargs)
            if isinstance(results, Slot):
                nodes[results] = node
            else:
                for k, slot in enumerate(results):
                    if slot is not None:
                        nodes[slot] = graph.call_function(operator.getitem, (node, k))
        graph.output(tuple(renamed(self.outputs, nodes.__getitem__)))
        return fx.GraphModule({}, graph)


def slots_in(nest: Any) -> Iterator[Slot]:
    if isinstance(nest, Slot):
        yield nest
    elif isinstance(nest, list | tuple):
        for part in nest:
            yield from slots_in(part)


def renamed(nest: Any, name: Callable[[Slot], Any]) -> Any:
    if isinstance(nest, Slot):
        return name(nest)
    if isinstance(nest, dict):
        return {key: renamed(part, name) for key, part in nest.items()}
    return [renamed(part, name) for part in nest] if isinstance(nest, list | tuple) else nest
