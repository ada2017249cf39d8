"""Second-order forward differentiation of every torch operation inside `with Taylor():`.

A tensor carries a *jet*, its first and second derivative in the distance moved. One pass then gives
every trajectory's slope and curvature, with no graph and five matrix products a linear layer.
Nested `torch.func.jvp` does the same several times slower, since it multiplies by known zeros.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..core.torch_private import is_view, overload_name, writes_in_place
from ..spec.errors import UnsupportedError
from .decompositions import DECOMPOSITIONS
from .jet_rules import CONSTANT, RULES, Jet, jet_of, set_jet
from .modes import EagerMode
from .sources import located, users_line


class Taylor(EagerMode):
    """It refuses what it cannot follow exactly as autograd would, and never guesses."""

    def __init__(self) -> None:
        super().__init__()
        self.viewed = WeakIdKeyDictionary()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func.is_view:
            self.viewed[args[0]] = True
        if not _any_jet((*args, *kwargs.values())):
            return func(*args, **kwargs)
        if not torch.is_grad_enabled():
            raise _refusal(func, "runs without gradients. Use `detach` to stop a gradient")

        name = func.overloadpacket.__name__
        if writes_in_place(func):
            if args[0] in self.viewed or is_view(args[0]):
                raise _refusal(func, "writes into a view or its base. Use `cat` or `stack`")
            return _in_place(func, name, args, kwargs)
        output = func(*args, **kwargs)
        _follow(func, name, args, kwargs, output)
        return output


@contextmanager
def moving(tensors: Sequence[Tensor], jets: Sequence[Jet]) -> Iterator[None]:
    """Give leaves their jets for a while, with no autograd graph growing beside them."""
    required = [x.requires_grad for x in tensors]
    try:
        for x, jet in zip(tensors, jets, strict=True):
            set_jet(x.requires_grad_(False), jet)
        yield
    finally:
        for x, flag in zip(tensors, required, strict=True):
            vars(x).pop("_jet", None)
            x.requires_grad_(flag)


def _follow(func: Any, name: str, args: Any, kwargs: dict[str, Any], output: Any) -> None:
    outputs = output if isinstance(output, list | tuple) else (output,)
    first = outputs[0]
    if name in CONSTANT or not isinstance(first, Tensor):
        return
    if not first.is_floating_point() and not first.is_complex():
        return
    found = RULES[name](func, output, *args, **kwargs) if name in RULES else NotImplemented
    if found is NotImplemented and name in DECOMPOSITIONS:
        with Taylor():
            found = DECOMPOSITIONS[name](*args, **kwargs)
        if found is not NotImplemented:
            found = list(map(jet_of, found if isinstance(found, list) else [found]))
    if found is NotImplemented:
        raise _refusal(func, "has no rule for its second derivative")
    for x, jet in zip(outputs, found if isinstance(found, list) else [found], strict=False):
        set_jet(x, jet)


def _in_place(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Tensor:
    """Such as an in-place activation, on a tensor that no view shares."""
    target: Tensor = args[0]
    twin = getattr(getattr(torch.ops.aten, name.removesuffix("_"), None), overload_name(func), None)
    if twin is None or not name.endswith("_"):
        raise _refusal(func, "has no rule for its second derivative")
    # Jets are never written, so the rule can run before the write.
    result = twin(*args, **kwargs).to(target.dtype)
    _follow(twin, name.removesuffix("_"), args, kwargs, result)
    set_jet(target.copy_(result), jet_of(result))
    return target


def _refusal(func: Any, reason: str) -> UnsupportedError:
    return UnsupportedError(f"{located(func.overloadpacket, users_line(built_in=True))} {reason}")


def _any_jet(args: Sequence[Any]) -> bool:
    found = required = False
    for arg in args:
        if isinstance(arg, Tensor):
            found = found or hasattr(arg, "_jet")
            required = required or arg.requires_grad
        elif isinstance(arg, list | tuple) and arg and not isinstance(arg[0], int):
            found = _any_jet(arg) or found
    if found and required:
        # A backward pass inside the simulator would read saved tensors, which have no jets.
        raise UnsupportedError("the simulator records a graph of its own")
    return found
