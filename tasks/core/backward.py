"""How a backward pass through a rollout runs, as data, and what it gives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .distributions import DistParams
from .trajectories import by_block, stack_steps
from .trees import Tree, choose, floats, tree_map, with_floats

Cotangents = Sequence[Tensor | None]
"""None stands for zero."""


@dataclass(frozen=True)
class BackwardRule:
    """The default is plain backpropagation through time.

    With s[t] the simulator's state at the start of step t, from which that step's observation is
    made, the first three fields change the cotangent of s[t] before it flows on into step t - 1.
    That cotangent includes the path through the observation. A policy's memory is never changed.
    Nor is a terminal value, which belongs to the reward of the step that it follows. The decay
    comes before the clip, and neither touches `closing`.
    """

    decay: float = 1.0
    """A factor on it, as if s[t] were `decay * s[t] + (1 - decay) * s[t].detach()`."""
    truncate: int | None = None
    """It is 0 where t is a multiple of this."""
    state_clip: float | None = None
    """Each trajectory's is clipped to this norm, over all floating-point entries of the state."""
    closing: Tree = ()
    """With `truncate`, cotangents on the observations [trajectory, step, ...] that take the place
    of what was cut. They come from a value function."""
    detach_observation: bool = False
    """Nothing flows back from the policy into its observation."""
    record_norms: bool = False
    """Keep the cotangent of each s[t], before any change, as `Adjoint.states`."""
    mix: DistParams = ()
    """A cotangent [trajectory, step, ...] to mix in at every step, by inverse variances. The mix
    flows on backward in place of the pathwise cotangent. It may cover only the first trajectories.
    Where pathwise is not finite, this cotangent stands alone.
    """
    blocks: int = 1
    """The trajectories fall into this many equal blocks, each with its own variances for `mix`."""

    @property
    def acts_on_state(self) -> bool:
        changes = self.decay != 1 or self.truncate is not None or self.state_clip is not None
        return changes or self.detach_observation or self.record_norms

    @property
    def plain(self) -> bool:
        return not self.acts_on_state and not self.mix

    def cuts(self, step: int) -> bool:
        return self.truncate is not None and step % self.truncate == 0

    def closing_at(self, step: int) -> list[Tensor]:
        """For the `floats` of that step's observation. Empty if there is no `closing`."""
        return [x[:, step] for x in floats(self.closing)]

    def for_rows(self, rows: slice) -> "BackwardRule":
        mix, closing = tree_map(lambda x: x[rows], (self.mix, self.closing))
        return replace(self, mix=mix, closing=closing)


PLAIN = BackwardRule()


@dataclass(frozen=True)
class Adjoint:
    cotangent: DistParams | None
    """Of each trajectory's loss in each step's `DistParams`, or None if no gradient gets there."""
    alphas: Tensor | None = None
    """With `mix`, the weights on pathwise: [step, block], or [step] for one block."""
    custom_backward: bool = False
    """Whether the pass went through a hand-written backward."""
    states: Tree = ()
    """With `record_norms`, the state's cotangent [trajectory, step, ...]. A simulator that hides
    its state gives the observation's. It is 0 in integer tensors and after an episode's end."""


