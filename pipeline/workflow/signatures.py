"""Checks each factory's arguments against its signature, to find typos before a cluster starts."""

import inspect
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from ..errors import InputError, located, suggestion
from . import imports
from .files import Folder, file_digest
from .grid import Cell
from .text import plain_data

# What gradsweep passes, if the signature names it and the workflow does not give it.
_FOR_ANY = ("num_envs", "horizon", "device", "dtype")
_SIZES = ("observation_size", "action_size")
OFFERED = {"env": _FOR_ANY, "policy": _FOR_ANY + _SIZES, "value": _FOR_ANY + _SIZES}
_NUMBERS = (int, float, "int", "float")
_PASSED_FIRST = {"checkpoint.loader": 2, "train.optimizer": 1, "backend": 1}


def named_parameters(factory: Callable[..., Any]) -> dict[str, inspect.Parameter] | None:
    """None for a callable whose signature Python cannot tell."""
    try:
        return dict(inspect.signature(factory).parameters)
    except (TypeError, ValueError):
        return None


def is_number_as_text(value: Any) -> bool:
    return isinstance(value, str) and bool(re.fullmatch(r"\s*[-+]?[\d.]+([eE][-+]?\d+)?\s*", value))


def check_factories(cell: Cell, folder: Folder, remote: bool) -> None:
    """With `remote` workers, a factory may need packages that only they have."""
    imports.install(cell.needs)
    for role, factory in cell.factories.items():
        with located(role):
            try:
                found = imports.find(factory.target)
            except InputError:
                raise
            except (Exception, SystemExit) as error:
                if remote:
                    continue
                module = factory.target.partition(":")[0]
                raise InputError(f"importing {module} raised {error!r}") from None
        _check_arguments(role, found, factory.arguments)
        _hash_installed(factory.target, cell, folder)
        for name, parameter in (named_parameters(found) or {}).items():
            with suppress(InputError):  # No default, or one that is not plain data.
                if name not in OFFERED.get(role, ()):
                    folder.argument_defaults[f"{role}.{name}"] = plain_data(parameter.default)


def _check_arguments(role: str, factory: Callable[..., Any], given: Mapping[str, Any]) -> None:
    parameters = named_parameters(factory)
    if parameters is None:
        return
    rest = list(parameters.values())[_PASSED_FIRST.get(role, 0) :]
    named = {p.name: p for p in rest if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    title = getattr(factory, "__name__", "the factory")
    if not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        for key in given:
            if key not in named:
                raise InputError(
                    f"{role}.{key}: {title} has no such argument; {suggestion(key, named)}"
                )
    for key, parameter in named.items():
        numeric = type(parameter.default) in (int, float) or parameter.annotation in _NUMBERS
        if numeric and is_number_as_text(given.get(key)):
            raise InputError(f"{role}.{key}: {given[key]!r} is text; write it without quotes")
        if parameter.default is parameter.empty and key not in (*given, *OFFERED.get(role, ())):
            raise InputError(f"{role}.{key}: {title} needs this argument; add it")


def _hash_installed(target: str, cell: Cell, folder: Folder) -> None:
    """A compiled module has no Python file to find, but a change to it must show too."""
    module = target.partition(":")[0]
    ours = ":" not in target or module.startswith("gradsweep.")
    if not ours and module not in cell.needs.sources and (path := imports.location(module)):
        folder.hashes.setdefault(module, file_digest(path))
