"""Record the ATen operations that a function runs."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode, resolve_name

from ..core.torch_private import UNSAFE_VIEW, version, writes_in_place
from ..spec.errors import UnsupportedError
from .modes import EagerMode
from .program import CHECK, Operation, Program, Slot, TensorType, aten
from .sources import located, users_line

_TAKE_NUMBERS = {
    *("add", "sub", "rsub", "mul", "div", "remainder", "add_", "sub_", "mul_", "div_"),
    *("lt", "le", "gt", "ge", "eq", "ne", "clamp", "clamp_min", "clamp_max"),
}
# Where the value sits among each factory's arguments.
_FILLS = {"scalar_tensor": 0, "full": 1, "full_like": 1, "new_full": 2}
_VIEWS = {aten.view.default, UNSAFE_VIEW.default}
_INDEX, _NESTS = aten.index.Tensor, (list, tuple)
# A long step has many tensors but few types, and the garbage collector would visit each copy.
_type = lru_cache(maxsize=4096)(TensorType)

# Why a call cannot be recorded, and what to change.
_BY_VALUE = "gives a shape that depends on values. Keep every entry, and mask with `torch.where`"
_IN_PYTHON = "reads a tensor's value in Python. Keep it a tensor, and branch with `torch.where`"
_LEAVES = "takes a tensor out of torch. Compute with torch operations instead"
_NO_GRAD = "runs without gradients, or in a hand-written backward. Use `detach` to stop a gradient"
_RANDOM = "draws random numbers. Draw them in `init`, and keep them in the state"
_UNINITIALISED = "starts from memory that is not initialised. Start from zeros"
_STRIDED = "depends on how a tensor lies in memory. Use slices or `unfold`"
_WRITES = "writes into the state, or into a tensor that outlives the step. Write into a `clone`"
_ESCAPES = {
    **dict.fromkeys(("numpy", "tolist", "__array__", "__dlpack__", "data_ptr"), _LEAVES),
    "data.__set__": "changes a tensor outside torch's sight. Use `x + (new - x).detach()`",
    "register_hook": "changes the backward pass. Remove the hook",
    "grad": "calls grad inside the step. Write the derivative out",
}
"""The calls that matter to a result but never reach the dispatcher."""


def record(
    function: Callable[[], Sequence[Tensor | None]], inputs: Sequence[Tensor], *, user_code: bool
) -> tuple[Program, list[Tensor]]:
    """Run `function`, which reads `inputs`. Any other tensor that it reads becomes a constant.

    In `user_code`, plain numbers become constants too.
    """
    tracer = Tracer(inputs, user_code)
    with _Calls(tracer) if user_code else nullcontext(), tracer:
        outputs = function()
    slots = tuple(None if x is None else tracer.slot(x) for x in outputs)
    if user_code and [version(x) for x in (*inputs, *tracer.constants)] != tracer.versions:
        raise UnsupportedError(f"{tracer.writer or 'the step'} {_WRITES}")
    arguments = tuple(tracer.arguments)
    return Program(arguments, tuple(tracer.steps), slots, tracer.layouts), tracer.constants


class Tracer(EagerMode):
    def __init__(self, inputs: Sequence[Tensor], user_code: bool) -> None:
        super().__init__()
        self.user_code = user_code
        # Holding each tensor keeps its id from being reused.
        self.held: list[Tensor] = []
        self.slots: dict[int, Slot] = {}
        self.layouts: dict[Slot, TensorType] = {}
        self.arguments = [self._name(x, f"in{k}") for k, x in enumerate(inputs)]
        self.constants: list[Tensor] = []
        self.versions = [version(x) for x in inputs]
        self.steps: list[Operation] = []
        self.call = self.source = ""
        """The user's call of torch that is running, and its line."""

    @property
    def writer(self) -> str:
        """The first call that wrote into an argument, or into a view of one."""
        shared = set(self.arguments)
        for step in self.steps:
            if shared.intersection(step.reads[:1]):
                if writes_in_place(step.func):
                    return located(step.call or step.func, step.source)
                shared.update(step.makes if step.func.is_view else ())
        return ""

    def refusal(self, func: Any, reason: str) -> UnsupportedError:
        return UnsupportedError(f"{located(self.call or func, self.source)} {reason}")

    def slot(self, x: Any) -> Any:
        if isinstance(x, _NESTS):
            # Every tensor that has a name is held, so nothing else can have its id.
            return [self.slots.get(id(part)) or self.slot(part) for part in x]
        if type(x) is int or not isinstance(x, Tensor):
            return x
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
            if func is _INDEX:
                args = args[0], [y for x in args[1] for y in self._without_mask(x)]
            if reason := _why_not_replayable(func, args):
                raise self.refusal(func, reason)
            if name := _liftable(func):
                func, args, kwargs = self._lift(name, func, args, kwargs)
        if kwargs.get("check_errors"):
            output = self._run(func, args, kwargs | {"check_errors": False})
            self._run(CHECK, [output[-1], str(func)], {"is_matrix": args[0].ndim == 2})
            return output
        return self._run(func, args, kwargs)

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        arguments = self.slot(args), kwargs and {key: self.slot(x) for key, x in kwargs.items()}
        output = func(*args, **kwargs)
        # A replay may meet other strides, which a view would refuse.
        func = aten.reshape.default if func in _VIEWS else func
        results = [] if func is CHECK else self._results(func, output)
        self.steps.append(Operation(func, *arguments, results, self.source, self.call))
        return output

    def _results(self, func: Any, output: Any) -> Any:
        if isinstance(output, _NESTS):
            return [None if x is None else self._results(func, x) for x in output]
        if not isinstance(output, Tensor):
            raise self.refusal(func, _IN_PYTHON)
        return self._name(output, f"result{len(self.held) - len(self.arguments)}")

    def _name(self, x: Tensor, name: str) -> Slot:
        self.held.append(x)
        slot = self.slots[id(x)] = Slot(name)
        self.layouts[slot] = _type(x.shape, x.dtype, x.device)
        return slot

    def _without_mask(self, index: Tensor | None) -> Sequence[Tensor | None]:
        """A mask that is a constant selects the same entries at every step."""
        if index is None or index.dtype != torch.bool:
            return [index]
        constant = id(index) not in self.slots or any(x is index for x in self.constants)
        return index.nonzero().unbind(1) if constant else [index]

    def _lift(
        self, name: str, func: Any, args: Any, kwargs: dict[str, Any]
    ) -> tuple[Any, Any, dict[str, Any]]:
        """The same operation, with tensors in place of its numbers."""
        # An extension may fill it through its address, which no recording sees.
        if "empty" in name and func(*args, **kwargs).numel():
            raise self.refusal(func, _UNINITIALISED)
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
        operands = 3 if name == "clamp" else 2
        floats = args and isinstance(args[0], Tensor) and args[0].is_floating_point()
        plain = len(args) <= operands and "rounding_mode" not in kwargs and "out" not in kwargs
        if floats and plain and name in _TAKE_NUMBERS:
            lifted = [args[0].new_full((), x) if type(x) in (int, float) else x for x in args]
            return func.overloadpacket.Tensor, lifted, kwargs
        return func, args, kwargs


