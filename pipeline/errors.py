"""The errors that a user can fix, which the command line prints without a traceback."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from ..tasks.spec.errors import did_you_mean


class InputError(ValueError):
    """A workflow, a store or a cluster is not what it must be. Exit status 2."""


class RunError(RuntimeError):
    """A run had to stop, for example on a full disk. Finished cells are kept. Exit status 1."""


class CellError(Exception):
    """One cell failed, and the others go on. Its text is the cause, then any traceback."""


@contextmanager
def located(place: str) -> Iterator[None]:
    """Put the file or key at fault in front of each line of an `InputError`."""
    try:
        yield
    except InputError as error:
        lines = str(error).splitlines()
        raise InputError("\n".join(f"{place}: {line}" for line in lines)) from None


def plain(text: str) -> str:
    """Text from a workflow or a simulator, with nothing left that could steer a terminal."""
    return "".join(c if c.isprintable() else " " if c.isspace() else "\ufffd" for c in text)


def plain_lines(text: str) -> str:
    return "\n".join(map(plain, text.split("\n")))


def suggestion(word: str, choices: Iterable[str]) -> str:
    """The end of a message about a wrong name: the nearest choice, or else all of them."""
    known = list(choices)
    otherwise = f"use one of: {', '.join(known)}" if known else "remove it"
    return did_you_mean(word, known, otherwise).removeprefix("; ")
