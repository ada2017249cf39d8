"""Run the user's code in float64, whatever types it names, on the same random numbers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..adapters.jax import WatchedOperation
from ..adapters.jax_watch import JaxWatch
from ..compiler.precision_watch import floats_in
from ..compiler.sources import users_line
from ..core.declining import refusals_as
from ..core.precision import coarsest
from ..core.snapshots import Snapshots
from ..core.trees import tree_map
from ..jumps.search import is_engine, traced_step
from ..spec.errors import UnsupportedError
from .experiment import Experiment

ANY_LINE = "?"
"""As a `narrow_line`, this rounds nothing and fills `Float64Replay.losses`."""

_CASTS = {"float": torch.float32, "half": torch.float16, "bfloat16": torch.bfloat16}
_EXPORTS = ("data_ptr", "numpy", "__array__", "__dlpack__")
_UNTOUCHED = ("__get__", "__set__", "grad", "backward", "register_hook", "requires_grad_")
_WRITES = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__ipow__")
# One seed gives other numbers in another type.
_DRAWS = frozenset(
    {"rand", "randn", "rand_like", "randn_like", "randint", "randint_like", "randperm", "normal"}
    | {"bernoulli", "multinomial", "poisson", "binomial", "_standard_gamma", "_sample_dirichlet"}
    | {"uniform", "random", "exponential", "cauchy", "log_normal", "geometric"}
)
_DEPTH = 4
Output = TypeVar("Output")


def in_float64(experiment: Experiment, work: Callable[["Float64Replay"], Output]) -> Output | None:
    """None if the experiment is in float64 already."""
    replay = Float64Replay(experiment)
    if replay.coarsest == torch.float64:
        return None
    # The code has run in its own types, so what it raises now is a refusal of these.
    refusals = (TypeError, ValueError, AssertionError)
    with refusals_as(UnsupportedError, *refusals), replay.objects_widened():
        return work(replay)


def replayed(
    experiment: Experiment, test: Callable[[Experiment], Output], default: Output
) -> Output:
    """What the test gives in float64, or the default if there is no such replay."""
    with suppress(UnsupportedError):
        if (found := in_float64(experiment, lambda replay: test(replay.experiment()))) is not None:
            return found
    return default


class Float64Replay:
    """Makes experiments that repeat `experiment` in float64. It may raise `UnsupportedError`."""

    def __init__(self, experiment: Experiment) -> None:
        self.original, self._open_state, notes = experiment, experiment.open_state, _Notes()
        Experiment(experiment.problem, experiment.key, lambda: notes).run()
        if notes.exports:
            raise UnsupportedError("the simulator computes outside torch")
        if traced := traced_step(experiment.problem):
            notes.dtypes.add(traced.precision)
        self.coarsest, self.drawn = coarsest(*notes.dtypes), notes.drawn
        self.losses: dict[str, float] = {}
        """For each line, the most that rounding would take from the spread of a result."""

    def experiment(self, narrow_line: str = "") -> Experiment:
        """The results of `narrow_line` are still rounded, as they were in the original."""
        original = self.original
        widening = partial(_Widening, self, narrow_line)
        wide = Experiment(original.problem, original.key, widening)
        wide.open_state = self._open_state
        return wide

    @contextmanager
    def objects_widened(self) -> Iterator[None]:
        """Run the experiments inside this. No float64 stays behind in the user's objects."""
        problem = self.original.problem
        with _ObjectSnapshots() as snapshots:
            for root in (problem.policy, problem.value, problem.adapter):
                snapshots.take_all(root, _DEPTH)
            for module in snapshots.modules:
                for x in (*module.parameters(), *module.buffers()):
                    x.data = x.data.double() if x.is_floating_point() else x.data
            yield


class _ObjectSnapshots(Snapshots):
    def __init__(self) -> None:
        super().__init__()
        self.modules: list[nn.Module] = []
        self._seen: set[int] = set()

    def take_all(self, x: Any, depth: int) -> None:
        if depth < 0 or id(x) in self._seen or isinstance(x, Tensor | type | type(torch)):
            return
        self._seen.add(id(x))
        parts: Any = ()
        if isinstance(x, nn.Module):
            self.take(x)
            self.modules.append(x)
        elif isinstance(x, list):
            self.callback(x.__setitem__, slice(None), parts := list(x))
        elif isinstance(table := x if isinstance(x, dict) else getattr(x, "__dict__", None), dict):
            self._take_table(table)
            parts = list(table.values())
        for part in parts:
            self.take_all(part, depth - 1)


