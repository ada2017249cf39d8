"""A digest of all the Python state that some code can reach.

State can hide anywhere, so this follows every reference: attributes, slots, closures, globals,
classes and modules. An object whose contents cannot be read is a reason to doubt, not to skip.
"""

import dis
import hashlib
import operator
import pickle
import random
import sys
import weakref
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import chain
from pathlib import Path
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..spec.errors import UnsupportedError
from .sources import defined_at, located

# Their code keeps no state of its own, apart from the random generators.
_STATELESS = frozenset(
    {"abc", "builtins", "cmath", "collections", "contextlib", "copy", "copyreg", "dataclasses"}
    | {"enum", "functools", "itertools", "math", "numbers", "numpy", "operator", "torch"}
    | {"types", "typing", "warnings"}
)
_OURS = __name__.rpartition(".compiler")[0]
_READS_THE_WORLD = frozenset({"open", "exec", "eval", "globals", "__import__"})
_PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes, type(...), range})
_CODE = FunctionType, MethodType, nn.Module
# Python calls a class's special methods without naming them, but never these during a step.
_NOT_IN_A_STEP = frozenset({"__init__", "__post_init__", "__repr__", "__str__", "__del__"})


@dataclass(frozen=True)
class Fingerprint:
    digest: bytes
    marks: list[Any] = field(compare=False, repr=False)
    """What was digested, in the order in which it was found."""


def fingerprint(
    roots: Iterable[Any], methods: Iterable[str], ignored: Iterable[Tensor]
) -> Fingerprint:
    """Equal between two calls if nothing changed that the `methods` of the `roots` could read.

    The values of the `ignored` tensors are left out. Raises `UnsupportedError` when in doubt.
    """
    walk = Walk(methods, ignored)
    return Fingerprint(walk.digest(list(roots)), walk.marks)


def first_change(
    before: Fingerprint, roots: Iterable[Any], methods: Iterable[str], ignored: Iterable[Tensor]
) -> str:
    """The name that holds something else by now, with a line that uses it, or "".

    If nothing has changed, that is the name `random`, since only global generators remain.
    """
    walk, earlier, name = Walk(methods, ignored), iter(before.marks), None
    for mark in walk.found(list(roots)):
        if name is None and repr(mark) != repr(next(earlier, ...)):
            name = walk.name
    return "" if name == "" else walk.use_of(name or "random")


