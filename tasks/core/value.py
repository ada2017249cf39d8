"""A terminal value function, which stays fixed while the policy's parameters move."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from .torch_private import as_written
from .trees import Tree, tree_map

Value = Callable[[Tree], Tensor]


class Held(TorchFunctionMode):
    """Inside it, these weights keep their present values and have no derivative.

    The gradients hold a critic fixed, so the curvature must too if it shares the actor's trunk.
    """

    def __init__(self, weights: Iterable[Tensor], copy: bool = False) -> None:
        """`copy` lets the values outlast an update in place."""
        super().__init__()
        self.held = {id(p): p.detach().clone() if copy else p.detach() for p in weights}
        self._undo = ExitStack()

    def __enter__(self) -> Any:
        self._undo.enter_context(as_written())
        return super().__enter__()  # type: ignore[no-untyped-call]

    def __exit__(self, *error: Any) -> None:
        with self._undo:
            super().__exit__(*error)  # type: ignore[no-untyped-call]

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        args, kwargs = tree_map(self._in_place_of, (args, kwargs))
        return func(*args, **(kwargs or {}))

    def _in_place_of(self, x: Tensor) -> Tensor:
        return self.held.get(id(x), x)
