"""What one window of training hands to the next, and how that is saved."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...core.torch_private import pytree_leaves, pytree_map
from ...core.trees import Tree
from ...normalizers import as_vector
from .episodes import Progress
from .windows import History


class Carried(NamedTuple):
    """Every tensor has a row for each environment."""

    state: Tree
    seen: Tree
    memory: Tree
    age: Tensor
    earned: Tensor
    finished: Tensor
    """The return and the length of the last whole episode, or NaN."""
    windows: int = 0
    """How many have been run."""

    @classmethod
    def at_reset(cls, state: Tree, seen: Tree, memory: Tree) -> "Carried":
        zeros = torch.zeros_like(as_vector(seen)[:, 0], dtype=torch.float64)
        return cls(
            state, seen, memory, zeros.long(), zeros, zeros.new_full((len(zeros), 2), np.nan)
        )

    @property
    def last_episode(self) -> Tensor:
        """The mean return and length. Once most rows have outlasted every episode that ended, those
        episodes are a worse policy's, or the unluckiest of this one's, and so this is NaN."""
        outlasted = self.age.median() > self.finished[:, 1].nan_to_num(0).max()
        return self.finished.nanmean(0).where(~outlasted, np.nan)

    def after(self, history: History, last: Progress, memory: Tree) -> "Carried":
        totals = self.earned[:, None] + history.progress.reward[:, 1:].double().cumsum(1)
        before, finished = torch.zeros_like(self.earned), self.finished
        for t in history.ends.any(0).nonzero()[:, 0].tolist():
            ended, length = history.ends[:, t], history.progress.age[:, t] + 1
            episode = torch.stack([totals[:, t] - before, length], 1)
            before, finished = (
                totals[:, t].where(ended, before),
                episode.where(ended[:, None], finished),
            )
        earned = totals[:, -1] - before
        return Carried(last.state, last.seen, memory, last.age, earned, finished, self.windows + 1)


def as_list(tree: Tree) -> list[Any]:
    """Its leaves, with arrays as tensors, which torch loads without running code."""
    leaves = pytree_leaves(tree)
    return [torch.tensor(x) if isinstance(x, np.ndarray | np.generic) else x for x in leaves]


def filled(like: Tree, leaves: list[Any]) -> Any:
    """The inverse of `as_list`."""
    if len(leaves) != len(pytree_leaves(like)):
        raise ValueError(
            "the saved state of the simulator has other parts than it has after a reset"
        )
    rest = iter(leaves)

    def next_leaf(old: Any) -> Any:
        new = next(rest)
        if isinstance(old, np.ndarray | np.generic):
            return np.asarray(new)[()]
        return new.to(old.device) if isinstance(old, Tensor) and isinstance(new, Tensor) else new

    return pytree_map(next_leaf, like)