class _Notes(JaxWatch, TorchFunctionMode):
    """Notes the random numbers, the types, and whether any value is handed to foreign code."""

    def __init__(self) -> None:
        super().__init__()
        self.exports, self.dtypes = False, {torch.float64}
        self.drawn: list[Tensor] = []

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, output = getattr(func, "__name__", ""), func(*args, **(kwargs or {}))
        self.exports |= name in _EXPORTS and args[0].is_floating_point()
        if isinstance(output, Tensor) and output.is_floating_point():
            self.dtypes.add(output.dtype)
        if name.removesuffix("_") in _DRAWS:
            self.drawn.append(output.detach().clone())
        return output


class _Widening(JaxWatch, TorchFunctionMode):
    """Every new tensor is float64. Older ones are written in place in the type that they have."""

    widens = True

    def __init__(self, replay: Float64Replay, narrow_line: str) -> None:
        super().__init__()
        self.drawn, self.narrow_line = iter(replay.drawn), narrow_line
        self.rows, self.losses = replay.original.rows, replay.losses
        # An engine would take hours to follow through whole rollouts.
        self._follows = bool(narrow_line) and not is_engine(replay.original.problem)

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _UNTOUCHED:
            return func(*args, **kwargs)
        cast = next(filter(_is_narrow, (_CASTS.get(name), *args, *kwargs.values())), None)
        if cast:
            func = Tensor.double if name in _CASTS else func
            args = tuple(torch.float64 if _is_narrow(x) else x for x in args)
            kwargs = {key: torch.float64 if _is_narrow(x) else x for key, x in kwargs.items()}
        given = list(floats_in((*args, *kwargs.values())))
        writes = name in _WRITES or (name.endswith("_") and not name.endswith("__"))
        if len({x.dtype for x in given}) > 1:
            dtype = given[0].dtype if writes and given[0] is args[0] else torch.float64
            args, kwargs = tree_map(
                lambda x: x.to(dtype) if x.is_floating_point() else x, (args, kwargs)
            )
        output = func(*args, **kwargs)
        if name.removesuffix("_") in _DRAWS:
            drawn = next(self.drawn, None)
            if drawn is None or drawn.shape != output.shape:
                raise UnsupportedError("it draws other random numbers in float64")
            output.data.copy_(drawn)
        if writes or not isinstance(output, Tensor) or not output.is_floating_point():
            return output
        if output.dtype == torch.float64 and not self.narrow_line:
            return output
        if not cast and any(x.untyped_storage() is output.untyped_storage() for x in given):
            return output  # A view must stay one, for what is written through it.
        line = self.narrow_line and users_line()
        return self._rounded(output.double(), cast or torch.float32, line)

    def follows(self, arguments: Sequence[Tensor], results: Sequence[Tensor]) -> bool:
        return self._follows

    def see(self, operation: WatchedOperation) -> list[Tensor] | None:
        line, outputs, dtype = operation.line, operation.outputs, operation.dtype
        if dtype is None or len(outputs) > 1 or self.narrow_line not in (line, ANY_LINE):
            return None
        return [self._rounded(outputs[0], dtype, line)]

    def _rounded(self, output: Tensor, dtype: torch.dtype, line: str) -> Tensor:
        if not line:
            return output
        if self.narrow_line == ANY_LINE and output.shape[:1] == (self.rows,) and output.numel():
            x, info = output.detach(), torch.finfo(dtype)
            size, spread = x.abs().mean(0), x.std(0, correction=0)
            lost = (info.eps * (size + info.tiny) / spread).where(spread > 1e-13 * size, 0.0)
            self.losses[line] = max(self.losses.get(line, 0.0), lost.nan_to_num(0, 0).max().item())
        return output.to(dtype).double() if line == self.narrow_line else output


def _is_narrow(x: Any) -> bool:
    return isinstance(x, torch.dtype) and x.is_floating_point and x != torch.float64
