"""A digest of all the Python state that some code can reach.

State can hide anywhere, so this follows every reference: attributes, slots, closures, globals,
classes and modules. An object whose contents cannot be read is a reason to doubt, not to skip.
"""

import dis
import hashlib
import pickle
import random
import sys
import weakref
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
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

from ..core.declining import Attempt
from ..spec.errors import UnsupportedError

# Their code keeps no state of its own, apart from the random generators.
_STATELESS = frozenset(
    {"abc", "builtins", "cmath", "collections", "contextlib", "copy", "copyreg", "dataclasses"}
    | {"enum", "functools", "itertools", "math", "numbers", "numpy", "operator", "torch"}
    | {"types", "typing", "warnings"}
)
_OURS = __name__.rpartition(".compiler")[0]
_READS_THE_WORLD = frozenset({"open", "exec", "globals", "__import__"})
_PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes, type(...), range})
# Python calls a class's special methods without naming them, but never these during a step.
_NOT_IN_A_STEP = frozenset({"__init__", "__post_init__", "__repr__", "__str__", "__del__"})


def fingerprint(roots: Iterable[Any], methods: Iterable[str], ignored: Iterable[Tensor]) -> bytes:
    """Equal between two calls if nothing changed that the `methods` of the `roots` could read.

    The values of the `ignored` tensors are left out. Raises `UnsupportedError` when in doubt.
    """
    return _Walk(methods, ignored).digest(list(roots))


class _Walk:
    def __init__(self, names: Iterable[str], ignored: Iterable[Tensor]) -> None:
        self.names = set(names)
        """Every name in the code met so far. Of a class or a module, only these can be read."""
        self.ignored = set(map(id, ignored))
        self.marks: list[Any] = []
        # Holding each object keeps its id from being reused.
        self.seen: dict[int, tuple[int, Any]] = {}
        self.unread: list[dict[str, Any]] = []

    def digest(self, pending: list[Any]) -> bytes:
        while pending:
            x = pending.pop()
            if type(x) in _PLAIN:
                self.marks.append(x)
            elif id(x) in self.seen:
                self.marks.append([self.seen[id(x)][0]])
            else:
                self.seen[id(x)] = len(self.seen), x
                pending += self._references(x)
            if not pending:
                pending += self._newly_named()
        return hashlib.blake2b(repr(self.marks).encode(errors="backslashreplace")).digest()

    def _newly_named(self) -> Iterator[Any]:
        for namespace in self.unread:
            for name in sorted(namespace.keys() & self.names):
                yield from (name, namespace.pop(name))

    def _references(self, x: Any) -> Iterable[Any]:
        kind = type(x)
        if kind in (tuple, list, set, frozenset):
            return [len(x), *x]
        if kind in (dict, MappingProxyType):
            return [len(x), *x, *x.values()]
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
        if kind is BuiltinFunctionType:
            return _builtin(x)
        return _contents(x)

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
        closure = [cell.cell_contents for cell in function.__closure__ or () if _is_filled(cell)]
        if _is_stateless(function.__globals__.get("__name__", "")):
            # A decorator's wrapper holds the user's code, beside machinery of its own.
            inner = [x for x in closure if isinstance(x, FunctionType | MethodType | nn.Module)]
            wrapped = getattr(function, "__wrapped__", None)
            return [function.__qualname__, *(inner if wrapped is None else [wrapped])]
        names, imported = _names_in(code := function.__code__)
        self.names.update(names)
        if read := _READS_THE_WORLD.intersection(names) - function.__globals__.keys():
            raise UnsupportedError(
                f"`{function.__qualname__}` at {Path(code.co_filename).name}:{code.co_firstlineno} "
                f"may call `{min(read)}`. Do that once, in the constructor"
            )
        return [
            hash(function.__code__),
            *(function.__globals__.get(name) for name in names),
            *(sys.modules.get(name) for name in imported),
            *closure,
            function.__defaults__,
            function.__kwdefaults__,
            vars(function),
        ]


@dataclass(frozen=True)
class Identity:
    digest: bytes
    held: list[Any] = field(compare=False)
    """What counts by its address, which must therefore stay taken."""
    names: frozenset[str] = field(compare=False)
    """Every name in the code that was reached."""
    packages: frozenset[str] = field(compare=False)
    """Those from which the objects that were reached come."""


