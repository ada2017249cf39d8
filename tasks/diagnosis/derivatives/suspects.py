"""The lines at which the user's code departs from torch's own derivatives, and which is to blame.

torch's formulas are right. So a wrong derivative comes from a value that leaves the graph, from a
hand-written backward or from a hook. A value that leaves the graph is guilty if the disagreement
goes when finite differences are made to hold it constant too.
"""

import inspect
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...adapters.jax import WatchedOperation
from ...backends.gates import Gates
from ...compiler.sources import users_line
from ...core.trees import tensors, tree_map
from ..adjoints import gated
from ..experiment import Experiment
from ..signals import differs
from ..watches import StepWatch
from .mismatch import Mismatch

MOST_LINES = 8
_TO_PYTHON = ("item", "tolist", "__float__")
_SUMS = ("add", "sub", "__radd__", "__rsub__", "lerp", "addcmul")
_APPLY = inspect.unwrap(torch.autograd.Function.apply).__code__
_OURS = str(Path(__file__).parents[2])


class Blame(NamedTuple):
    source: str = ""
    what: str = ""
    """A sentence on it, or on the suspects if no single one is to blame."""
    severs: bool = False


def blame(experiment: Experiment, mismatch: Mismatch) -> Blame:
    steps, steer = range(mismatch.first, mismatch.last + 1), gated(experiment, Gates(), [])
    watch = _Suspects(experiment, steps)
    experiment.run(steer=steer, steps=steps.stop, graph=True, watch=watch)
    lines = list(dict.fromkeys(call.line for call in watch.kept))[:MOST_LINES]

    def gap(frozen_line: str) -> float:
        held = {call: x for call, x in watch.kept.items() if call.line == frozen_line}
        up, down = (mismatch.gap(side, _FunctionWatch(experiment, steps, held)) for side in (1, -1))
        return abs(up - down)

    whole, left = gap("") if lines else 0.0, {line: gap(line) for line in lines}
    if guilty := [line for line in lines if left[line] < 0.75 * whole]:
        line = min(guilty, key=left.__getitem__)
        if line in watch.rewired:
            return Blame(line, "That line keeps a value, and gives it another derivative.")
        return Blame(line, "At that line a value leaves the graph.", severs=True)
    others = {} if mismatch.move is None else watch.hand_written
    if len(others) == 1:
        ((source, what),) = others.items()
        return Blame(source, f"The only hand-written derivative on the way is {what}.")
    named = ", ".join(f"{what} ({source})" for source, what in others.items())
    return Blame(what=named and f"Hand-written derivatives on the way: {named}.")


class _FunctionWatch(StepWatch, TorchFunctionMode):
    """Sees the torch functions that the user's code calls, above autograd."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        inputs = tensors((args, kwargs))
        had_graph, output = any(x.requires_grad for x in inputs), func(*args, **(kwargs or {}))
        if self.step not in self.steps or not (line := users_line()):
            return output
        name, outputs = getattr(func, "__name__", ""), [output]
        name = getattr(func.__self__, "__name__", "") if name == "__get__" else name
        if function := _running_function():
            name, line, outputs = f"{function.__name__}.backward", _backward_line(function), []
        elif name == "register_hook":
            name, outputs = "a hook", []
        real = isinstance(output, Tensor) and output.is_floating_point()
        leaves = real and not (output.requires_grad and torch.is_grad_enabled())
        fresh = name.endswith("_like") or name.startswith("new_")
        severs = had_graph and not fresh and (leaves or name in _TO_PYTHON)
        place = name, line, line, self.step
        held = self.see(WatchedOperation(*place, inputs, outputs, severs=severs))
        if held and real and name.endswith("_") and output is args[0]:
            output.data.copy_(held[0])
            return output
        return tree_map(Tensor.clone, held[0]) if held else output


class _Suspects(_FunctionWatch):
    """Keeps the operations whose results leave the graph."""

    def __init__(self, experiment: Experiment, steps: range) -> None:
        super().__init__(experiment, steps)
        self.rewired: set[str] = set()
        """Lines whose severed value is put back together, as in `x.detach() + y - y.detach()`."""
        self.hand_written: dict[str, str] = {}
        self._originals: list[tuple[WatchedOperation, Tensor]] = []
        self._difference: WatchedOperation | None = None

    def keeps(self, operation: WatchedOperation) -> bool:
        if not operation.outputs:
            self.hand_written[operation.line] = operation.name
        elif operation.inputs and isinstance(operation.outputs[0], Tensor):
            self._follow(operation, operation.inputs, operation.outputs[0])
        return operation.severs and bool(operation.outputs)

    def _follow(self, operation: WatchedOperation, inputs: list[Tensor], output: Tensor) -> None:
        if operation.severs:
            # Of a severed difference, either operand may be what is put back.
            last = self._difference
            parts = [output, *(last.inputs if last and last.outputs[0] is inputs[0] else ())]
            self._originals += [(operation, x.detach().clone()) for x in parts]
        # A sum that only adds zeros with no graph, as an idle force does, puts nothing back.
        elif operation.name in _SUMS and all(x.requires_grad or x.any() for x in inputs):
            for severed, x in self._originals:
                if severed.step == operation.step and _same(x, output):
                    self.rewired.add(severed.line)
        if operation.name == "sub":
            self._difference = operation


def _same(x: Tensor, y: Tensor) -> bool:
    if x.shape != y.shape or x.dtype != y.dtype or not x.is_floating_point() or not x.any():
        return False
    return not differs(x.flatten(), y.flatten(), 2 * torch.finfo(x.dtype).eps, 0).any()


def _running_function() -> Any:
    """The custom autograd function whose forward pass this is, if any."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not _APPLY:
        frame = frame.f_back
    return frame and frame.f_locals["cls"]


def _backward_line(function: Any) -> str:
    """Where a custom autograd function's `backward` is, or "" if it is not the user's."""
    code = getattr(inspect.unwrap(function.backward), "__code__", None)
    if code is None or code.co_filename.startswith((_OURS, str(Path(torch.__file__).parent))):
        return ""
    return f"{Path(code.co_filename).name}:{code.co_firstlineno}"
