"""Put decompositions in the place of the operations for which a backend has no rule."""

from collections.abc import Container, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ..core.torch_private import writes_in_place
from .decompositions import DECOMPOSITIONS
from .program import Operation, Program, Slot, TensorType, aten, renamed
from .recorder import record


def decomposed(program: Program, rules: Container[str]) -> Program:
    """An operation stays if it is among the `rules`, or has no decomposition."""
    layouts = dict(program.layouts)

    def expand(operation: Operation) -> Iterator[Operation]:
        name = operation.func.overloadpacket.__name__.removesuffix("_")
        wanted = name not in rules and name in DECOMPOSITIONS and "out" not in operation.kwargs
        if not wanted or not (parts := _parts(operation, name, layouts)):
            yield operation
            return
        for part in parts:
            yield from expand(part)

    operations = tuple(x for operation in program.operations for x in expand(operation))
    return replace(program, operations=operations, layouts=layouts)


def _parts(operation: Operation, name: str, layouts: dict[Slot, TensorType]) -> list[Operation]:
    """Adds the layouts of the results on the way."""
    examples = {
        x: torch.zeros(layouts[x].shape, dtype=layouts[x].dtype, device=layouts[x].device)
        for x in operation.reads
    }
    args, kwargs = renamed((operation.args, operation.kwargs), examples.__getitem__)

    def run() -> list[Tensor]:
        found = DECOMPOSITIONS[name](*args, **kwargs)
        if writes_in_place(operation.func):
            found = aten.copy_(args[0], found)
        return [found] if isinstance(found, Tensor) else [] if found is NotImplemented else found

    inner, _ = record(run, list(examples.values()), user_code=False)
    if not inner.outputs:
        return []
    names = {x: Slot(f"{operation.makes[0]}_{x}") for x in inner.layouts}
    names |= zip(inner.arguments, examples, strict=True)
    names |= zip(inner.outputs, operation.makes, strict=False)  # type: ignore[arg-type]
    layouts |= {names[x]: layout for x, layout in inner.layouts.items()}
    parts = [renamed([*part], names.__getitem__) for part in inner.operations]
    return [replace(Operation(*x), source=operation.source, call=operation.call) for x in parts]