class StateGate:
    """Applies a rule to the cotangents of each state's `floats`, during one backward pass."""

    def __init__(
        self, rule: BackwardRule, alive: Tensor, closing: Mapping[int, Cotangents]
    ) -> None:
        """`alive` is [trajectory, step]. `closing` is the rule's, pulled back to the state."""
        self.rule, self.alive, self.closing = rule, alive, closing
        self.recorded: dict[int, Cotangents] = {}

    def __call__(self, step: int, cotangents: Cotangents) -> Cotangents:
        if step == self.alive.shape[1]:
            return cotangents
        alive = self.alive[:, step]
        if self.rule.record_norms:
            self.recorded[step] = [x if x is None else choose(alive, x, 0.0) for x in cotangents]
        pairs = zip(self._changed(step, cotangents), cotangents, strict=True)
        # What comes from an ended episode is its terminal value's, and passes unchanged.
        return [_either(alive, new, old) for new, old in pairs]

    def states(self, like: Tree) -> Tree:
        """`Adjoint.states`, in the form of the state `like`."""
        zeros = tree_map(torch.zeros_like, like)

        def at(step: int) -> Tree:
            pairs = zip(self.recorded.get(step, floats(zeros)), floats(zeros), strict=True)
            state = with_floats(zeros, [zero if x is None else x for x, zero in pairs])
            return tree_map(lambda x: x if x.ndim else x.expand(len(self.alive)), state)

        return stack_steps([at(step) for step in range(self.alive.shape[1])])

    def _changed(self, step: int, cotangents: Cotangents) -> Cotangents:
        rule, present = self.rule, [x for x in cotangents if x is not None]
        if rule.cuts(step):
            return self.closing.get(step, [None] * len(cotangents))
        if not present or (rule.decay == 1 and rule.state_clip is None):
            return cotangents
        factor = torch.full_like(self.alive[:, step], rule.decay, dtype=torch.float64)
        if rule.state_clip is not None:
            norm = torch.cat([x.reshape(len(x), -1).double() for x in present], 1).norm(dim=1)
            factor = factor.minimum(rule.state_clip / norm)
        return [
            x if x is None else x * factor.to(x.dtype).view(-1, *[1] * (x.ndim - 1))
            for x in cotangents
        ]


def _either(mask: Tensor, chosen: Tensor | None, other: Tensor | None) -> Tensor | None:
    if chosen is None:
        return None if other is None else choose(~mask, other, 0.0)
    return chosen if chosen is other else choose(mask, chosen, 0.0 if other is None else other)


class StepMixer:
    """Applies a rule's `mix` during one backward pass, and keeps what it sent on."""

    def __init__(self, rule: BackwardRule, rows: int) -> None:
        self.count, steps = rule.mix[0].shape[:2]
        self.blocks = rule.blocks
        self.other = [torch.cat([x, x.new_zeros(rows - len(x), *x.shape[1:])]) for x in rule.mix]
        self.mixed = tuple(map(torch.zeros_like, self.other))
        # At a step that the loss never reaches, pathwise is 0 and has no variance.
        self.alphas = rule.mix[0].new_ones(steps, rule.blocks, dtype=torch.float64)

    def __call__(self, step: int, part: int, pathwise: Tensor) -> Tensor:
        other = self.other[part][:, step]
        counted = (x[: self.count].reshape(self.count, -1) for x in (other, pathwise))
        alpha = inverse_variance_weight(*(block_variance(x, self.blocks).sum(1) for x in counted))
        if part == 0:
            self.alphas[step] = alpha
        self.mixed[part][:, step] = onward = mixed(alpha, other, pathwise)
        return onward


def block_variance(x: Tensor, blocks: int) -> Tensor:
    """[block, ...], up to a factor that cancels in a weight. Non-finite entries count as 0."""
    x = by_block(x.double().nan_to_num(0, 0, 0), blocks)
    return (x - x.mean(1, keepdim=True)).square().sum(1)


def inverse_variance_weight(other: Tensor, pathwise: Tensor) -> Tensor:
    """The weight on pathwise, from the two variances."""
    return (other / (other + pathwise)).nan_to_num(0)


def mixed(alpha: Tensor, other: Tensor, pathwise: Tensor) -> Tensor:
    """`alpha` is [block, ...], the weight on pathwise."""
    # To leave out the trajectories whose gradient overflows would select against hard contacts.
    pathwise = pathwise.where(pathwise.isfinite(), other)
    alpha = alpha.reshape(alpha.shape + (1,) * (other.ndim - alpha.ndim))[:, None]
    first, second = (by_block(x.double(), len(alpha)) for x in (pathwise, other))
    return (alpha * first + (1 - alpha) * second).flatten(0, 1).to(other.dtype)
