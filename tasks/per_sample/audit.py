"""Hold per-trajectory gradients to one plain backward pass through the user's own policy.

The fast routes stand in for the policy's weights, and a wrapper can hide a use of one from them.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ..core.actor import Actor
from ..core.torch_private import hooks_of

ROWS = 8
PlainPass = Callable[[int, Tensor], Sequence[Tensor | None]]
"""From the number of a cotangent and some rows to each weight's gradient, summed over them."""


@dataclass
class _Record:
    verdicts: dict[Hashable, bool] = field(default_factory=dict)
    uses: Counter[Hashable] = field(default_factory=Counter)


_RECORDS = WeakKeyDictionary[nn.Module, _Record]()


class RouteAudit:
    """What is known of one route for one policy. It lasts as long as the policy does."""

    def __init__(self, actor: Actor, route: Hashable) -> None:
        self.actor, self.record = actor, _RECORDS.setdefault(actor.policy, _Record())
        weights = tuple((name, len(hooks_of(p))) for name, p in actor.weights.items())
        parts = tuple(map(id, actor.policy.modules()))
        self.key = route, actor.device, actor.dtype, weights, parts

    @property
    def failed(self) -> bool:
        return self.record.verdicts.get(self.key) is False

    def passes(self, gradients: Tensor, plain: PlainPass) -> bool:
        """`gradients` is [cotangent, trajectory, parameter]."""
        verdicts, uses = self.record.verdicts, self.record.uses
        uses[self.key] += 1
        # A gradient of 0, as behind a last layer of zeros, proves nothing. So look again, but
        # ever more rarely.
        if self.key not in verdicts and uses[self.key].bit_count() == 1:
            found = [self._compare(x, plain, k) for k, x in enumerate(gradients[:2])]
            if False in found or True in found:
                verdicts[self.key] = False not in found
        return not self.failed

    def _compare(self, gradients: Tensor, plain: PlainPass, k: int) -> bool | None:
        """None if they agree, but not all weights were put to the test."""
        actor, eps = self.actor, torch.finfo(self.actor.dtype).eps
        rows = gradients.sum(1).isfinite().nonzero()[:, 0]
        if not len(rows):
            return None
        rows = rows[:: -(-len(rows) // ROWS)]
        parts = plain(k, rows)
        ours, expected = gradients[rows].double(), actor.flatten(parts).double()
        error, size = self._norms(ours.sum(0) - expected), self._norms(ours.abs().sum(0))
        allowed = eps ** (1 / 3) * size + 100 * eps * size.norm()
        if (error > allowed).any():
            # Saturation, a kink or chaos can magnify rounding, so measure what rounding does here.
            weights = actor.flatten(list(actor.weights.values()))
            nudge = 8 * eps * weights * torch.arange(len(weights), device=weights.device).sin()
            for offset in (nudge, -nudge):
                with actor.shifted(offset):
                    allowed += 10 * self._norms(actor.flatten(plain(k, rows)) - expected)
            return False if (error > allowed).any() else None
        tested = (self._norms(expected) > allowed).tolist()
        return all(done or part is None for done, part in zip(tested, parts, strict=True)) or None

    def _norms(self, vector: Tensor) -> Tensor:
        return torch.stack([part.norm() for part in vector.split(self.actor.sizes)])
