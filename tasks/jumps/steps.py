"""A rollout's steps as functions with their inputs, so that each can run again on other inputs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends.choice import is_long, may_run_natively
from ..backends.eager import AutogradRollout
from ..backends.recording.step import RecordedStep
from ..compiler.program import Program, aten, renamed, slots_in
from ..compiler.recorder import Tracer
from ..compiler.sources import users_line
from ..core.actor import Actor
from ..core.env_adapters import EnvAdapter, Transition
from ..core.problem import Problem
from ..core.step import Start
from ..core.torch_private import inside_custom_function
from ..core.trees import Tree, tensors
from .native_steps import SwitchingStep, switching_step
from .switches import WRAPPING, Switch, can_switch, named_switch, switch_of


class Site(NamedTuple):
    """All calls of one switching operation on one line."""

    source: str
    operation: str


Switching = tuple[list[tuple[str, Switch | None]], Sequence[Tensor]]
"""A step's operations by their lines. Then its outputs: the next state, and what can be seen."""


class StepCall(NamedTuple):
    function: Callable[[Sequence[Tensor]], Switching]
    inputs: Sequence[Tensor]
    states: int
    """How many of the outputs are the state."""
    movable: Sequence[int]
    """The inputs that actions move."""
    alive: Tensor
    unmoved: Switching | None = None
    """What the function gives for these inputs, if that is known."""

    def run(self, moved: Mapping[int, Tensor]) -> tuple[dict[Site, Switch], Sequence[Tensor]]:
        """The switches, with levels [trajectory, entry], and the outputs, with `moved` inputs."""
        inputs = [moved[k].reshape(x.shape) if k in moved else x for k, x in enumerate(self.inputs)]
        calls, outputs = self.unmoved if self.unmoved and not moved else self.function(inputs)
        found: dict[Site, list[Switch]] = {}
        for source, switch in calls:
            if switch and (level := self.by_row(switch.level)) is not None:
                site = Site(source, switch.operation)
                found.setdefault(site, []).append(switch._replace(level=level))
        joined = {
            site: calls[0]._replace(level=torch.cat([x.level for x in calls], 1))
            for site, calls in found.items()
        }
        return joined, outputs

    def by_row(self, x: Tensor) -> Tensor | None:
        """[trajectory, entry], or None for a tensor that the trajectories share."""
        rows = len(self.alive)
        return x.reshape(rows, -1) if x.ndim and x.numel() and len(x) % rows == 0 else None

    def results_at(self, site: Site, outputs: Sequence[Tensor]) -> Tensor:
        """The outputs in which a jump at this site would matter, side by side."""
        counted = outputs[self.states :] if site.operation in WRAPPING else outputs
        return torch.cat([x.double() for x in map(self.by_row, counted) if x is not None], 1)


def _interpreted(program: Program, inputs: Sequence[Tensor]) -> Switching:
    inputs = [x.clone() for x in inputs] if program.mutates else inputs
    values, calls = dict(zip(program.arguments, inputs, strict=True)), []
    for step in (x for x in program.operations if x.makes):
        func, (args, kwargs) = step.func, renamed((step.args, step.kwargs), values.__getitem__)
        calls.append((step.source, switch_of(func, args, kwargs)))
        # A comparison of a detached value jumps all the same.
        output = args[0] if func is aten.detach.default else func(*args, **kwargs)
        values.update(zip(step.makes, tensors(output), strict=False))
    return calls, [values[slot] for slot in slots_in(program.outputs)]


def _compiled(native: SwitchingStep, inputs: Sequence[Tensor]) -> Switching:
    switches, (*carry, _, reward) = native.run(inputs)
    return [(x.source, switch_of(x.func, x.args, x.kwargs)) for x in switches], [*carry, reward]


def _traced(traced: Any, inputs: Sequence[Tensor]) -> Switching:
    found, count, calls = traced.with_levels(*inputs), len(traced.names) + 3, []
    for (source, name), x in zip(traced.switches.sites, found[count:], strict=True):
        along = [-1] * name.startswith("arg")
        calls.append((source, named_switch(name, *x.unbind(-1), *along)))
    seen = traced.reset.observe(dict(zip(traced.names, found, strict=False)))
    return calls, [*found[:count], *tensors(seen)]


