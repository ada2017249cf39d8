"""The steps of a JAX environment, so that the search can run each again on other inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..adapters.jax.physics import Step
from ..backends.simulator import Simulator
from ..compiler.program import Program
from ..core.randomness import BatchKey
from ..core.trees import tensors
from .steps import Site, StepCall
from .switches import Switch


@dataclass(frozen=True)
class _JaxCall(StepCall):
    physics: Step
    may_switch = True

    def run(self, moved: Mapping[int, Tensor]) -> tuple[dict[Site, Switch], Sequence[Tensor]]:
        physics, count = self.physics, self.states + 3
        inputs = [moved.get(k, x).reshape(x.shape) for k, x in enumerate(self.inputs)]
        found = physics.with_levels(*inputs)
        switches: dict[Site, Switch] = {}
        for (source, operation, periodic), x in zip(
            physics.switches.sites, found[count:], strict=True
        ):
            site, level = Site(source, operation), x.reshape(len(x), -1)
            if site in switches:
                level = torch.cat([switches[site].level, level], 1)
            switches[site] = Switch(operation, level, periodic)
        seen = physics.reset.observe(dict(zip(physics.names, found, strict=False)))
        return switches, [*found[:count], *tensors(seen)]


@torch.no_grad()
def jax_steps(simulator: Simulator, physics: Step, key: BatchKey) -> list[StepCall]:
    """A rollout, or no steps if nothing in it can switch."""
    problem, calls = simulator.problem, list[StepCall]()
    if not physics.switches.can_switch:
        return calls
    rollout, nothing = simulator.eager.run(problem.start(key)), Program((), (), (), {})
    steps = zip(rollout.carries, rollout.distributions, rollout.samples, strict=True)
    for t, (carry, distribution, sample) in enumerate(steps):
        inputs = [*(carry.state[name] for name in physics.names), distribution.action(sample)]
        states = len(physics.names)
        movable = [k for k, x in enumerate(inputs) if x.is_floating_point() and (t or k == states)]
        calls.append(_JaxCall(nothing, states, inputs, movable, carry.alive, physics))
    return calls
