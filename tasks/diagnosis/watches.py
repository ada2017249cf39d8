"""Follow the operations of a rollout, torch's and JAX's alike, and change their results.

That is how a line is blamed: the fault goes when its operation is made to give something else.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..adapters.jax import WatchedOperation
from ..adapters.jax_watch import JaxWatch
from ..compiler.modes import EagerMode
from ..compiler.sources import users_line
from ..core.torch_private import next_sequence_number, running_node, writes_in_place
from ..core.trees import tensors, tree_map
from .experiment import Experiment


class NumberedCall(NamedTuple):
    """Names an operation in a way that holds from rollout to rollout."""

    name: str
    line: str
    source: str
    step: int
    number: int


Kept = Mapping[NumberedCall, WatchedOperation]


class StepWatch(JaxWatch):
    """Keeps copies of some operations in `steps`, and gives `held` ones their earlier results."""

    def __init__(self, experiment: Experiment, steps: range, held: Kept | None = None) -> None:
        super().__init__()
        self.experiment, self.steps, self.held = experiment, steps, held or {}
        self.kept: dict[NumberedCall, WatchedOperation] = {}
        self._counts = Counter[tuple[Any, ...]]()

    @property
    def step(self) -> int:
        return self.experiment.step

    def follows(self, arguments: Sequence[Tensor], results: Sequence[Tensor]) -> bool:
        return self.step in self.steps

    def keeps(self, operation: WatchedOperation) -> bool:
        return False

    def see(self, operation: WatchedOperation) -> list[Any] | None:
        if not operation.line:
            return None
        self._counts[place := operation[:4]] += 1
        call = NumberedCall(*place, self._counts[place])
        if self.keeps(operation):
            self.kept[call] = tree_map(lambda x: x.detach().clone(), operation)
        if (held := self.held.get(call)) is None:
            return None
        now, then = ([x.shape for x in tensors(y.outputs)] for y in (operation, held))
        return held.outputs if now == then else None


class KernelWatch(StepWatch, EagerMode):
    """Sees torch's operations below autograd, and so those of a backward pass too."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._numbers: list[int] = []
        self._makers: list[tuple[str, str, str, int]] = []

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__.strip("_")
        if self.step not in self.steps:
            return func(*args, **kwargs)
        place, backward = self._place("floor_divide" if kwargs.get("rounding_mode") else name)
        inputs = [x.clone() if writes_in_place(func) else x for x in tensors((args, kwargs))]
        output = func(*args, **kwargs)
        if not func.is_view and "empty" not in name and (outputs := tensors(output)):
            pointwise = torch.Tag.pointwise in func.tags
            changed = self.see(WatchedOperation(*place, inputs, outputs, backward, pointwise))
            for x, other in zip(outputs, changed or (), strict=False):
                x.copy_(other)
        return output

    def _place(self, name: str) -> tuple[tuple[str, str, str, int], bool]:
        """Its own, or that of the operation whose derivative it is part of, and whether it is."""
        here = name, users_line(True), users_line(), self.step
        # Autograd numbers its nodes as it makes them, which leads from a node back to its line.
        if (node := running_node()) is None:
            if not self._numbers or self._numbers[-1] < next_sequence_number() - 1:
                self._numbers.append(next_sequence_number() - 1)
                self._makers.append(here)
        elif self._numbers:
            maker = self._makers[max(bisect_right(self._numbers, node) - 1, 0)]
            return ((*here[:3], maker[3]), False) if here[1] else (maker, True)
        return here, False
