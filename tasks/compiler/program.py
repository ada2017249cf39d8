"""A straight line of ATen operations, and the parts that can be cut from it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch

from ..core.torch_private import writes_in_place
from ..spec.errors import UnsupportedError
from .sources import REPLAY, located

aten = torch.ops.aten

CHECK = getattr(aten, "_linalg_check_errors").default  # noqa: B009
"""It has no results, and raises if the `info` of a `torch.linalg` call reports a bad matrix."""

# The same operations through their Python bindings, which take half as long to call.
_DIRECT = {
    getattr(getattr(aten, name), overload): getattr(torch, name, None)
    or getattr(torch.Tensor, name)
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


@dataclass(frozen=True)
class Operation:
    """It unpacks into its first four fields, which say all that it does."""

    func: Any
    args: Any
    kwargs: dict[str, Any]
    results: Any
    source: str = ""
    """The user's line, such as "robot.py:41"."""
    call: str = ""
    """What that line called, such as "torch.linalg.solve"."""

    def __iter__(self) -> Iterator[Any]:
        return iter((self.func, self.args, self.kwargs, self.results))

    @cached_property
    def reads(self) -> list[Slot]:
        return list(slots_in([*self.args, *self.kwargs.values()]))

    @cached_property
    def makes(self) -> list[Slot]:
        return list(slots_in(self.results))

    def unsupported(self, problem: str, advice: str = "") -> UnsupportedError:
        """`problem` is a sentence that the call and the user's line complete."""
        named = located(self.call or self.func, self.source)
        return UnsupportedError(f"{problem} {named}. {advice}" if advice else f"{problem} {named}")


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
        text = repr((self.arguments, [*map(tuple, self.operations)], self.outputs))
        return text, tuple(self.layouts[x] for x in self.arguments)

    @cached_property
    def mutates(self) -> bool:
        return any(writes_in_place(operation.func) for operation in self.operations)

    def between(self, arguments: Iterable[Slot], outputs: Iterable[Slot | None]) -> "Program":
        """Only the operations that lead from these arguments to these outputs."""
        arguments, outputs = tuple(arguments), tuple(outputs)
        given = set(arguments)
        needed, kept, checked = set(slots_in(outputs)) - given, [], {}
        for operation in reversed(self.operations):
            if operation.func is CHECK:
                checked[operation.args[0]] = operation
            elif not needed.isdisjoint(operation.makes) or writes_in_place(operation.func):
                kept += [*(checked[x] for x in operation.makes if x in checked), operation]
                needed.update(x for x in operation.reads if x not in given)
        return replace(self, arguments=arguments, operations=tuple(kept[::-1]), outputs=outputs)

    def following(self, sources: Iterable[Slot]) -> set[Slot]:
        """The sources, and all that is computed from them."""
        found = set(sources)
        for operation in self.operations:
            if not found.isdisjoint(operation.reads):
                found.update(operation.makes)
        return found

    @cached_property
    def module(self) -> Callable[..., Any]:
        """The program as a Python function, which drops each tensor after its last use."""
        scope: dict[str, Any] = {"SOURCES": ["", "", *(x.source for x in self.operations), ""]}
        names = {slot: f"x{k}" for k, slot in enumerate(self.arguments)}

        def text(x: Any) -> str:
            if isinstance(x, Slot):
                return names.setdefault(x, f"y{len(names)}")
            if isinstance(x, list | tuple):
                return f"[{', '.join(map(text, x))}]"
            scope[name := f"c{id(x)}"] = x
            return name

        last = {x: k for k, op in enumerate(self.operations) for x in op.reads}
        last |= dict.fromkeys(slots_in(self.outputs), -1)
        lines = [f"def run({', '.join(f'x{k}' for k in range(len(self.arguments)))}):"]
        for k, operation in enumerate(self.operations):
            func, args, kwargs, results = operation
            given = [*map(text, args), *(f"{key}={text(x)}" for key, x in kwargs.items())]
            line = f"{text(_DIRECT.get(func, func))}({', '.join(given)})"
            made = results if isinstance(results, Slot) else [x or Slot("_") for x in results]
            line = f"{text(made)} = {line}" if made else line
            spent = "".join(f"{text(x)}," for x in {x for x in operation.reads if last[x] == k})
            lines.append(f"{line}; del {spent}" if spent else line)
        lines.append(f"return (*{text(self.outputs)},)")
        exec(compile("\n ".join(lines), REPLAY, "exec"), scope)
        return scope.pop("run")  # type: ignore[no-any-return]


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
