"""The coarsest floating-point type in which a computation really ran."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..core.precision import coarsest
from ..core.torch_private import writes_in_place
from .jet_rules import CONSTANT
from .modes import EagerMode

# Each has a kink where its value is 0, which a later square can smooth unbeknown to autograd.
_MAGNITUDES = frozenset({"abs", "norm", "linalg_vector_norm", "hypot", "std", "dist"})


class PrecisionWatch(EagerMode):
    """Notes the type of every value computed from `sources`, however it came to have that type.

    Constants do not count, since their rounding is the same wherever the sources are. Values are
    followed by their memory, which covers views and writes in place.
    """

    def __init__(self, sources: Iterable[Tensor]) -> None:
        super().__init__()
        tensors = list(floats_in(sources))
        self.dtypes = {x.dtype for x in tensors}
        self._moving = set(map(_address, tensors))
        torch.clear_autocast_cache()  # A cast that was made earlier would go unseen.

    @property
    def dtype(self) -> torch.dtype:
        return coarsest(*self.dtypes)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        output = func(*args, **(kwargs or {}))
        if func.is_view:
            return output
        name = func.overloadpacket.__name__
        moves = name not in CONSTANT and not self._moving.isdisjoint(map(_address, floats_in(args)))
        for x in floats_in((output,)):
            if moves:
                self._moving.add(_address(x))
                self.note(name, x)
            elif not writes_in_place(func):  # It may reuse the memory of a value that is gone.
                self._moving.discard(_address(x))
        return output

    def note(self, operation: str, value: Tensor) -> None:
        self.dtypes.add(value.dtype)


class KinkWatch(PrecisionWatch):
    """Also notes whether a norm or an absolute value was exactly 0."""

    on_kink = False

    def note(self, operation: str, value: Tensor) -> None:
        super().note(operation, value)
        if operation in _MAGNITUDES and not value.all():
            self.on_kink = True


def floats_in(values: Iterable[Any]) -> Iterator[Tensor]:
    for x in values:
        if isinstance(x, Tensor):
            if x.dtype.is_floating_point or x.dtype.is_complex:
                yield x
        elif isinstance(x, list | tuple):
            yield from floats_in(x)


def _address(x: Tensor) -> int:
    # A sparse tensor or a wrapper has no memory of its own.
    plain = x.layout is torch.strided and type(x) in (Tensor, torch.nn.Parameter)
    return id(x.untyped_storage()) if plain else id(x)
