"""What the commands that write a file beside a store have in common."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import InputError


@contextmanager
def writing(path: Path, store: str) -> Iterator[None]:
    """Make room for a file, and say afterwards that it was written or why it was not."""
    if path.resolve().is_relative_to(Path(store).resolve()):
        raise InputError(f"{path} lies inside the store, which holds only results; name another")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from error
    print(f"Wrote {path}")