class Walk:
    def __init__(self, names: Iterable[str], ignored: Iterable[Tensor]) -> None:
        self.names = set(names)
        """Every name in the code met so far. Of a class or a module, only these can be read."""
        self.ignored = set(map(id, ignored))
        self.marks: list[Any] = []
        # Holding each object keeps its id from being reused.
        self.seen: dict[int, tuple[int, Any]] = {}
        self.unread: list[dict[str, Any]] = []
        self.path: list[tuple[Any, list[Any], Iterator[Any]]] = []
        """The objects that lead to the present one, each with its references and their iterator."""

    def digest(self, roots: list[Any]) -> bytes:
        self.marks += self.found(roots)
        return hashlib.blake2b(repr(self.marks).encode(errors="backslashreplace")).digest()

    def found(self, roots: list[Any]) -> Iterator[Any]:
        """Every plain value that can be reached, depth first."""
        path, seen = self.path, self.seen
        while roots:
            path.append((None, roots, iter(roots)))
            while path:
                for x in path[-1][2]:
                    if type(x) in _PLAIN:
                        yield x
                    elif id(x) in seen:
                        yield [seen[id(x)][0]]
                    else:
                        seen[id(x)] = len(seen), x
                        path.append((x, references := self._references(x), iter(references)))
                        break
                else:
                    path.pop()
            roots = [
                {name: namespace.pop(name)}
                for namespace in self.unread
                for name in sorted(namespace.keys() & self.names)
            ]

    @property
    def name(self) -> str:
        """Of the innermost attribute or variable that holds the present object."""
        for owner, references, rest in reversed(self.path):
            place = len(references) - operator.length_hint(rest) - 1
            key = references[place - place % 2] if type(owner) is dict else None
            if isinstance(key, str) and key.isidentifier():
                return key
        return ""

    def use_of(self, name: str) -> str:
        """With the first line met so far that assigns to it, or else that mentions it."""
        met = [x for _, x in self.seen.values()]
        met += [x for names in self.unread for k, x in names.items() if k not in _NOT_IN_A_STEP]
        uses = [
            (
                not x.opname.startswith("STORE"),
                f"{Path(code.co_filename).name}:{x.positions.lineno}",
            )
            for function in met
            if type(function) is FunctionType and not _is_stateless(_home(function))
            for code in _codes_in(function.__code__)
            for x in dis.get_instructions(code)
            if x.argval == name and x.positions and x.positions.lineno
        ]
        return located(name, min(uses, key=operator.itemgetter(0), default=(0, ""))[1])

    def _doubt(self, x: Any, problem: str, advice: str) -> list[Any]:
        through = f", through {self.use_of(self.name)}" if self.name else ""
        raise UnsupportedError(f"the step {problem}{through}. {advice}")

    def _references(self, x: Any) -> list[Any]:
        kind = type(x)
        if kind in (tuple, list, set, frozenset):
            return [len(x), *x]
        if kind in (dict, MappingProxyType):
            return [*chain.from_iterable(x.items()), len(x)]
        if isinstance(x, Tensor):
            values = None if id(x) in self.ignored else _checksum(x)
            return [str(x.dtype), *x.shape, values, kind, vars(x)]
        if kind is np.ndarray and not x.dtype.hasobject:
            return [str(x.dtype), *x.shape, zlib.crc32(x.tobytes())]
        if isinstance(x, nn.Module) and not isinstance(x, torch.jit.ScriptModule):
            # Each has a dozen empty tables of hooks.
            return [kind, {k: v for k, v in vars(x).items() if not isinstance(v, dict) or v}]
        if isinstance(x, ModuleType):
            return self._namespaces(x.__name__, [vars(x)])
        if isinstance(x, type):
            return self._class(x)
        if kind is FunctionType:
            return self._function(x)
        if kind is torch.jit.ScriptFunction:
            advice = "Remove its `torch.jit.script`, or start Python with PYTORCH_JIT=0"
            return self._doubt(x, "calls TorchScript, which cannot be recorded", advice)
        if kind is BuiltinFunctionType:
            return self._builtin(x)
        return self._contents(x)

    def _namespaces(self, module: str, namespaces: Iterable[Mapping[str, Any]]) -> list[Any]:
        if not _is_stateless(module):
            self.unread += map(dict, namespaces)
        return [module]

    def _class(self, kind: type) -> list[Any]:
        found = [kind.__qualname__, *kind.__bases__]
        if not _is_stateless(kind.__module__):
            found += [
                x
                for name, x in vars(kind).items()
                if name.startswith("__") and type(x) is FunctionType and name not in _NOT_IN_A_STEP
            ]
        return found + self._namespaces(kind.__module__, [vars(kind)])

    def _function(self, function: FunctionType) -> list[Any]:
        closure = closure_of(function)
        if _is_stateless(_home(function)):
            # A decorator's wrapper holds the user's code, beside machinery of its own.
            inner = [x for x in closure.values() if isinstance(x, _CODE)]
            wrapped = getattr(function, "__wrapped__", None)
            return [function.__qualname__, *(inner if wrapped is None else [wrapped])]
        names, variables, imported = _names_in(function.__code__)
        self.names.update(names)
        if read := _READS_THE_WORLD.intersection(variables) - function.__globals__.keys():
            problem = f"may call `{min(read)}` in {defined_at(function)}"
            return self._doubt(function, problem, "Do that once, in the constructor")
        return [
            hash(function.__code__),
            {x: function.__globals__[x] for x in variables if x in function.__globals__},
            *(sys.modules.get(name) for name in imported),
            closure,
            function.__defaults__,
            function.__kwdefaults__,
            vars(function),
        ]

    def _contents(self, x: Any) -> list[Any]:
        """What any other object holds."""
        if isinstance(x, MethodType):
            return [x.__func__, x.__self__]
        if isinstance(x, property):
            return [x.fget, x.fset]
        if isinstance(x, staticmethod | classmethod):
            return [x.__func__]
        if isinstance(x, cached_property):
            return [x.func]
        if isinstance(x, weakref.ReferenceType):
            return [x()]
        if x is random.random.__self__:  # type: ignore[attr-defined]
            # Other threads draw from it too, so its state would not show who did.
            return self._doubt(x, "may draw from Python's random module", "Draw in `init`")
        try:
            reduced = x.__reduce_ex__(4)
        except (TypeError, ValueError, AttributeError, RuntimeError, pickle.PickleError):
            reduced = None
        # A plain name says that pickle would not look inside either.
        by_name = isinstance(reduced, str) and not hasattr(x, "__wrapped__")
        if reduced is None or (by_name and not _is_stateless(type(x).__module__)):
            return self._doubt(
                x,
                f"can reach a {type(x).__name__}, in which Python state could hide",
                "Keep it outside the environment and the policy",
            )
        if not isinstance(reduced, str):
            reduced = [*reduced[1:3], *(list(items or ()) for items in reduced[3:5])]
        # A class may leave attributes out of its pickle, so they are read directly too.
        return [type(x), reduced, object.__getstate__(x)]

    def _builtin(self, function: BuiltinFunctionType) -> list[Any]:
        owner = function.__self__
        if owner is not None and not isinstance(owner, ModuleType):
            return [function.__name__, owner]
        # Some extensions, such as psutil's, give the module itself in place of its name.
        module = getattr(function.__module__, "__name__", function.__module__) or "builtins"
        if not _is_stateless(module):
            name = f"{module}.{function.__name__}"
            return self._doubt(
                function,
                f"may call `{name}`, an extension in which state could hide",
                "Use torch instead",
            )
        return [function.__name__]


@lru_cache(maxsize=1024)
def _names_in(outer: CodeType) -> tuple[list[str], list[str], list[str]]:
    """The names and texts in some code, its global variables, and the modules that it imports.

    `state.time` or `state["time"]` is no use of a global `time`.
    """
    codes = _codes_in(outer)
    names = [x for code in codes for x in (*code.co_names, *code.co_consts) if isinstance(x, str)]
    instructions = [x for code in codes for x in dis.get_instructions(code)]
    variables = [x.argval for x in instructions if "GLOBAL" in x.opname or x.opname == "LOAD_NAME"]
    return names, variables, [x.argval for x in instructions if x.opname == "IMPORT_NAME"]


def _codes_in(code: CodeType) -> list[CodeType]:
    return [code, *(y for x in code.co_consts if isinstance(x, CodeType) for y in _codes_in(x))]


def _is_stateless(module: str) -> bool:
    return module.partition(".")[0].lstrip("_") in _STATELESS or module.startswith(_OURS)


def _home(function: FunctionType) -> str:
    return str(function.__globals__.get("__name__", ""))


def closure_of(function: FunctionType) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    # Cells compare their contents only if both have some.
    return {name: cell.cell_contents for name, cell in cells if cell != CellType()}


def _checksum(x: Tensor) -> int:
    if x.is_meta:
        return 0
    values = x.detach().to_dense().resolve_conj().cpu().contiguous()
    return zlib.crc32(values.reshape(-1).view(torch.uint8).numpy().data)
