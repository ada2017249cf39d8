"""The lines at which the user's code departs from torch's own derivatives, and which is to blame.

torch's formulas are right. So a wrong derivative comes from a value that leaves the graph, from a
hand-written backward or from a hook. A value that leaves the graph is guilty if the disagreement
goes when finite differences are made to hold it constant too.
"""

import inspect
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...adapters.jax import JaxOperation
from ...adapters.jax_watch import JaxWatch
from ...backends.gates import Gates
from ...compiler.sources import users_line
from ...core.trees import tensors
from ..adjoints import gated
from ..experiment import Experiment
from ..signals import differs
from .mismatch import Mismatch

MOST_LINES = 8
_Call = tuple[int, str, str, int]
"""A step, a line, a function's name, and how often that line has called it in that step."""
_TO_PYTHON = ("item", "tolist", "__float__")
_SUMS = ("add", "sub", "__radd__", "__rsub__", "lerp", "addcmul")
_APPLY = inspect.unwrap(torch.autograd.Function.apply).__code__
_OURS = str(Path(__file__).parents[2])


@dataclass(frozen=True)
class Blame:
    source: str = ""
    what: str = ""
    """A sentence on it, or on the suspects if no single one is to blame."""
    severs: bool = False


def blame(experiment: Experiment, mismatch: Mismatch) -> Blame:
    watch = _Suspects(experiment, range(mismatch.first, mismatch.last + 1))
    steer = gated(experiment, Gates(), [])
    experiment.run(steer=steer, steps=mismatch.last + 1, graph=True, watch=watch)
    lines = list(dict.fromkeys(call[1] for call in watch.severed))[:MOST_LINES]

    def gap(frozen_line: str) -> float:
        held = {call: value for call, value in watch.severed.items() if call[1] == frozen_line}
        up, down = (mismatch.gap(side, _Frozen(experiment, held)) for side in (1, -1))
        return abs(up - down)

    whole, left = gap("") if lines else 0.0, {line: gap(line) for line in lines}
    if guilty := [line for line in lines if left[line] < 0.75 * whole]:
        line = min(guilty, key=left.__getitem__)
        if line in watch.rewired:
            return Blame(line, "That line keeps a value, and gives it another derivative.")
        return Blame(line, "At that line a value leaves the graph.", severs=True)
    others = {} if mismatch.in_policy else watch.hand_written
    if len(others) == 1:
        ((source, what),) = others.items()
        return Blame(source, f"The only hand-written derivative on the way is {what}.")
    named = ", ".join(f"{what} ({source})" for source, what in others.items())
    return Blame(what=named and f"Hand-written derivatives on the way: {named}.")


def backward_line(function: Any) -> str:
    """Where a custom autograd function's `backward` is, or "" if it is not the user's."""
    code = getattr(inspect.unwrap(function.backward), "__code__", None)
    if code is None or code.co_filename.startswith((_OURS, str(Path(torch.__file__).parent))):
        return ""
    return f"{Path(code.co_filename).name}:{code.co_firstlineno}"


class _Counting(JaxWatch, TorchFunctionMode):
    """Names each call that the user's code makes, in a way that holds from rollout to rollout."""

    def __init__(self, experiment: Experiment) -> None:
        super().__init__()
        self.experiment, self._counts = experiment, Counter[tuple[int, str, str]]()

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        had_graph = any(x.requires_grad for x in tensors((args, kwargs)))
        output = func(*args, **(kwargs or {}))
        if not (line := users_line()):
            return output
        name = getattr(func, "__name__", "")
        name = getattr(func.__self__, "__name__", "") if name == "__get__" else name
        return self.seen(self._next(line, name), args, had_graph, output)

    def _next(self, line: str, name: str) -> _Call:
        self._counts[place := (self.experiment.step, line, name)] += 1
        return *place, self._counts[place]

    def seen(self, call: _Call, args: Any, had_graph: bool, output: Any) -> Any:
        raise NotImplementedError


class _Suspects(_Counting):
    def __init__(self, experiment: Experiment, steps: range) -> None:
        super().__init__(experiment)
        self.steps = steps
        self.severed: dict[_Call, Any] = {}
        self.rewired: set[str] = set()
        """Lines whose severed value is put back together, as in `x.detach() + y - y.detach()`."""
        self.hand_written: dict[str, str] = {}
        self._originals: list[tuple[_Call, Tensor]] = []
        self._last: tuple[Any, Any] = None, ()

    def seen(self, call: _Call, args: Any, had_graph: bool, output: Any) -> Any:
        step, line, name, _ = call
        if step not in self.steps:
            return output
        if function := _running_function():
            if source := backward_line(function):
                self.hand_written[source] = f"{function.__name__}.backward"
        elif name == "register_hook":
            self.hand_written[line] = "a hook"
        elif had_graph and name in _TO_PYTHON:
            self.severed[call] = output
        elif had_graph and isinstance(output, Tensor) and output.is_floating_point():
            self._follow(call, args, output, not (output.requires_grad and torch.is_grad_enabled()))
        return output

    def follows(self, arguments: Sequence[Tensor], results: Sequence[Tensor]) -> bool:
        return self.experiment.step in self.steps

    def see(self, operation: JaxOperation) -> None:
        name, line, inputs, outputs, dtype, *_ = operation
        if line and not outputs:
            self.hand_written[line] = f"a {name.removesuffix('_call')}"
        elif line and dtype:
            self._follow(self._next(line, name), inputs, outputs[0], name == "stop_gradient")

    def _follow(self, call: _Call, args: Any, output: Tensor, severs: bool) -> None:
        name = call[2]
        if severs:
            if not name.endswith("_like") and not name.startswith("new_"):
                self.severed[call] = output.detach().clone()
                made, operands = self._last
                parts = [output, *(tensors(operands) if made is next(iter(args), None) else ())]
                self._originals += [(call, x.detach().clone()) for x in parts]
        elif name in _SUMS:
            for severed, x in self._originals:
                if severed[0] == call[0] and _same(x, output) and not _copies(args, output):
                    self.rewired.add(severed[1])
        self._last = output, args if name == "sub" else ()


def _same(x: Tensor, y: Tensor) -> bool:
    if x.shape != y.shape or x.dtype != y.dtype or not x.any():
        return False
    return not differs(x.flatten(), y.flatten(), 2 * torch.finfo(x.dtype).eps, 0).any()


def _copies(args: Any, output: Tensor) -> bool:
    """Whether a sum only adds zeros with no graph, as an idle force does."""
    return any(not x.requires_grad and not x.any() for x in tensors(args))


class _Frozen(_Counting):
    """Gives some calls the results that they had in the undisturbed rollout."""

    def __init__(self, experiment: Experiment, held: dict[_Call, Any]) -> None:
        super().__init__(experiment)
        self.held = held

    def seen(self, call: _Call, args: Any, had_graph: bool, output: Any) -> Any:
        value = self.held.get(call, output)
        if value is output or not isinstance(value, Tensor):
            return value
        if value.shape != output.shape:
            return output
        if call[2].endswith("_") and output is args[0]:
            output.data.copy_(value)
            return output
        return value.clone()

    def follows(self, arguments: Sequence[Tensor], results: Sequence[Tensor]) -> bool:
        return any(call[0] == self.experiment.step for call in self.held)

    def see(self, operation: JaxOperation) -> list[Tensor] | None:
        value = self.held.get(self._next(operation.line, operation.name))
        return None if value is None else [value]


def _running_function() -> Callable[..., Any] | None:
    """The custom autograd function whose forward pass this is, if any."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not _APPLY:
        frame = frame.f_back
    return frame and frame.f_locals["cls"]
