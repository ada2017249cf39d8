"""What drives a skeleton: motors, joint limits and the ground, and the integrator."""

from functools import partial
from typing import Annotated, ClassVar

import torch
from pydantic import Field
from pydantic.dataclasses import dataclass
from torch import Tensor

from ...spec.settings import Whole
from ..base import CHECKED, NonNegative, Positive
from .dynamics import Skeleton, Wrench

STRENGTH = 200.0  # A motor's torque at an action of 1.
LIMIT_SPRING = 1000.0
LIMIT_DAMPER = 10.0  # As in the published tasks, it acts inside the limits too.


@dataclass(config=CHECKED)
class Robot:
    """At depth d the ground pushes a point up with d * (stiffness + dissipation * sinking speed).

    It resists sliding with grip * speed, up to friction * stiffness * d. `damping` scales the
    damping of all joints.
    """

    stiffness: NonNegative = 2e4
    friction: NonNegative = 1.0
    substeps: Annotated[Whole, Field(ge=1)] = 16
    dissipation: NonNegative = 1e3
    grip: NonNegative = 1e3
    damping: NonNegative = 1.0
    timestep: Positive = 1 / 60

    skeleton: ClassVar[Skeleton]
    armature: ClassVar[list[float]]
    """The inertia that is added to each entry of the velocity."""
    drag: ClassVar[float]
    """The damping of the torso."""

    def simulate(self, position: Tensor, velocity: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """One timestep of semi-implicit Euler. All substeps use the first one's mass matrix."""
        skeleton, substep = self.skeleton.to(position), self.timestep / self.substeps
        armature = position.new_tensor(self.armature)
        identity = torch.eye(len(armature), dtype=position.dtype, device=position.device)
        mass = skeleton.mass_matrix(skeleton.pose(position)) + armature * identity
        # `cholesky` would raise for the whole batch if one trajectory had become NaN.
        inverse = torch.cholesky_solve(identity, torch.linalg.cholesky_ex(mass).L)
        motors = STRENGTH * action
        for _ in range(self.substeps):
            forces = self._forces(skeleton, position, velocity, motors)
            velocity = velocity + substep * (inverse @ forces[..., None])[..., 0]
            position = skeleton.moved(position, substep * velocity)
        return position, velocity

    def _forces(
        self, skeleton: Skeleton, position: Tensor, velocity: Tensor, motors: Tensor
    ) -> Tensor:
        pose = skeleton.pose(position)
        motion = skeleton.motion(pose, velocity)
        contact = skeleton.contact(pose, motion, partial(self._ground, skeleton))
        bias = skeleton.bias(pose, motion.spin)
        net = Wrench(contact.force - bias.force, contact.torque - bias.torque)

        hinges = motors.shape[-1]
        angle, torso, rate = position[:, -hinges:], velocity[:, :-hinges], velocity[:, -hinges:]
        limits = LIMIT_SPRING * (angle.clamp(skeleton.low, skeleton.high) - angle)
        dampers = self.damping * (skeleton.dampers + LIMIT_DAMPER)
        torque = motors + limits - skeleton.springs * angle - dampers * rate
        drag = -self.damping * self.drag * torso
        return skeleton.on_joints(pose, net) + torch.cat([drag, torque], -1)

    def _ground(self, skeleton: Skeleton, height: Tensor, velocity: Tensor) -> Tensor:
        depth, sliding, rising = torch.relu(-height)[:, None], velocity[:, :-1], velocity[:, -1:]
        push = depth * (self.stiffness + self.dissipation * torch.relu(-rising))
        hold = skeleton.shortened(-self.grip * sliding, self.friction * self.stiffness * depth)
        return torch.cat([hold, push], 1)
