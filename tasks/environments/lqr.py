from typing import Annotated

import numpy as np
import torch
from numpy.typing import ArrayLike
from pydantic import Field
from pydantic.dataclasses import dataclass
from torch import Tensor, nn

from ..core.autograd import flattened
from ..policies import Linear, OpenLoop
from ..spec.settings import Whole
from .base import CHECKED, NonNegative, Positive, Step, endless

VELOCITY_COST = 0.1


@dataclass(config=CHECKED)
class LQR:
    """Bring a ring of unit masses, joined by springs, to rest at 0. Exact answers are known.

    The state is the positions, then the velocities: normal around (1, 0) with std `spread`. Each
    mass has its own action. The `exact_` methods take a `linear` or `open_loop` policy and return
    float64 values that `analyze` estimates.
    """

    masses: Annotated[Whole, Field(ge=1)] = 2
    stiffness: NonNegative = 1.0
    action_cost: NonNegative = 0.1
    spread: NonNegative = 0.5
    timestep: Positive = 0.05

    @property
    def action_size(self) -> int:
        return self.masses

    def init(self, n: int, generator: torch.Generator) -> Tensor:
        noise = torch.randn(n, 2 * self.masses, generator=generator, dtype=torch.float64)
        return self._mean_start() + self.spread * noise

    def observe(self, state: Tensor) -> Tensor:
        return state

    def transition(self, state: Tensor, action: Tensor) -> Step:
        position, velocity = state.chunk(2, -1)
        stretch = position.roll(1, -1) + position.roll(-1, -1) - 2 * position
        velocity = velocity + self.timestep * (action + self.stiffness * stretch)
        position = position + self.timestep * velocity
        cost = (
            position.square()
            + VELOCITY_COST * velocity.square()
            + self.action_cost * action.square()
        )
        return endless(torch.cat([position, velocity], -1), cost.sum(-1))

    def exact_loss(
        self, policy: nn.Module, *, horizon: int, sigma: float, discount: float = 1.0
    ) -> float:
        return self._expectation(policy, horizon, sigma, discount)[0].item()

    @torch.enable_grad()
    def exact_gradient(
        self, policy: nn.Module, *, horizon: int, sigma: float, discount: float = 1.0
    ) -> Tensor:
        loss, parameters = self._expectation(policy, horizon, sigma, discount)
        return _flat_gradient(loss, parameters).detach()

    @torch.enable_grad()
    def exact_curvature(
        self,
        policy: nn.Module,
        direction: Tensor | ArrayLike,
        *,
        horizon: int,
        sigma: float,
        discount: float = 1.0,
    ) -> float:
        """v'Hv for v = `direction`, which is not normalised here."""
        values = direction.cpu() if isinstance(direction, Tensor) else np.array(direction)
        vector = torch.as_tensor(values, dtype=torch.float64)
        loss, parameters = self._expectation(policy, horizon, sigma, discount)
        slope = _flat_gradient(loss, parameters) @ vector
        return (_flat_gradient(slope, parameters) @ vector).item()

    def _mean_start(self) -> Tensor:
        return (torch.arange(2 * self.masses) < self.masses).double()

    def _expectation(
        self, policy: nn.Module, horizon: int, sigma: float, discount: float
    ) -> tuple[Tensor, list[Tensor]]:
        """The mean loss and the leaves it depends on, from a Gaussian passed through the dynamics.

        Under a linear map the state stays `mean + z @ root` for standard normal z. Each action's
        noise adds rows to `root`, and a quadratic cost averages to its sum over all these rows.
        """
        if not isinstance(policy, Linear | OpenLoop):
            found = type(policy).__name__
            raise TypeError(f"exact values need a linear or open_loop policy, found {found}")
        leaves = {
            name: p.detach().cpu().double().requires_grad_(p.requires_grad)
            for name, p in policy.named_parameters()
        }
        size = 2 * self.masses
        no_feedback = torch.zeros(self.masses, size, dtype=torch.float64)
        gain = leaves.get("weight", no_feedback)
        offsets = leaves.get("actions", leaves.get("bias", no_feedback[:, 0])[None])
        noise = sigma * torch.eye(self.masses, dtype=torch.float64)

        mean = self._mean_start()[None]
        root = self.spread * torch.eye(size, dtype=torch.float64)
        loss = torch.zeros((), dtype=torch.float64)
        for t in range(horizon):
            offset = offsets[min(t, len(offsets) - 1)]
            states = torch.cat([mean, root, no_feedback])
            actions = torch.cat([mean @ gain.T + offset, root @ gain.T, noise])
            states, rewards, _ = self.transition(states, actions)
            loss = loss - discount**t * rewards.sum()
            mean, root = states[:1], states[1:]
        return loss, [leaf for leaf in leaves.values() if leaf.requires_grad]


def _flat_gradient(output: Tensor, parameters: list[Tensor]) -> Tensor:
    return flattened(torch.autograd.grad(output, parameters, create_graph=True), parameters)
