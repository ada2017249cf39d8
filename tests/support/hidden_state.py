"""Pure-looking simulators with a clock in a hiding place, and a loop to compare them with."""

import array
import collections
import ctypes
import io
import itertools
import math
import queue
import random
import threading

import numpy as np
import torch
from numerics import DEVICE, Springs, flat_gradient

from gradsweep.tasks.core.randomness import BatchKey, Purpose, Stream

TICKS = collections.Counter()


def in_a_buffer(make):
    def hide():
        cell = make()

        def tick():
            cell[0] += 1
            return int(cell[0])

        return tick

    return hide


def in_a_closure():
    steps = 0

    def tick():
        nonlocal steps
        steps += 1
        return steps

    return tick


class InSlots:
    __slots__ = ("steps",)

    def __init__(self):
        self.steps = 0

    def __call__(self):
        self.steps += 1
        return self.steps


class LeftOutOfThePickle(InSlots):
    def __getstate__(self):
        return None


def on(owner):
    owner.steps = 0

    def tick():
        owner.steps += 1
        return owner.steps

    return tick


def in_a_global():
    TICKS.clear()

    def tick():
        TICKS["steps"] += 1
        return TICKS["steps"]

    return tick


def in_a_queue():
    items = queue.SimpleQueue()
    return lambda: items.put(None) or items.qsize()


def in_a_file():
    file = io.StringIO()
    return lambda: file.write("x") and file.tell()


def deep_down():
    nest = [0] * 50 + [{"a": [[[[InSlots()]]]]}]
    return lambda: nest[50]["a"][0][0][0][0]()


def on_a_trusted_module():
    """No fingerprint looks here, so only the comparison with the user's code can tell."""
    math.steps = 0

    def tick():
        math.steps += 1
        return math.steps

    return tick


def gusts(draw):
    """Fires one step in four."""
    return lambda: 10**6 * (draw() < 0.25)


CLOCKS = {
    "NumPy array": in_a_buffer(lambda: np.zeros(1)),
    "array": in_a_buffer(lambda: array.array("i", [0])),
    "bytearray": in_a_buffer(lambda: bytearray(1)),
    "C memory": in_a_buffer(lambda: (ctypes.c_int * 1)()),
    "tensor behind NumPy": in_a_buffer(lambda: torch.zeros(1).numpy()),
    "deque": in_a_buffer(lambda: collections.deque([0])),
    "closure": in_a_closure,
    "slots": InSlots,
    "left out of the pickle": LeftOutOfThePickle,
    "class": lambda: on(type("Clock", (), {})),
    "function attribute": lambda: on(lambda: None),
    "thread-local": lambda: on(threading.local()),
    "global": in_a_global,
    "count": lambda: itertools.count(1).__next__,
    "iterator": lambda: iter(range(1, 10**6)).__next__,
    "generator": lambda: (k for k in range(1, 10**6)).__next__,
    "queue": in_a_queue,
    "file": in_a_file,
    "deep down": deep_down,
    "trusted module": on_a_trusted_module,
    "NumPy generator": lambda: gusts(np.random.default_rng(0).random),
    "Python generator": lambda: gusts(random.Random(1).random),
}
EFFECTS = {
    "push": lambda state, action: (state, action + 1),
    "flip": lambda state, action: (state, -action),
    "gradient only": lambda state, action: (state.detach(), action),
    "scaled gradient": lambda state, action: (state, 2 * action - action.detach()),
}


class Hidden(Springs):
    """From step `due` on, the `effect` applies. Unless it `resets`, the clock runs on for ever."""

    def __init__(self, clock, effect, due, resets):
        super().__init__()
        self.hide, self.effect, self.due, self.resets = CLOCKS[clock], EFFECTS[effect], due, resets
        self.tick = self.hide()

    def init(self, n, generator):
        self.tick = self.hide() if self.resets else self.tick
        return super().init(n, generator)

    def transition(self, state, action):
        if self.tick() >= self.due:
            state, action = self.effect(state, action)
        return super().transition(state, action)


def batch_loop(env, policy, *, horizon, trajectories, block, sigma=0.3):
    """Losses, score gradients with no baseline, and pathwise gradients. Each block runs once."""
    found = []
    for number, first in enumerate(range(0, trajectories, block)):
        draw = BatchKey(0, number, Purpose.GRADIENT, min(block, trajectories - first))
        generator = torch.Generator().manual_seed(draw.integer(Stream.START))
        state, costs, log_probs = env.init(draw.size, generator).to(DEVICE), [], []
        for noise in draw.normal(Stream.ACTIONS, horizon, env.action_size).to(DEVICE):
            action = policy(env.observe(state)) + sigma * noise
            mean = policy(env.observe(state).detach())
            log_probs.append(-((action.detach() - mean) / sigma).square().sum(1) / 2)
            state, reward, _ = env.transition(state, action)
            costs.append(-reward)
        losses, log_probs = sum(costs), sum(log_probs)
        for loss, log_prob in zip(losses, log_probs, strict=True):
            gradients = (flat_gradient(x, policy) for x in (loss.detach() * log_prob, loss))
            found.append([x.detach().cpu().numpy() for x in (loss, *gradients)])
    return [np.array(column) for column in zip(*found, strict=True)]
