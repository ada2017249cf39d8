"""A rollout's steps as programs with their inputs, so that each can run again on other inputs."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends.recording.step import RecordedStep
from ..compiler.jets import EagerMode
from ..compiler.program import Operation, Program, Slot, aten, renamed, slots_in
from ..core.actor import Actor
from ..core.env_adapters import EnvAdapter, Transition
from ..core.problem import Problem
from ..core.step import Start
from ..core.torch_private import inside_custom_function
from ..core.trees import Tree, tensors
from ..tools.switches import WRAPPING, Switch, switch_of, users_line


class Site(NamedTuple):
    """All calls of one switching operation on one line."""

    source: str
    operation: str


@dataclass(frozen=True)
class StepCall:
    program: Program
    """Its outputs are the next state, and then what can be seen: the reward, ends, observation."""
    states: int
    """How many of the outputs are the state."""
    sources: Sequence[str]
    """The line of each switch, in the program's order."""
    inputs: Sequence[Tensor]
    movable: Sequence[int]
    """The inputs that actions move."""
    alive: Tensor

    def run(self, moved: Mapping[int, Tensor]) -> tuple[dict[Site, Switch], Sequence[Tensor]]:
        """The switches, with levels [trajectory, entry], and the outputs, with `moved` inputs."""
        inputs = [moved.get(k, x).reshape(x.shape) for k, x in enumerate(self.inputs)]
        inputs = [x.clone() for x in inputs] if self.program.mutates else inputs
        values, sources = dict(zip(self.program.arguments, inputs, strict=True)), iter(self.sources)
        found: dict[Site, list[Switch]] = {}
        for func, args, kwargs, results in self.program.operations:
            args, kwargs = renamed((args, kwargs), values.__getitem__)
            if switch := switch_of(func, args, kwargs):
                site = Site(next(sources), switch.operation)
                if (level := self.by_row(switch.level)) is not None:
                    found.setdefault(site, []).append(switch._replace(level=level))
            # A comparison of a detached value jumps all the same.
            output = args[0] if func is aten.detach.default else func(*args, **kwargs)
            values.update(zip(slots_in(results), tensors(output), strict=False))
        joined = {
            site: calls[0]._replace(level=torch.cat([x.level for x in calls], 1))
            for site, calls in found.items()
        }
        return joined, [values[slot] for slot in slots_in(self.program.outputs)]

    def by_row(self, x: Tensor) -> Tensor | None:
        """[trajectory, entry], or None for a tensor that the trajectories share."""
        rows = len(self.alive)
        return x.reshape(rows, -1) if x.ndim and x.numel() and len(x) % rows == 0 else None

    def results_at(self, site: Site, outputs: Sequence[Tensor]) -> Tensor:
        """The outputs in which a jump at this site would matter, side by side."""
        counted = outputs[self.states :] if site.operation in WRAPPING else outputs
        return torch.cat([x.double() for x in map(self.by_row, counted) if x is not None], 1)


@torch.no_grad()
def recorded_steps(problem: Problem, step: RecordedStep, start: Start) -> list[StepCall]:
    """A rollout by the recording, or no steps if nothing in it can switch."""
    if not step.simulator.switch_lines:
        return []
    carry, memory = map(tensors, start.begin(problem.actor))
    states, parts = len(tensors(start.state)), len(step.policy.result[0])
    fixed, calls = [*problem.actor.weights.values(), *step.policy.constants], []
    # The sample is left out of the outputs, and a terminal value out of the program.
    program, constants = step.simulator.program, step.simulator.constants
    program = replace(program, outputs=(*program.outputs[:-2], program.outputs[-1]))
    for t, noise in enumerate(start.noise):
        decided = step.policy.program.module(*carry[states:-1], *memory, *fixed)
        inputs = [*carry, *decided[:parts], noise, *constants]
        movable = [k for k in range(states if t else 0) if inputs[k].is_floating_point()]
        movable.append(len(carry) + parts)
        calls.append(
            StepCall(program, states, step.simulator.switch_lines, inputs, movable, carry[-1])
        )
        carry, memory = step.simulator.program.module(*inputs)[:-2], decided[parts:]
    return calls


@contextmanager
def watched_steps(problem: Problem) -> Iterator[list[StepCall]]:
    """Gives the steps of the first rollout that the user's code makes inside."""
    watched: Any = _WatchedEnv(problem.adapter, problem.settings.horizon)
    problem.stepper.adapter = watched
    try:
        yield watched.calls
    finally:
        problem.stepper.adapter = problem.adapter


class _WatchedEnv:
    def __init__(self, adapter: EnvAdapter, steps: int) -> None:
        self.adapter, self.steps, self.calls = adapter, steps, list[StepCall]()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.adapter, name)

    def step(self, state: Tree, action: Tensor, actor: Actor) -> Transition:
        if len(self.calls) == self.steps:
            return self.adapter.step(state, action, actor)
        with _Tracer() as tracer:
            step = self.adapter.step(state, action, actor)
        alive = self.alive if self.calls else torch.ones_like(step.done)
        self.alive: Tensor = alive & ~step.done
        outputs = tracer.slots(tensors((step.state, step.reward, step.done, step.observation)))
        program = Program(tuple(tracer.inputs), tuple(tracer.operations), tuple(outputs), {})
        inputs, states = list(tracer.inputs.values()), len(tensors(step.state))
        self.calls.append(StepCall(program, states, tracer.sources, inputs, tracer.movable, alive))
        return step


class _Tracer(EagerMode):
    """Unlike a recording, it refuses nothing: a result that it cannot follow becomes an input."""

    def __init__(self) -> None:
        super().__init__()
        self.operations: list[Operation] = []
        self.sources: list[str] = []
        self.inputs: dict[Slot, Tensor] = {}
        self.movable: list[int] = []
        self._named: dict[int, Slot] = {}
        self._held: list[Tensor] = []  # Holding a tensor keeps its id from being reused.

    def slots(self, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return [self.slots(part) for part in x] if isinstance(x, list | tuple) else x
        if id(x) not in self._named:
            self.movable += [len(self.inputs)] * (x.grad_fn is not None)
            self.inputs[self._name(x)] = x.detach().clone()
        return self._named[id(x)]

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        random = torch.Tag.nondeterministic_seeded in func.tags
        if random or "empty" in func.__name__ or inside_custom_function():
            output = func(*args, **kwargs)
            for x in tensors(output):
                self._named.pop(id(x), None)
            return output
        arguments = self.slots(args), {name: self.slots(x) for name, x in kwargs.items()}
        if switch_of(func, args, kwargs):
            self.sources.append(users_line(built_in=True))
        output = func(*args, **kwargs)
        if results := [self._name(x) for x in tensors(output)]:
            self.operations.append(Operation(func, *arguments, results))
        return output

    def _name(self, x: Tensor) -> Slot:
        self._held.append(x)
        self._named[id(x)] = slot = Slot(len(self._held))
        return slot