def _may_switch(program: Program) -> bool:
    switching = (x for x in program.operations if can_switch(x.func, x.kwargs))
    return any(program.layouts[slot].dtype.is_floating_point for x in switching for slot in x.reads)


@torch.no_grad()
def recorded_steps(problem: Problem, step: RecordedStep, start: Start) -> list[StepCall]:
    """A rollout by the recording, or no steps if nothing in it can switch."""
    if not _may_switch(step.simulator.program):
        return []
    carry, memory = map(tensors, start.begin(problem.actor))
    states, parts = len(tensors(start.state)), len(step.policy.result[0])
    fixed, calls = [*problem.actor.weights.values(), *step.policy.constants], list[StepCall]()
    # The sample is left out of the outputs, and a terminal value out of the program.
    program, constants = step.simulator.program, step.simulator.constants
    program = replace(program, outputs=(*program.outputs[:-2], program.outputs[-1]))
    compiles = is_long(program) and may_run_natively(problem)
    for t, noise in enumerate(start.noise):
        decided = step.policy.program.module(*carry[states:-1], *memory, *fixed)
        inputs = [*carry, *decided[:parts], noise]
        movable = [k for k in range(states if t else 0) if inputs[k].is_floating_point()]
        movable.append(len(carry) + parts)
        if compiles and (native := switching_step(step.simulator, inputs)):
            function = partial(_compiled, native)
        else:
            function, inputs = partial(_interpreted, program), [*inputs, *constants]
        _, outputs = unmoved = function(inputs)
        calls.append(StepCall(function, inputs, states, movable, carry[-1], unmoved))
        carry, memory = [*outputs[:-1]], decided[parts:]
    return calls


def traced_steps(traced: Any, rollout: AutogradRollout) -> list[StepCall]:
    """A rollout of a step that another library has traced."""
    function, states, calls = partial(_traced, traced), len(traced.names), list[StepCall]()
    steps = zip(rollout.carries, rollout.distributions, rollout.samples, strict=True)
    for t, (carry, distribution, sample) in enumerate(steps):
        inputs = [*(carry.state[name] for name in traced.names), distribution.action(sample)]
        movable = [k for k, x in enumerate(inputs) if x.is_floating_point() and (t or k == states)]
        calls.append(StepCall(function, inputs, states, movable, carry.alive))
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
        with _Follower() as tracer:
            step = self.adapter.step(state, action, actor)
        alive = self.alive if self.calls else torch.ones_like(step.done)
        self.alive: Tensor = alive & ~step.done
        outputs = tracer.slot(tensors((step.state, step.reward, step.done, step.observation)))
        program = Program((*tracer.arguments,), (*tracer.steps,), (*outputs,), tracer.layouts)
        function, states = partial(_interpreted, program), len(tensors(step.state))
        idle: Switching | None = None if _may_switch(program) else ([], [])
        self.calls.append(StepCall(function, tracer.read, states, tracer.movable, alive, idle))
        return step


class _Follower(Tracer):
    """Unlike a recording, it refuses nothing: a result that it cannot follow becomes an input."""

    def __init__(self) -> None:
        super().__init__((), user_code=False)
        self.movable: list[int] = []
        self.read: list[Tensor] = []
        """Each input as it was before the step could write into it."""

    def slot(self, x: Any) -> Any:
        if isinstance(x, Tensor) and id(x) not in self.slots:
            self.movable += [len(self.read)] * (not x.is_leaf)
            self.read.append(x.detach().clone())
        return super().slot(x)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, random = kwargs or {}, torch.Tag.nondeterministic_seeded in func.tags
        if random or "empty" in func.__name__ or inside_custom_function():
            output = func(*args, **kwargs)
            for x in tensors(output):
                self.slots.pop(id(x), None)
            return output
        self.source = users_line(built_in=True) if can_switch(func, kwargs) else ""
        return self._run(func, args, kwargs)

    def _results(self, func: Any, output: Any) -> Any:
        return super()._results(func, output if isinstance(output, Tensor) else tensors(output))
