"""Notice Python state that a step changes, such as a counter, a log or a random generator."""

import gc
import random
import sys
from collections import deque
from collections.abc import Callable
from itertools import count, islice
from types import FrameType, ModuleType
from typing import Any

import torch

from ..rollouts.randomness import array_state, global_state

# How far to look into an object.
DEEPEST, WIDEST = 3, 8
_TRUSTED = ("torch", "numpy", __name__.partition(".")[0])


class Watch:
    """Over some objects, and over the globals and closures of all the code that `follow` runs."""

    def __init__(self, device: torch.device, *owners: Any) -> None:
        self.device, self.owners = device, owners
        self.frames: list[FrameType] = []
        self.drew = False
        """From Python's `random`. Its state would not tell, since other threads draw from it."""
        # A profiler written in C could not be put back.
        self.blind = sys.getprofile() is not None

    def close(self) -> None:
        """A frame holds its callers, and so all of an analysis would wait for the collector."""
        self.frames.clear()

    def follow(self, function: Callable[[], Any]) -> None:
        if self.blind:
            function()
            return
        collects = gc.isenabled()
        gc.disable()  # Its callbacks would pass for the step's own code.
        sys.setprofile(self._note)
        try:
            function()
        finally:
            sys.setprofile(None)
            if collects:
                gc.enable()

    def _note(self, frame: FrameType, event: str, called: Any) -> None:
        if event == "c_call":
            self.drew |= isinstance(getattr(called, "__self__", None), random.Random)
        elif event == "call" and not _is_trusted(frame.f_globals):
            self.frames.append(frame)

    def marks(self) -> list[Any]:
        """Equal between two calls if nothing that is watched changed in between."""
        seen = list(self.owners)
        for frame in self.frames:
            names = frame.f_code.co_names
            seen += (found := list(map(frame.f_globals.get, names)))
            seen += (vars(x).get(name) for x in found if _is_users_module(x) for name in names)
            seen += map(frame.f_locals.get, (*frame.f_code.co_freevars, "self"))
            seen.append(type(frame.f_locals.get("self")))
        generators = (global_state if self.blind else array_state)(self.device)
        return [generators, *map(_mark, {id(x): x for x in seen}.values())]


def _is_trusted(module: dict[str, Any]) -> bool:
    return module.get("__name__", "").partition(".")[0] in _TRUSTED


def _is_users_module(x: Any) -> bool:
    return isinstance(x, ModuleType) and not _is_trusted(vars(x))


def _mark(x: Any, depth: int = DEEPEST) -> Any:
    if isinstance(x, bool | int | float | str | count):
        return repr(x)
    if isinstance(x, dict | list | set | deque):
        items = x.values() if isinstance(x, dict) else x
        return len(x), [_mark(item, depth - 1) for item in islice(items, WIDEST if depth else 0)]
    if depth and hasattr(x, "__dict__") and not isinstance(x, ModuleType):
        return id(x), [_mark(item, depth - 1) for item in vars(x).values()]
    return id(x)
