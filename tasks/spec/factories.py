"""The user's code that a setting names in a text. A workflow's workers import it themselves."""

import pkgutil
import runpy
from typing import Any


def resolved(choice: Any) -> Any:
    """What `file.py:name` or `module:name` refers to. Anything but a text is returned as it is."""
    if not isinstance(choice, str):
        return choice
    place, _, name = choice.rpartition(":")
    if not place.endswith(".py"):
        return pkgutil.resolve_name(choice)
    names = runpy.run_path(place)
    if name not in names:
        raise ValueError(f"{place} defines no {name!r}")
    return names[name]