def identity(roots: Iterable[Any], methods: Iterable[str], libraries: Collection[str]) -> Identity:
    """A fingerprint for code that is meant to be pure, as JAX's is, so it never doubts.

    The `libraries` keep no state of their own, and what cannot be read counts by its address.
    """
    walk = _TrustingWalk(methods, libraries)
    digest = walk.digest(list(roots))
    packages = frozenset(_module_of(x).partition(".")[0] for _, x in walk.seen.values())
    return Identity(digest, walk.held, frozenset(walk.names), packages)


def _module_of(x: Any) -> str:
    if isinstance(x, ModuleType):
        return x.__name__
    return (x if isinstance(x, type | FunctionType) else type(x)).__module__ or ""


class _TrustingWalk(_Walk):
    def __init__(self, names: Iterable[str], libraries: Collection[str]) -> None:
        super().__init__(names, ())
        self.libraries = libraries
        self.held: list[Any] = []

    def _references(self, x: Any) -> Iterable[Any]:
        code = isinstance(x, type | FunctionType | ModuleType)
        module = _module_of(x)
        if module.partition(".")[0] not in self.libraries:
            with Attempt():
                return super()._references(x)
        elif isinstance(x, FunctionType):
            closure = [cell.cell_contents for cell in x.__closure__ or () if _is_filled(cell)]
            return [*self._address(x.__code__), *closure, x.__defaults__, x.__kwdefaults__]
        elif code:
            return self._address(x)
        elif hasattr(type(x), "__array__") and isinstance(getattr(x, "dtype", None), np.dtype):
            return [np.asarray(x)] if hasattr(type(x), "devices") else self._address(x)
        elif attributes := getattr(x, "__dict__", None):
            # A jitted function is the one that it wraps, and Flax numbers its modules in `_id`.
            own = {name: value for name, value in attributes.items() if name != "_id"}
            if "__wrapped__" in own or not module.startswith("jax"):
                return [type(x), own.get("__wrapped__", own)]
        return self._address(x)

    def _address(self, x: Any) -> list[Any]:
        self.held.append(x)
        return [id(x)]


def _contents(x: Any) -> list[Any]:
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
        raise UnsupportedError("the step may draw from Python's random module. Draw in `init`")
    try:
        reduced = x.__reduce_ex__(4)
    except (TypeError, ValueError, AttributeError, RuntimeError, pickle.PickleError):
        reduced = None
    # A plain name says that pickle would not look inside either.
    by_name = isinstance(reduced, str) and not hasattr(x, "__wrapped__")
    if reduced is None or (by_name and not _is_stateless(type(x).__module__)):
        raise UnsupportedError(
            f"the step can reach a {type(x).__name__}, in which Python state could hide. "
            "Keep it outside the environment and the policy"
        )
    if not isinstance(reduced, str):
        reduced = [*reduced[1:3], *(list(items or ()) for items in reduced[3:5])]
    # A class may leave attributes out of its pickle, so they are read directly too.
    return [type(x), reduced, object.__getstate__(x)]


def _builtin(function: BuiltinFunctionType) -> list[Any]:
    owner = function.__self__
    if owner is not None and not isinstance(owner, ModuleType):
        return [function.__name__, owner]
    if not _is_stateless(function.__module__ or "builtins"):
        name = f"{function.__module__}.{function.__name__}"
        raise UnsupportedError(
            f"the step may call `{name}`, an extension in which state could hide. Use torch instead"
        )
    return [function.__name__]


@lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The names and texts in some code, and the modules that it imports."""
    names = [*code.co_names, *(x for x in code.co_consts if isinstance(x, str))]
    imported = [x.argval for x in dis.get_instructions(code) if x.opname == "IMPORT_NAME"]
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            more = _names_in(inner)
            names += more[0]
            imported += more[1]
    return tuple(names), tuple(imported)


def _is_stateless(module: str) -> bool:
    return module.partition(".")[0].lstrip("_") in _STATELESS or module.startswith(_OURS)


def _is_filled(cell: Any) -> bool:
    return bool(cell != CellType())  # It compares contents only if both have some.


def _checksum(x: Tensor) -> int:
    if x.is_meta:
        return 0
    values = x.detach().to_dense().resolve_conj().cpu().contiguous()
    return zlib.crc32(values.reshape(-1).view(torch.uint8).numpy().data)
