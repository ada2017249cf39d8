from typing import ClassVar

import torch
from pydantic.dataclasses import dataclass
from torch import Tensor

from .base import CHECKED, GRAVITY, NonNegative, Positive, Step, endless, uniform

SUBSTEPS = 4
STROKE = 0.1  # How far the leg can extend or retract.
LEG_RATE = 20.0  # The leg closes on its commanded length at this rate, per second.


@dataclass(config=CHECKED)
class Hopper:
    """Keep a unit mass at the height `target` by hopping on a leg whose length the action sets.

    The state is the height (0 when the relaxed leg touches the ground), its velocity and the leg's
    extension. The ground pushes with stiffness * depth * (1 + dissipation * depth rate), and never
    pulls. The integrator is stable up to a stiffness of about 1e5 at the default timestep.
    """

    stiffness: NonNegative = 1000.0
    dissipation: NonNegative = 0.1
    target: NonNegative = 0.3
    action_cost: NonNegative = 0.001
    timestep: Positive = 0.02

    action_size: ClassVar[int] = 1

    def init(self, n: int, generator: torch.Generator) -> Tensor:
        height, velocity = uniform(n, 2, generator).unbind(-1)
        return torch.stack([0.1 + 0.05 * height, 0.5 * velocity, torch.zeros_like(height)], -1)

    def observe(self, state: Tensor) -> Tensor:
        height, velocity, leg = state.unbind(-1)
        return torch.stack([height / STROKE, velocity, leg / STROKE], -1)

    def transition(self, state: Tensor, action: Tensor) -> Step:
        height, velocity, leg = state.unbind(-1)
        command = STROKE * action[:, 0].tanh()
        substep = self.timestep / SUBSTEPS
        for _ in range(SUBSTEPS):
            leg_velocity = LEG_RATE * (command - leg)
            loading = torch.relu(1 + self.dissipation * (leg_velocity - velocity))
            ground = self.stiffness * torch.relu(leg - height) * loading
            velocity = velocity + substep * (ground - GRAVITY)
            height = height + substep * velocity
            leg = leg + substep * leg_velocity
        cost = (height - self.target).square() + self.action_cost * action[:, 0].square()
        return endless(torch.stack([height, velocity, leg], -1), cost)
