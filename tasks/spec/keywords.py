"""The settings in the docstring of every entry point, so that `help` shows them."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from .settings import Settings

Function = TypeVar("Function", bound=Callable[..., Any])


def shows_settings(function: Function) -> Function:
    lines = [inspect.cleandoc(function.__doc__ or ""), "", "Settings:"]
    for name, field in Settings.model_fields.items():
        lines.append(f"    {name}={field.default!r}: {field.description}.")
    function.__doc__ = "\n".join(lines)
    return function
