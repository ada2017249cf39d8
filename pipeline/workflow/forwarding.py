"""Whether an argument reaches a parameter of its name through a factory's `**kwargs`."""

import ast
import inspect
import textwrap
from collections.abc import Callable
from typing import Any

from .signatures import named_parameters

_MOST_CALLS = 8


def forwards(factory: Callable[..., Any], name: str) -> bool:
    """True only where the source shows it, as in `super().__init__(size, **kwargs)`.

    A factory that gives the argument itself would fail if it got a second one.
    """
    function, rest = _constructor(factory.__mro__) if inspect.isclass(factory) else (factory, ())
    for _ in range(_MOST_CALLS):
        if (call := _forwarding_call(function)) is None:
            return False
        callee, skipped = _callee(call.func, function, rest), 0
        if isinstance(callee, tuple):
            (function, rest), skipped = _constructor(callee), 1  # `self` is not in the call.
        elif callee is None:
            return False
        else:
            function = callee
        parameters = list(named_parameters(function) or ())
        taken = {*parameters[: skipped + len(call.args)], *(word.arg for word in call.keywords)}
        if name in taken or any(isinstance(argument, ast.Starred) for argument in call.args):
            return False
        if name in parameters:
            return True
    return False


def _constructor(classes: tuple[type, ...]) -> tuple[Any, tuple[type, ...]]:
    """The first `__init__` among them, and the classes that its `super()` searches."""
    for index, cls in enumerate(classes):
        if "__init__" in vars(cls):
            return vars(cls)["__init__"], classes[index + 1 :]
    return object.__init__, ()


def _forwarding_call(function: Any) -> ast.Call | None:
    """The call that gets the function's `**kwargs`, if nothing else touches them."""
    if not inspect.isfunction(function):
        return None
    try:
        definition = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except (OSError, SyntaxError):  # Its source is gone, or is not a whole statement.
        return None
    if not isinstance(definition, ast.FunctionDef) or definition.args.kwarg is None:
        return None
    nodes, variable = list(ast.walk(definition)), definition.args.kwarg.arg
    uses = [node for node in nodes if isinstance(node, ast.Name) and node.id == variable]
    calls = [
        node
        for node in nodes
        if isinstance(node, ast.Call)
        and any(word.arg is None and word.value in uses for word in node.keywords)
    ]
    return calls[0] if len(calls) == len(uses) == 1 else None


def _callee(node: ast.expr, function: Any, rest: tuple[type, ...]) -> Any:
    """A function, the classes in which to look for a constructor, or None."""
    match node:
        case ast.Attribute(value=ast.Call(func=ast.Name(id="super")), attr="__init__"):
            return rest
    first, *attributes = ast.unparse(node).split(".")
    found = inspect.unwrap(function).__globals__.get(first)
    for attribute in attributes:
        found = inspect.getattr_static(found, attribute, None)
    return found.__mro__ if inspect.isclass(found) else found if inspect.isfunction(found) else None
