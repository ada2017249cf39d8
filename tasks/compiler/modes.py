"""The base of every mode that watches ATen's operations."""

from contextlib import ExitStack
from typing import Any

from ..core.torch_private import DispatchMode, without_dynamo


class EagerMode(DispatchMode):
    """A mode that Dynamo leaves alone."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._undo = ExitStack()

    def __enter__(self) -> Any:
        self._undo.enter_context(without_dynamo())
        return super().__enter__()  # type: ignore[no-untyped-call]

    def __exit__(self, *error: Any) -> None:
        with self._undo:
            super().__exit__(*error)  # type: ignore[no-untyped-call]
