"""A straight line of ATen operations, and the parts that can be cut from it."""

import gc
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from operator import itemgetter
from typing import Any, NamedTuple

import torch

from ..core.torch_private import writes_in_place
from ..spec.errors import UnsupportedError
from .sources import located, replay

aten = torch.ops.aten

CHECK = getattr(aten, "_linalg_check_errors").default  # noqa: B009
"""It has no results, and raises if the `info` of a `torch.linalg` call reports a bad matrix."""

# The same operations through their Python bindings, which take half as long to call.
_DIRECT = {
    getattr(getattr(aten, name), overload): getattr(torch, name, None)
    or getattr(torch.Tensor, name)
    for overload, names in {
        "Tensor": "add sub mul div add_ sub_ mul_ div_",
        "default": "neg sin cos tanh relu addcmul mm bmm addmm t reshape stack cat unsqueeze "
        "permute detach split_with_sizes neg_ tanh_ addcmul_ addmm_",
        "int": "select transpose unbind",
        "self": "where",
    }.items()
    for name in names.split()
}
_NESTS = list, tuple


class Slot(str):
    """The name of a tensor in a program."""

    __slots__ = ()


class TensorType(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


@dataclass(slots=True)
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
    reads: list[Slot] = field(init=False)
    makes: list[Slot] = field(init=False)

    def __post_init__(self) -> None:
        self.reads = slots_in([*self.args, *self.kwargs.values()] if self.kwargs else self.args)
        self.makes = slots_in(self.results)

    def __iter__(self) -> Iterator[Any]:
        return iter((self.func, self.args, self.kwargs, self.results))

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
        operations = [(id(x.func), x.args, x.kwargs, x.results) for x in self.operations]
        text = repr((self.arguments, operations, self.outputs))
        return text, tuple(self.layouts[x] for x in self.arguments)

    @cached_property
    def outline(self) -> tuple[str, tuple[object, ...]]:
        """Like `key`, but equal for any shapes and plain arguments, and so for any batch size."""
        text = repr(([(id(x.func), x.reads) for x in self.operations], self.outputs))
        return text, tuple(self.layouts[x][1:] for x in self.arguments)

    @cached_property
    def mutates(self) -> bool:
        return any(map(writes_in_place, {operation.func for operation in self.operations}))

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
        last = {x: operation for operation in self.operations for x in operation.reads}
        last |= dict.fromkeys(slots_in(self.outputs))  # type: ignore[arg-type]
        # Plain arguments lie among the tensors, so that one call fetches all of an operation's.
        plain: dict[Any, Any] = {}
        steps = [
            (*_bound(x, plain), x.results, [y for y in x.reads if last[y] is x], x.source)
            for x in self.operations
        ]
        return partial(replay, steps, plain, self.arguments, self.outputs)


@contextmanager
def collector_paused() -> Iterator[None]:
    """A long program is many small objects with no cycles. While they are made, Python would
    search its whole heap for garbage again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _bound(operation: Operation, plain: dict[Any, Any]) -> tuple[Any, Any]:
    """What to call, and a function that picks its arguments from all values."""
    func, args, kwargs, _ = operation
    call = _DIRECT.get(func, func)
    if args and len(operation.reads) == sum(type(x) is Slot for x in args):
        plain.update({id(x): x for x in args if type(x) is not Slot})
        keys = [x if type(x) is Slot else id(x) for x in args]
        fetch = itemgetter(*keys) if len(keys) > 1 else lambda values: (values[keys[0]],)
        return partial(call, **kwargs) if kwargs else call, fetch
    return (
        lambda args, kwargs: call(*args, **kwargs),
        lambda values: renamed((args, kwargs), values.__getitem__),
    )


def slots_in(nest: Any) -> list[Slot]:
    if not isinstance(nest, _NESTS):
        return [nest] if type(nest) is Slot else []
    found = []
    for part in nest:
        if type(part) is Slot:
            found.append(part)
        elif isinstance(part, _NESTS):
            found += slots_in(part)
    return found


def renamed(nest: Any, name: Callable[[Slot], Any]) -> Any:
    if isinstance(nest, _NESTS):
        return [name(x) if type(x) is Slot else renamed(x, name) for x in nest]
    if isinstance(nest, dict):
        return {key: renamed(part, name) for key, part in nest.items()}
    return name(nest) if type(nest) is Slot else nest
