"""Find a pure simulator that restarts itself at its time limit, and so hides where it ended.

A restart forgets the past. So when a trajectory times out, its last steps are taken again with
other actions, and an observation that no longer tells the two apart belongs to a new episode.
"""

from collections import deque
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from cachetools import LRUCache
from torch import Tensor

from .actor import Actor
from .env_adapters import EnvAdapter, PureEnv, Transition
from .randomness import BatchKey, Stream, preserved_globals, seed_globals
from .trees import Tree, tensors, tree_map

# An action may need this many steps to show in the observation, as a force does in a position.
REPLAYED_STEPS = 4
NUDGE = 0.05
ENOUGH_TIME_OUTS = 16
_SOUND = LRUCache[Hashable, Any](4)
"""Simulators that have passed and have not changed since. A training examines its own once."""


class _Taken(NamedTuple):
    state: Tree
    action: Tensor
    seed: int


@torch.no_grad()
def hides_time_outs(adapter: EnvAdapter, actor: Actor, key: BatchKey, steps: int) -> bool:
    """Whether it restarts at a time-out that comes within `steps` steps of a reset."""
    if not isinstance(adapter, PureEnv) or (source := adapter.may_restart(actor)) is None:
        return False
    if (known := (id(source), repr(getattr(source, "__dict__", None)), steps)) in _SOUND:
        return False
    with preserved_globals(actor.device):
        restarts = _restarts(adapter, actor, key, steps)
    if restarts is False:
        _SOUND[known] = source  # Held, so that no other object gets its id.
    return bool(restarts)


def _restarts(adapter: EnvAdapter, actor: Actor, key: BatchKey, steps: int) -> bool | None:
    """None if every episode ended in another way before that could be seen."""
    seed, rows = key.integer(Stream.GLOBAL_STEPS), key.count
    seed_globals(seed, actor.device)
    state, seen = adapter.start(key, actor)
    actor.inspect(seen, rows)
    first, memory = tree_map(Tensor.clone, seen), actor.initial_memory(rows)
    alive = torch.ones(rows, dtype=torch.bool, device=actor.device)
    recent = deque[_Taken](maxlen=REPLAYED_STEPS)
    counts: list[Tensor] = []
    time_outs = returned = 0
    for t, noise in enumerate(key.normal(Stream.ACTIONS, steps, adapter.width)):
        noise = noise.to(actor.device, actor.dtype)
        distribution, dist_params, memory = actor(seen, memory, rows)
        action = distribution.action(distribution.base.sample(dist_params, noise))
        recent.append(_Taken(state, action, (seed + t + 1) % 2**32))
        step = _take(adapter, actor, recent[-1])
        if step.timed_out is None:
            return False
        if (due := alive & step.timed_out).any():
            # An observation that no action moves, such as a clock, shows only its first value.
            back = ~_differ(step.observation, first).any(1) & _differ(seen, first).any(1)
            time_outs, returned = time_outs + int(due.sum()), returned + int(back[due].sum())
            counts.append(_entries_forgotten(adapter, actor, recent, seen, step, due))
        alive &= ~step.done
        if not alive.any() or time_outs >= ENOUGH_TIME_OUTS:
            break
        state, seen = adapter.restart_ended(step, recent[-1].state)
    if not time_outs:
        return False if alive.any() else None
    # A restart may spare some entries. A limit, such as the floor, may also make an entry forget,
    # but hardly in many rows at just that step.
    moved, forgotten = torch.stack(counts).sum(0)
    most = 2 * forgotten.sum() >= moved.sum() > 0
    always = (forgotten == moved) & (moved >= max(ENOUGH_TIME_OUTS, time_outs) / 2)
    return bool(most or always.any()) or returned == time_outs


def _entries_forgotten(
    adapter: EnvAdapter,
    actor: Actor,
    recent: deque[_Taken],
    before: Tree,
    last: Transition,
    due: Tensor,
) -> Tensor:
    """For each entry: in how many rows other actions moved it, and in how many that was lost."""
    state, seen = recent[0].state, before
    for k, (_, action, seed) in enumerate(recent, 1):  # Unlike nudges, which cannot cancel.
        with torch.set_grad_enabled(len(recent) == 1):
            step = _take(adapter, actor, _Taken(state, _another(action, NUDGE / k), seed))
        state, seen, moved = step.state, step.observation, _differ(seen, before)
    assert step.timed_out is not None
    rows, equal = due & step.timed_out, ~_differ(seen, last.observation)
    if any(x.requires_grad for x in tensors(seen)):
        # No step came before, but the graph says that the action should show somewhere. A delay
        # or a limit may hide it all the same, and then does so in rows that go on, too.
        equal = equal.all(1, keepdim=True)
        moved = torch.ones_like(moved) & ~equal[~last.done].any()
    return torch.stack([moved, moved & equal])[:, rows].sum(1)


def _take(adapter: EnvAdapter, actor: Actor, taken: _Taken) -> Transition:
    """On copies, since the user's code may write into its arguments."""
    seed_globals(taken.seed, actor.device)
    state, action = tree_map(Tensor.clone, (taken.state, taken.action))
    return adapter.step(state, action, actor)


def _another(action: Tensor, nudge: float) -> Tensor:
    """A little towards 0, which keeps it within bounds. A choice is swapped for a neighbour's."""
    if not action.is_floating_point():
        return action.roll(1, 0)
    return torch.where(action < 0, action + nudge, action - nudge).requires_grad_()


def _differ(first: Tree, second: Tree) -> Tensor:
    """[trajectory, entry]"""
    pairs = zip(tensors(first), tensors(second), strict=True)
    return torch.cat([(x != y).reshape(len(x), -1) for x, y in pairs if x.ndim], 1)
