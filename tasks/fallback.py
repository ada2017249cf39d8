"""Trying a fast route on a user's code, which can fail in any way, before taking a slower one."""

from types import TracebackType
from typing import Self

import torch


class UnsupportedError(Exception):
    """This route cannot follow the code."""


class Attempt:
    """Ends its `with` block on an error, and keeps the reason. Lack of memory is not caught."""

    failure = ""

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        if not isinstance(error, Exception) or isinstance(
            error, torch.OutOfMemoryError | MemoryError
        ):
            return False
        line = str(error).strip().partition("\n")[0]
        self.failure = line if kind is UnsupportedError else f"{type(error).__name__}: {line}"
        return True