@cache
def _liftable(func: Any) -> str:
    """The operation's name, if `_lift` has anything to do for it."""
    name: str = func.overloadpacket.__name__
    return name if name in {*_TAKE_NUMBERS, *_FILLS, "lift_fresh"} or "empty" in name else ""


def _why_not_replayable(func: Any, args: Any) -> str:
    if func is _INDEX and any(x is not None and x.dtype == torch.bool for x in args[1]):
        return _BY_VALUE
    return _why_never(func) or ("" if torch.is_grad_enabled() else _NO_GRAD)


@cache
def _why_never(func: Any) -> str:
    if torch.Tag.nondeterministic_seeded in func.tags:
        return _RANDOM
    if torch.Tag.dynamic_output_shape in func.tags and func is not _INDEX:
        return _BY_VALUE
    return _STRIDED if "as_strided" in func.__name__ else ""


class _Calls(TorchFunctionMode):
    """Tells the tracer which call of the user's is running, and refuses those it would miss."""

    def __init__(self, tracer: Tracer) -> None:
        self.tracer = tracer
        self.names: dict[Any, str] = {}

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if (call := self.names.get(func)) is None:
            call = self.names[func] = resolve_name(func) or getattr(func, "__name__", "")
        if not call.endswith("__get__"):  # Such as `shape`, which is too common to look up.
            self.tracer.call, self.tracer.source = call, users_line(built_in=True)
        if reason := _ESCAPES.get(call.removeprefix("torch.Tensor.")):
            raise self.tracer.refusal(func, reason)
        return _STAND_INS.get(func, func)(*args, **(kwargs or {}))


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    if num_classes < 0:
        return functional.one_hot(tensor)
    return tensor.new_zeros(*tensor.shape, num_classes).scatter(-1, tensor.unsqueeze(-1), 1)


def _cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    def unit(x: Tensor) -> Tensor:
        norm: Tensor = torch.linalg.vector_norm(x, 2, dim, True)
        return x / (norm + (norm.clamp_min(eps) - norm).detach())

    a, b = map(unit, torch.broadcast_tensors(x1, x2))
    return (a * b).sum(dim)


_STAND_INS: dict[Any, Callable[..., Tensor]] = {
    functional.one_hot: _one_hot,
    functional.cosine_similarity: _cosine_similarity,
}
"""torch's own read values in Python, or turn gradients off inside."""
