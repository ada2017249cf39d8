"""How a torch mode also sees the operations inside a JAX function."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from .jax import WatchedOperation


class JaxWatch:
    """A base class to put before that of the mode. It also covers the backward passes of the calls
    that were made inside it."""

    widens = False
    """Whether JAX functions compute in 64 bits, whatever types they name."""

    @property
    def step(self) -> int:
        return 0

    def follows(self, arguments: Sequence[Tensor], results: Sequence[Tensor]) -> bool:
        """Whether this call should run again, one operation at a time, which is slow."""
        return False

    def see(self, operation: WatchedOperation) -> list[Any] | None:
        """Other outputs for it, or None."""
        return None

    def __enter__(self) -> Any:
        self._in_jax = ExitStack()
        if sys.modules.get("jax") is not None:
            from .jax.bridge import INSTEAD
            from .jax.watched import Watched

            token = INSTEAD.set(lambda plain: Watched(plain, self, self.step, False))
            self._in_jax.callback(INSTEAD.reset, token)
        return super().__enter__()  # type: ignore[misc]

    def __exit__(self, *error: Any) -> None:
        self._in_jax.close()
        super().__exit__(*error)  # type: ignore[misc]
