"""Operations at which code can jump, such as comparisons."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.torch_private import TO_COPY


def _lead(x: Tensor, dim: int | None = None, *_: Any) -> Tensor | None:
    """The differences between an entry and each other one, which change sign where ranks do."""
    if dim is None or x.shape[dim] > 16:
        return None
    first, second = torch.triu_indices(x.shape[dim], x.shape[dim], 1, device=x.device)
    return x.index_select(dim, first) - x.index_select(dim, second)


# From an operation's arguments to a level. These switch where it is 0,
_AT_ZERO: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("lt", "le", "gt", "ge"), lambda a, b: a - b),
    **dict.fromkeys(("sign", "sgn", "signbit", "heaviside"), lambda x, *_: x),
    **dict.fromkeys(("argmax", "argmin"), _lead),
    "copysign": lambda _, x: x,
    "threshold": lambda x, threshold, _: x - threshold,
    "atan2": lambda y, x: y / x.neg().where(x < 0, torch.nan),
}
# and these at every whole number.
_AT_INTEGERS: dict[str, Callable[..., Any]] = {
    **{name: lambda x: x for name in ("floor", "ceil", "trunc", "frac")},
    **{name: lambda a, b: a / b for name in ("remainder", "fmod", "floor_divide")},
    "round": lambda x: x + 0.5,
}
SWITCHES = frozenset({*_AT_ZERO, *_AT_INTEGERS, "rem"})
"""Their names, with JAX's for `fmod`."""
WRAPPING = ("remainder", "fmod", "atan2")
"""These wrap an angle, so a state can jump while all that is made from it does not."""


class Switch(NamedTuple):
    """One call of such an operation."""

    operation: str
    level: Tensor
    """The outcome changes where this passes 0, or any whole number if `periodic`."""
    periodic: bool

    @property
    def outcome(self) -> Tensor:
        return self.level.floor() if self.periodic else (self.level > 0).to(self.level.dtype)

    @property
    def boundary(self) -> Tensor:
        """The nearest level at which the outcome changes."""
        return self.level.detach().round() if self.periodic else torch.zeros_like(self.level)


def can_switch(func: Any, kwargs: Mapping[str, Any]) -> bool:
    return _name(func, kwargs) in SWITCHES


def switch_of(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Switch | None:
    """None unless this ATen operation can jump in a floating-point argument."""
    if not can_switch(func, kwargs):
        return None
    if not any(isinstance(x, Tensor) and x.is_floating_point() for x in args):
        return None
    if kwargs.get("decimals"):
        args = [args[0] * 10.0 ** kwargs["decimals"]]
    return named_switch(_name(func, kwargs), *args)


def named_switch(name: str, *args: Any) -> Switch | None:
    level = (_AT_ZERO.get(name) or _AT_INTEGERS[name])(*args)
    return Switch(name, level.clone(), name in _AT_INTEGERS) if isinstance(level, Tensor) else None


def _name(func: Any, kwargs: Mapping[str, Any]) -> str:
    if kwargs.get("rounding_mode"):
        return "floor_divide"
    if func.overloadpacket is TO_COPY and kwargs.get("dtype") in (torch.int32, torch.int64):
        return "trunc"
    return str(func.overloadpacket.__name__).removesuffix("_")
