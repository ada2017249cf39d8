"""How a backend or a fast route declines, so that a slower one takes over."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import TracebackType
from typing import Self

import torch

from ..spec.errors import FailedError, UnsupportedError


class Attempt:
    """Ends its `with` block if a route declines, and keeps the reason. Other errors go on."""

    failure = ""
    unexpected = False

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        if isinstance(error, UnsupportedError):
            self.failure, self.unexpected = str(error), isinstance(error, FailedError)
        return isinstance(error, UnsupportedError)


@contextmanager
def refusals_as(kind: type[UnsupportedError], *others: type[Exception]) -> Iterator[None]:
    """torch refuses an operation under a transform with a plain `RuntimeError`."""
    refusals: tuple[type[Exception], ...] = (RuntimeError, *others)
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except refusals as error:
        line = str(error).strip().partition("\n")[0]
        raise kind(f"{type(error).__name__}: {line}") from error
