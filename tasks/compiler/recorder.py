"""Record the ATen operations that a function runs."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..core.torch_private import UNSAFE_VIEW, version
from ..spec.errors import UnsupportedError
from .jets import EagerMode
from .program import Operation, Program, Slot, TensorType

aten = torch.ops.aten

_ARITHMETIC = ("add", "sub", "rsub", "mul", "div", "remainder", "add_", "sub_", "mul_", "div_")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne", "clamp", "clamp_min", "clamp_max")
# Where the value sits among each factory's arguments.
_FILLS = {"scalar_tensor": 0, "full": 1, "full_like": 1, "new_full": 2}
_VIEWS = {aten.view.default, UNSAFE_VIEW.default}
_ESCAPES = ("numpy", "tolist", "__array__", "__dlpack__", "data_ptr", "register_hook", "grad")


def record(
    function: Callable[[], Sequence[Tensor | None]], inputs: Sequence[Tensor], *, user_code: bool
) -> tuple[Program, list[Tensor]]:
    """Run `function`, which reads `inputs`. Any other tensor that it reads becomes a constant.

    In `user_code`, plain numbers become constants too.
    """
    tracer = _Tracer(inputs, user_code)
    versions = [version(x) for x in inputs]
    with _NoEscapes() if user_code else nullcontext(), tracer:
        outputs = function()
    slots = tuple(None if x is None else tracer.slot(x) for x in outputs)
    if [version(x) for x in (*inputs, *tracer.constants)] != versions + tracer.versions:
        raise UnsupportedError("it writes into its state or into a tensor that it keeps")
    arguments = tuple(tracer.arguments)
    return Program(arguments, tuple(tracer.steps), slots, tracer.layouts), tracer.constants


class _Tracer(EagerMode):
    def __init__(self, inputs: Sequence[Tensor], user_code: bool) -> None:
        super().__init__()
        self.user_code = user_code
        # Holding each tensor keeps its id from being reused.
        self.held: list[Tensor] = []
        self.slots: dict[int, Slot] = {}
        self.layouts: dict[Slot, TensorType] = {}
        self.arguments = [self._name(x, f"in{k}") for k, x in enumerate(inputs)]
        self.constants: list[Tensor] = []
        self.versions: list[int] = []
        self.steps: list[Operation] = []

    def slot(self, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return [self.slot(part) for part in x] if isinstance(x, (list, tuple)) else x
        if id(x) not in self.slots:
            self.constants.append(x)
            self.versions.append(version(x))
            self.arguments.append(self._name(x, f"constant{len(self.constants)}"))
        return self.slots[id(x)]

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if self.user_code:
            _require_replayable(func, args)
            func, args, kwargs = self._lift(func, args, kwargs)
        return self._run(func, args, kwargs)

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        arguments = self.slot(args), {key: self.slot(value) for key, value in kwargs.items()}
        output = func(*args, **kwargs)
        # A replay may meet other strides, which a view would refuse.
        func = aten.reshape.default if func in _VIEWS else func
        self.steps.append(Operation(func, *arguments, self._results(output)))
        return output

    def _results(self, output: Any) -> Any:
        if isinstance(output, list | tuple):
            return [None if x is None else self._results(x) for x in output]
        if not isinstance(output, Tensor):
            raise UnsupportedError("it reads a tensor's value in Python")
        return self._name(output, f"result{len(self.held) - len(self.arguments)}")

    def _name(self, x: Tensor, name: str) -> Slot:
        self.held.append(x)
        slot = self.slots[id(x)] = Slot(name)
        self.layouts[slot] = TensorType(x.shape, x.dtype, x.device)
        return slot

    def _lift(
        self, func: Any, args: Any, kwargs: dict[str, Any]
    ) -> tuple[Any, Any, dict[str, Any]]:
        """The same operation, with tensors in place of its numbers."""
        name = func.overloadpacket.__name__
        # An extension may fill it through its address, which no recording sees.
        if "empty" in name and func(*args, **kwargs).numel():
            raise UnsupportedError(f"it starts from memory that is not initialised ({func})")
        if name == "lift_fresh":
            return aten.clone.default, args, {}
        if name in _FILLS:
            filled = func(*args, **kwargs)
            value = filled.new_full((), args[_FILLS[name]])
            return (
                aten.clone.default,
                [self._run(aten.expand.default, [value, filled.shape], {})],
                {},
            )
        floats = args and isinstance(args[0], Tensor) and args[0].is_floating_point()
        if floats and name in _ARITHMETIC + _COMPARISONS and "rounding_mode" not in kwargs:
            operands = 3 if name == "clamp" else 2
            lifted = [
                args[0].new_full((), x) if type(x) in (int, float) else x for x in args[:operands]
            ]
            if len(args) <= operands and "out" not in kwargs:
                return func.overloadpacket.Tensor, lifted, kwargs
        return func, args, kwargs


@cache
def _skip_reason(func: Any) -> str:
    if torch.Tag.nondeterministic_seeded in func.tags:
        return f"it draws random numbers ({func})"
    if torch.Tag.dynamic_output_shape in func.tags and func is not aten.index.Tensor:
        return f"a shape depends on a tensor's values ({func})"
    if "as_strided" in func.__name__:
        return "it depends on how a tensor lies in memory"
    return ""


def _require_replayable(func: Any, args: Any) -> None:
    if skip_reason := _skip_reason(func):
        raise UnsupportedError(skip_reason)
    if func is aten.index.Tensor and any(x is not None and x.dtype == torch.bool for x in args[1]):
        raise UnsupportedError("a shape depends on a tensor's values (a mask as an index)")
    if not torch.is_grad_enabled():
        raise UnsupportedError("it runs operations without gradients, or a hand-written backward")


class _NoEscapes(TorchFunctionMode):
    """Refuses the calls that matter to a result but never reach the dispatcher."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name in _ESCAPES:
            raise UnsupportedError(f"it calls {name}")
        return func(*args, **(kwargs or {}))
