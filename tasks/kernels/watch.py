"""Notice Python state that a step changes, such as a counter, a delay line or a log."""

import sys
from collections import deque
from collections.abc import Callable
from itertools import count, islice
from types import FrameType, ModuleType
from typing import Any

# How far to look into an object.
DEEPEST, WIDEST = 3, 8
_TRUSTED = ("torch", "numpy", __name__.partition(".")[0])


class Watch:
    """Over some objects, and over the globals and closures of all the code that `follow` runs."""

    def __init__(self, *owners: Any) -> None:
        self.owners = owners
        self.frames: list[FrameType] = []

    def follow(self, function: Callable[[], Any]) -> None:
        def note(frame: FrameType, event: str, _: Any) -> None:
            package = frame.f_globals.get("__name__", "").partition(".")[0]
            if event == "call" and package not in _TRUSTED:
                self.frames.append(frame)

        # A profiler written in C could not be put back.
        if sys.getprofile() is not None:
            function()
            return
        sys.setprofile(note)
        try:
            function()
        finally:
            sys.setprofile(None)

    def marks(self) -> list[Any]:
        """Equal between two calls if nothing that is watched changed in between."""
        seen = list(self.owners)
        for frame in self.frames:
            seen += map(frame.f_globals.get, frame.f_code.co_names)
            seen += map(frame.f_locals.get, (*frame.f_code.co_freevars, "self"))
        return [_mark(x) for x in {id(x): x for x in seen}.values()]


def _mark(x: Any, depth: int = DEEPEST) -> Any:
    if isinstance(x, bool | int | float | str | count):
        return repr(x)
    if isinstance(x, dict | list | set | deque):
        items = x.values() if isinstance(x, dict) else x
        return len(x), [_mark(item, depth - 1) for item in islice(items, WIDEST if depth else 0)]
    if depth and hasattr(x, "__dict__") and not isinstance(x, ModuleType):
        return id(x), [_mark(item, depth - 1) for item in vars(x).values()]
    return id(x)
