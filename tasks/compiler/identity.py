"""What tells one piece of pure code, such as JAX's, from another, with all that it closes over."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from .fingerprint import Walk, closure_of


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


class _TrustingWalk(Walk):
    def __init__(self, names: Iterable[str], libraries: Collection[str]) -> None:
        super().__init__(names, ())
        self.libraries = libraries
        self.held: list[Any] = []

    def _references(self, x: Any) -> list[Any]:
        code = isinstance(x, type | FunctionType | ModuleType)
        module = _module_of(x)
        if module.partition(".")[0] not in self.libraries:
            return super()._references(x)
        if isinstance(x, FunctionType):
            return [*self._address(x.__code__), closure_of(x), x.__defaults__, x.__kwdefaults__]
        if code:
            return self._address(x)
        if hasattr(type(x), "__array__") and isinstance(getattr(x, "dtype", None), np.dtype):
            return [np.asarray(x)] if hasattr(type(x), "devices") else self._address(x)
        if attributes := getattr(x, "__dict__", None):
            # A jitted function is the one that it wraps, and Flax numbers its modules in `_id`.
            own = {name: value for name, value in attributes.items() if name != "_id"}
            if "__wrapped__" in own or not module.startswith("jax"):
                return [type(x), own.get("__wrapped__", own)]
        return self._address(x)

    def _doubt(self, x: Any, problem: str, advice: str) -> list[Any]:
        return self._address(x)

    def _address(self, x: Any) -> list[Any]:
        self.held.append(x)
        return [id(x)]
