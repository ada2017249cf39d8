"""Checks each factory's arguments against its signature, to find typos before a cluster starts."""

import ast
import inspect
import os
import re
import sys
import textwrap
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Literal, get_args, get_origin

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
_NUMBER = re.compile(r"\s*[-+]?[\d.]+([eE][-+]?\d+)?\s*")
_PASSED_FIRST = {"checkpoint.loader": 2, "train.optimizer": 1, "backend": 1}


def named_parameters(factory: Callable[..., Any]) -> dict[str, inspect.Parameter] | None:
    """None for a callable whose signature Python cannot tell."""
    try:
        return dict(inspect.signature(factory).parameters)
    except (TypeError, ValueError):
        return None


def forwards(factory: Any, name: str, bases: tuple[type, ...] = (), depth: int = 8) -> bool:
    """Whether the source shows that `name` reaches a parameter through the factory's `**kwargs`.

    It must show it, since a factory that gives the argument itself would fail on a second one.
    `bases` are the classes that `super()` searches.
    """
    function, bases = _function_of(factory, bases)
    if not depth or (call := _forwarding_call(function)) is None:
        return False
    first, *attributes = ast.unparse(call.func).split(".")
    callee = inspect.unwrap(function).__globals__.get(first)
    for attribute in attributes:
        callee = inspect.getattr_static(callee, attribute, None)
    is_super = first.startswith("super(") and attributes == ["__init__"]
    without_self = is_super or inspect.isclass(callee)
    if callee is None and not is_super:
        return False
    callee, bases = _function_of(None if is_super else callee, bases)
    parameters = list(named_parameters(callee) or ())
    taken = {*parameters[: without_self + len(call.args)], *(word.arg for word in call.keywords)}
    if name in taken or any(isinstance(argument, ast.Starred) for argument in call.args):
        return False
    return name in parameters or forwards(callee, name, bases, depth - 1)


def _function_of(factory: Any, bases: tuple[type, ...]) -> tuple[Any, tuple[type, ...]]:
    """For a class, or for None, the first `__init__` and the bases that come after it."""
    if factory is not None and not inspect.isclass(factory):
        return factory, bases
    owners = [cls for cls in getattr(factory, "__mro__", bases) if "__init__" in vars(cls)]
    return (vars(owners[0])["__init__"], tuple(owners[1:])) if owners else (None, ())


def _forwarding_call(function: Any) -> ast.Call | None:
    """The call that gets the function's `**kwargs`, if nothing else touches them."""
    try:
        variable = inspect.getfullargspec(inspect.unwrap(function)).varkw
        nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function)))))
    except (TypeError, OSError, SyntaxError):  # It has no source, or not as a whole statement.
        return None
    uses = [node for node in nodes if isinstance(node, ast.Name) and node.id == variable]
    calls = [
        node
        for node in nodes
        if isinstance(node, ast.Call) and any(not w.arg and w.value in uses for w in node.keywords)
    ]
    return calls[0] if len(calls) == len(uses) == 1 else None


def check_factories(cell: Cell, folder: Folder, remote: bool) -> None:
    """With `remote` workers, a factory may need packages that only they have."""
    imports.install(cell.needs)
    for role, factory in cell.factories.items():
        module = factory.target.rpartition(":")[0]  # An optimizer's plain name has none.
        with located(role):
            try:
                found = imports.find(factory.target)
            except InputError:
                raise
            except (Exception, SystemExit) as error:
                if remote:
                    continue
                raise InputError(f"importing {module or factory.target} raised {error!r}") from None
        _check_arguments(role, found, factory.arguments)
        if not module or module.startswith("gradsweep."):
            _check_choices(role, found, factory.arguments)
        elif module not in cell.needs.sources:
            # A compiled module has no Python file to find, but a change to it must show too.
            path = getattr(sys.modules[module], "__file__", None)
            if path and os.path.isfile(path):
                folder.hashes.setdefault(module, file_digest(path))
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
        if numeric and isinstance(given.get(key), str) and _NUMBER.fullmatch(given[key]):
            raise InputError(f"{role}.{key}: {given[key]!r} is text; write it without quotes")
        if parameter.default is parameter.empty and key not in (*given, *OFFERED.get(role, ())):
            raise InputError(f"{role}.{key}: {title} needs this argument; add it")


def _check_choices(role: str, factory: Callable[..., Any], given: Mapping[str, Any]) -> None:
    for key, parameter in (named_parameters(factory) or {}).items():
        is_choice = get_origin(parameter.annotation) is Literal and key in given
        if is_choice and given[key] not in (choices := get_args(parameter.annotation)):
            hint = suggestion(str(given[key]), map(str, choices))
            raise InputError(f"{role}.{key}: {given[key]!r} is not known; {hint}")
