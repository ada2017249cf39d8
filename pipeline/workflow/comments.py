"""Tells a change of Python code from a change of its comments, blank lines or line ends."""

import ast
import hashlib
import re
import warnings
from collections.abc import Iterator
from itertools import chain, combinations, islice

# The search for an earlier version of a file gives up after this much work, about a second.
_MOST_TRIES, _MOST_BYTES = 100_000, 2**28
# A line with only a comment or blanks, or a comment at the end of a line.
_REMOVABLE = re.compile(rb"^[ \t]*(?:#.*)?\n|[ \t]*#.*", re.MULTILINE)


def syntax_digest(content: bytes) -> str | None:
    """The hash of the syntax tree, or None if the file is not Python."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return hashlib.sha256(ast.dump(ast.parse(content)).encode()).hexdigest()
    except (SyntaxError, ValueError, RecursionError):
        return None


def only_gained_comments(content: bytes, earlier_digest: str) -> bool:
    """For a store that knows only the hash of a file's earlier bytes.

    They are sought by changing the line ends, and by taking out up to three runs of comments and
    blank lines. A comment that was reworded or deleted cannot be guessed.
    """
    tries = min(_MOST_TRIES, _MOST_BYTES // max(len(content), 1))
    for guess in islice(_without_comments(content), tries):
        if hashlib.sha256(guess).hexdigest() == earlier_digest:
            # What looked like a comment may have been part of a string.
            return syntax_digest(guess) == (syntax_digest(content) or "")
    return False


def _without_comments(content: bytes) -> Iterator[bytes]:
    text = re.sub(rb"\r\n?", b"\n", content.removeprefix(b"\xef\xbb\xbf"))
    spans = [match.span() for match in _REMOVABLE.finditer(text)]
    runs: list[tuple[int, int]] = []
    starts: list[int] = []
    for index, (start, end) in enumerate(spans):
        starts = [*starts, start] if index and spans[index - 1][1] == start else [start]
        runs += [(first, end) for first in starts]
    for removed in chain.from_iterable(combinations(runs, count) for count in range(4)):
        edges = [0, *chain.from_iterable(removed), len(text)]
        guess = b"".join(text[a:b] for a, b in zip(edges[::2], edges[1::2], strict=True))
        for ending in (guess, guess[:-1] if guess.endswith(b"\n") else guess + b"\n"):
            yield from (ending, ending.replace(b"\n", b"\r\n"))
