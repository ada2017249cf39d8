"""Backward rules on a live autograd graph, whether our loop made it or the user's."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import Node

from ..core.autograd import free_later, has_custom_backward, pull_back
from ..core.backward import Adjoint, BackwardRule, Cotangents, StateGate, StepMixer
from ..core.distributions import DistParams
from ..core.trajectories import stack_steps
from ..core.trees import Tree, floats, tree_map
from ..spec.errors import UnsupportedError
from .gates import Change, Gates, Place

ONLY_ONCE = "this simulator's backward pass can run only once"
NO_STATE = "it needs the state's cotangent, and this simulator hides its state"

_Found = dict[tuple[int, int], Tensor]
"""Cotangents of the policy's outputs, by step and part."""


def require_no_state(rule: BackwardRule) -> None:
    """Decline a rule that cannot be run exactly without the simulator's state."""
    if rule.state_clip is not None:
        raise UnsupportedError(NO_STATE)
    if sum([rule.decay != 1, rule.truncate is not None, rule.record_norms or bool(rule.mix)]) > 1:
        raise UnsupportedError(f"for this combination of rules {NO_STATE}")


@dataclass
class Graph:
    """The places in a rollout's graph at which a backward pass starts, stops or is changed.

    At each step, give the policy what `policy_inputs` returns, and append to `dist_params` and
    `rewards`. A loop that owns the state also passes it through `state`, before observing it.
    """

    gates: Gates | None = None
    """Without them, only rules that change nothing on the way can run."""
    dist_params: list[DistParams] = field(default_factory=list)
    rewards: list[Tensor] = field(default_factory=list)
    """With the terminal value, where one is due."""
    bootstraps: list[Tensor] = field(default_factory=list)
    """Optional, in place of a rule's `closing` where the state is hidden: what each step adds to
    its reward if a truncated window ends there."""
    observations: list[Tree] = field(default_factory=list)
    memories: list[Tree] = field(default_factory=list)
    states: list[Tree] = field(default_factory=list)
    spent: bool = False
    """Whether no further backward pass is possible."""
    _last_gate: Node | None = None

    def policy_inputs(self, observation: Tree, memory: Tree = ()) -> tuple[Tree, Tree]:
        step = len(self.observations)
        self.observations.append(observation)
        self.memories.append(memory)
        if self.gates is None:
            return observation, memory
        seen = self._chained(self.gates("observation", step, observation))
        return seen, self._chained(self.gates("memory", step, memory, anchored=False))

    def state(self, state: Tree) -> Tree:
        assert self.gates is not None
        self.states.append(tree_map(Tensor.detach, state))
        return self._chained(self.gates("state", len(self.states) - 1, state))

    def _chained(self, gated: Tree) -> Tree:
        """Gates are Python objects, so torch would free a long row of them by recursion."""
        if gate := next((x.grad_fn for x in floats(gated) if x.grad_fn), None):
            if self._last_gate:
                free_later(self._last_gate, after=gate)
            self._last_gate = gate
        return gated

    def vjp(self, rule: BackwardRule, alive: Tensor, cost_weights: Tensor) -> Adjoint:
        """Of each trajectory's loss: its rewards times `cost_weights`, summed where it is `alive`.

        Both are [trajectory, step], or broadcast to that. Trajectories are independent, so the
        gradient of their sum holds each one's own.
        """
        weights = torch.where(alive, cost_weights, 0.0)
        if not self.states:
            require_no_state(rule)
        if self.spent:
            raise UnsupportedError(ONLY_ONCE)
        if self.gates is None and self._needs_gates(rule):
            raise UnsupportedError("the rollout was not made for this backward rule")
        # Many hand-written backward passes can run only once.
        custom = has_custom_backward(self.rewards)
        with torch.enable_grad():
            if self.states or (rule.decay == 1 and rule.truncate is None):
                return self._in_one_pass(rule, weights, alive, custom)
            if rule.truncate is None:
                found = self._decayed(rule, weights, custom)
            else:
                found = self._truncated(rule, weights, custom)
        return Adjoint(self._stacked(found), custom_backward=custom)

    def _in_one_pass(
        self, rule: BackwardRule, weights: Tensor, alive: Tensor, custom: bool
    ) -> Adjoint:
        place: Place = "state" if self.states else "observation"
        gate = StateGate(rule, alive, self._closing(rule))
        changes = {place: gate} | _detached(rule, gate if place == "observation" else None)
        mixer = StepMixer(rule, len(alive)) if rule.mix else None
        steps = range(len(self.dist_params))
        anchors = [self.gates.anchor] if self.gates and rule.record_norms else []
        with ExitStack() as hooks:
            if mixer:
                for where, part in self._outputs(steps).items():
                    hooks.enter_context(part.register_hook(partial(mixer, *where)))
            found, _ = self._backward(
                _total(self.rewards, weights), steps, changes, custom, anchors
            )
        states = gate.states((self.states or self.observations)[0]) if rule.record_norms else ()
        if mixer and found:
            return Adjoint(mixer.mixed, mixer.alphas, custom, states)
        return Adjoint(self._stacked(found), None, custom, states)

    def _decayed(self, rule: BackwardRule, weights: Tensor, custom: bool) -> _Found:
        """Reward k reaches action t through k - t states. So weight it by rate**k, and divide the
        action's cotangent by rate**t. Where those powers would underflow, take several passes."""
        rate, horizon = rule.decay, len(self.dist_params)
        # A simulator may compute in float32 whatever it returns.
        dtypes = torch.float32, self.dist_params[0][0].dtype
        smallest = max(torch.finfo(dtype).tiny for dtype in dtypes) ** 0.5
        below = int(math.log(smallest) / math.log(rate))
        span = below + below // 2 + 1
        if span < horizon and (custom or self._remembers):
            least = math.ceil(100 * smallest ** (1.5 / (horizon - 2 or 1))) / 100
            raise UnsupportedError(
                f"with a hidden state, {rate:g}**{horizon} is too small a weight for one backward "
                f"pass; use a rate of at least {least:g}, or a shorter horizon"
            )

        def undo_decay(_: int, cotangents: Cotangents) -> Cotangents:
            return [x if x is None else x / rate for x in cotangents]

        found: _Found = {}
        for steps in _windows(horizon, span):
            # Weights above 1 come last, since some simulators clamp large cotangents.
            origin = max(steps.start, steps.stop - 1 - below)
            part = slice(steps.start, steps.stop)
            powers = rate ** (weights.new_tensor(steps) - origin)
            total = _total(self.rewards[part], weights[:, part] * powers)
            changes: dict[Place, Change] = {"memory": undo_decay, **_detached(rule)}
            for (t, k), x in self._backward(total, range(steps.stop), changes, custom)[0].items():
                found[t, k] = found.get((t, k), 0) + (x.double() * rate ** (origin - t)).to(x.dtype)
        return found

    def _truncated(self, rule: BackwardRule, weights: Tensor, custom: bool) -> _Found:
        """A pass for each window, which stops at its first action. So each step of the simulator
        is passed once, and a backward pass that can run only once will do."""
        assert rule.truncate is not None
        horizon, remembers = len(self.dist_params), self._remembers
        windows = list(_windows(horizon, rule.truncate))
        found: _Found = {}
        remembered: Cotangents = ()
        # In order of time if memory allows: a tape's own buffers then hold no later cotangent.
        for steps in reversed(windows) if remembers else windows:
            first, end = steps.start, steps.stop
            total = _total(self.rewards[first:end], weights[:, first:end])
            if end < horizon:
                total = total + _inner(floats(self.memories[end]), remembered)
                total = total + _inner(floats(self.observations[end]), rule.closing_at(end))
                if self.bootstraps:
                    total = total + _total([self.bootstraps[end - 1]], weights[:, end - 1 : end])
            memory = self.gates.edges.get(("memory", first), []) if self.gates else []
            own, remembered = self._backward(total, steps, _detached(rule), custom, memory)
            found |= own
        return found

    def _backward(
        self,
        total: Tensor,
        steps: range,
        changes: dict[Place, Change],
        once: bool,
        others: Sequence[object] = (),
    ) -> tuple[_Found, Cotangents]:
        """The cotangents of the policy's outputs at `steps`, and those of `others`."""
        outputs, self.spent = self._outputs(steps), once
        if not outputs or not total.requires_grad:
            return {}, ()
        with (self.gates or Gates()).changing(changes):
            targets = [*outputs.values(), *others]
            found = torch.autograd.grad(total, targets, None, not once, allow_unused=True)  # type: ignore[arg-type]
        pairs = zip(outputs, found, strict=False)
        return {where: x for where, x in pairs if x is not None}, found[len(outputs) :]

    def _closing(self, rule: BackwardRule) -> dict[int, Cotangents]:
        """`rule.closing`, pulled back from the observations to the states."""
        if not (rule.truncate and self.gates and floats(rule.closing)):
            return {}
        return {
            t: pull_back(floats(self.observations[t]), rule.closing_at(t), edges)
            for t in range(rule.truncate, len(self.dist_params), rule.truncate)
            if (edges := self.gates.edges.get(("state", t)))
        }

    def _outputs(self, steps: range) -> _Found:
        parts = {(t, k): x for t in steps for k, x in enumerate(self.dist_params[t])}
        return {where: x for where, x in parts.items() if x.requires_grad}

    def _stacked(self, found: _Found) -> DistParams | None:
        by_step = [
            tuple(found[t, k] if (t, k) in found else torch.zeros_like(x) for k, x in enumerate(xs))
            for t, xs in enumerate(self.dist_params)
        ]
        return stack_steps(by_step) if found else None

    def _needs_gates(self, rule: BackwardRule) -> bool:
        return (
            rule.detach_observation or rule.record_norms or (rule.acts_on_state and self._remembers)
        )

    @property
    def _remembers(self) -> bool:
        return any(x.requires_grad for x in floats(self.memories[-1]))


def _detached(rule: BackwardRule, first: Change | None = None) -> dict[Place, Change]:
    def cut(step: int, cotangents: Cotangents) -> Cotangents:
        return [None] * len(first(step, cotangents) if first else cotangents)

    return {"observation": cut} if rule.detach_observation else {}


def _windows(horizon: int, length: int) -> Iterator[range]:
    return (range(first, min(first + length, horizon)) for first in range(0, horizon, length))


def _total(rewards: Sequence[Tensor], weights: Tensor) -> Tensor:
    """Only these steps enter the graph. Even a weight of 0 would send a pass through the others."""
    return (torch.stack([*rewards], 1).double() * weights).sum()


def _inner(parts: Sequence[Tensor], cotangents: Cotangents) -> Tensor | float:
    """A rule's cotangents may cover only the first trajectories."""
    pairs = zip(parts, cotangents, strict=False)
    return sum((x[: len(given)] * given).sum() for x, given in pairs if given is not None)
