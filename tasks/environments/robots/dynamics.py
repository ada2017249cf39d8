"""The mass matrix and the forces of a tree of links, by Newton's and Euler's equations.

Vectors are [trajectory, coordinate, link] in the world's axes, and the last coordinate points up.
A product with a table of zeros and ones sums or selects links, all at once.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ..base import GRAVITY
from .links import Link


class Pose(NamedTuple):
    rotation: Tensor
    """[trajectory, world's coordinate, link's coordinate, link]"""
    axes: Tensor
    """Of the hinges."""
    anchors: Tensor
    """From the parent's origin to the link's."""
    centres: Tensor
    """From the link's origin to its centre of mass."""
    height: Tensor
    """Of the torso's origin."""


class Motion(NamedTuple):
    velocity: Tensor
    """Of the centre of mass."""
    spin: Tensor


class Wrench(NamedTuple):
    force: Tensor
    torque: Tensor
    """About the centre of mass."""


class Skeleton(ABC):
    """A position is the torso's place and orientation, then the hinges' angles.

    A velocity is the torso's linear and angular velocity in the world's axes, then the hinges'.
    """

    LINEAR: ClassVar[tuple[int, ...]]
    """The coordinates along which a link can move."""
    ANGULAR: ClassVar[tuple[int, ...]]
    """The coordinates about which it can turn."""

    def __init__(self, links: Sequence[Link]) -> None:
        self.links, hinges, own = links, links[1:], np.eye(len(links))
        self.sizes = [len(self.LINEAR), len(self.ANGULAR), len(hinges)]
        self.masses = _table([x.mass for x in links])
        self.inertias = _table([x.inertia[np.ix_(self.ANGULAR, self.ANGULAR)] for x in links])
        self.axes = _table([np.take(x.axis, self.ANGULAR) / np.linalg.norm(x.axis) for x in hinges])
        self.low, self.high = _table([x.limits for x in hinges])
        self.springs, self.dampers = _table([(x.spring, x.damping) for x in hinges])
        self.up = _table([np.equal(self.LINEAR, 2)])

        parent = [own[x.parent] * (x.parent >= 0) for x in links]
        self.parent = _table(parent)
        """`x @ parent` gives each link its parent's value."""
        self.path = _table(np.linalg.inv(own - parent).round())
        """`x @ path` sums from the torso to each link, and `x @ path.T` over what it carries."""

        # The ground can touch each end of each capsule.
        touching = [(k, c, end) for k, x in enumerate(links) for c in x.capsules for end in c.ends]
        self.owner = _table([own[k] for k, _, _ in touching])
        self.radii = _table([capsule.radius for _, capsule, _ in touching])

        def fixed(vectors: Sequence[tuple[int, ArrayLike]]) -> Tensor:
            """Vectors that each turn with one link, for `rotation.flatten(-2) @ table`."""
            return _table([np.kron(np.take(x, self.LINEAR), own[k]) for k, x in vectors])

        self.anchors = fixed([(x.parent, x.anchor) for x in links])
        self.centres = fixed([(k, x.centre) for k, x in enumerate(links)])
        self.points = fixed([(k, end - links[k].centre) for k, _, end in touching])

    def to(self, like: Tensor) -> Self:
        """A copy whose tables have this tensor's dtype and device."""
        moved = copy.copy(self)
        vars(moved).update({k: x.to(like) for k, x in vars(self).items() if isinstance(x, Tensor)})
        return moved

    def pose(self, position: Tensor) -> Pose:
        rotation, axes = self.oriented(position)
        anchors, centres = (rotation.flatten(-2) @ x for x in (self.anchors, self.centres))
        return Pose(rotation, axes, anchors, centres, position[:, len(self.LINEAR) - 1, None])

    def motion(self, pose: Pose, velocity: Tensor) -> Motion:
        linear, angular, rates = velocity.split(self.sizes, -1)
        spin = torch.cat([angular[..., None], pose.axes * rates[..., None, :]], -1) @ self.path
        return Motion(linear[..., None] + self.swept(pose, spin), spin)

    def swept(self, pose: Pose, spin: Tensor) -> Tensor:
        """How fast these spins move each centre of mass, relative to the torso's origin."""
        origins = self.turn(spin @ self.parent, pose.anchors) @ self.path
        return origins + self.turn(spin, pose.centres)

    def on_joints(self, pose: Pose, wrench: Wrench) -> Tensor:
        """What a wrench on each link does to each entry of the velocity."""
        carried = wrench.force @ self.path.T
        torque = wrench.torque + self.moment(pose.centres, wrench.force)
        torque = (torque + self.moment(pose.anchors, carried) @ self.parent.T) @ self.path.T
        hinges = (pose.axes * torque[..., 1:]).sum(-2)
        return torch.cat([carried[..., 0], torque[..., 0], hinges], -1)

    def mass_matrix(self, pose: Pose) -> Tensor:
        """Row k is the momentum when entry k of the velocity is 1 and the others are 0."""
        size, like = sum(self.sizes), pose.height
        units = torch.eye(size, dtype=like.dtype, device=like.device)
        velocity, spin = self.motion(pose, units[:, None].expand(size, len(like), size))
        momentum = Wrench(self.masses * velocity, self.angular_momentum(pose, spin))
        return self.on_joints(pose, momentum).transpose(0, 1)

    def bias(self, pose: Pose, spin: Tensor) -> Wrench:
        """What each link needs, against gravity too, if the velocity is to stay as it is."""
        parents = spin @ self.parent
        origins = self.turn(parents, self.turn(parents, pose.anchors)) @ self.path
        centripetal = origins + self.turn(spin, self.turn(spin, pose.centres))
        return Wrench(self.masses * (centripetal + GRAVITY * self.up), torch.zeros_like(spin))

    def contact(
        self, pose: Pose, motion: Motion, ground: Callable[[Tensor, Tensor], Tensor]
    ) -> Wrench:
        """`ground` gives the force on points from their heights and velocities."""
        arms = pose.rotation.flatten(-2) @ self.points - self.radii * self.up
        centres = pose.height + pose.anchors[:, -1] @ self.path + pose.centres[:, -1]
        velocity = motion.velocity @ self.owner + self.turn(motion.spin @ self.owner, arms)
        force = ground(centres @ self.owner + arms[:, -1], velocity)
        return Wrench(force @ self.owner.T, self.moment(arms, force) @ self.owner.T)

    @abstractmethod
    def oriented(self, position: Tensor) -> tuple[Tensor, Tensor]:
        """The links' rotations and the hinges' axes."""

    @abstractmethod
    def moved(self, position: Tensor, displacement: Tensor) -> Tensor:
        """The position after a small displacement, which has the form of a velocity."""

    @abstractmethod
    def turn(self, spin: Tensor, arm: Tensor) -> Tensor:
        """The cross product of an angular and a linear vector."""

    @abstractmethod
    def moment(self, arm: Tensor, force: Tensor) -> Tensor:
        """The cross product of two linear vectors."""

    @abstractmethod
    def angular_momentum(self, pose: Pose, spin: Tensor) -> Tensor: ...

    @abstractmethod
    def shortened(self, level: Tensor, length: Tensor) -> Tensor:
        """Vectors along the ground, cut to at most this length."""


class PlanarSkeleton(Skeleton):
    """It stays in the plane of x and z. The torso's orientation is its pitch about y."""

    LINEAR, ANGULAR = (0, 2), (1,)

    def oriented(self, position: Tensor) -> tuple[Tensor, Tensor]:
        _, pitch, hinges = position.split(self.sizes, -1)
        angle = torch.cat([pitch, self.axes * hinges], -1) @ self.path
        cos, sin = angle.cos(), angle.sin()
        return torch.stack([cos, sin, -sin, cos], 1).unflatten(1, (2, 2)), self.axes

    def moved(self, position: Tensor, displacement: Tensor) -> Tensor:
        return position + displacement

    def turn(self, spin: Tensor, arm: Tensor) -> Tensor:
        x, z = arm.unbind(-2)
        return spin * torch.stack([z, -x], -2)

    def moment(self, arm: Tensor, force: Tensor) -> Tensor:
        (x, z), (forward, upward) = arm.split(1, -2), force.split(1, -2)
        return torch.sub(z * forward, x * upward)

    def angular_momentum(self, pose: Pose, spin: Tensor) -> Tensor:
        return self.inertias[0] * spin

    def shortened(self, level: Tensor, length: Tensor) -> Tensor:
        # `clamp` would give a point that is at rest in the air the slope of one that sticks.
        return torch.relu(level + length) - torch.relu(level - length) - length


class SpatialSkeleton(Skeleton):
    """The torso's orientation is a unit quaternion (x, y, z, w)."""

    LINEAR = ANGULAR = (0, 1, 2)

    def __init__(self, links: Sequence[Link]) -> None:
        super().__init__(links)
        # Rodrigues' formula: a hinge's rotation is along + cos(angle) across + sin(angle) around.
        axes = self.axes.numpy().T
        self.along = _table([np.outer(x, x) for x in axes]).movedim(-1, 0)
        self.across = _table([np.eye(3) - np.outer(x, x) for x in axes]).movedim(-1, 0)
        self.around = _table([np.cross(np.eye(3), x) for x in axes]).movedim(-1, 0)

    def oriented(self, position: Tensor) -> tuple[Tensor, Tensor]:
        angle = position[:, 7:, None, None]
        hinges = self.along + angle.cos() * self.across + angle.sin() * self.around
        frames = [rotation_matrix(position[:, 3:7])]
        for link, hinge in zip(self.links[1:], hinges.unbind(1), strict=True):
            frames.append(frames[link.parent] @ hinge)
        rotation = torch.stack(frames, -1)
        return rotation, _times(rotation[..., 1:], self.axes)

    def moved(self, position: Tensor, displacement: Tensor) -> Tensor:
        place, vector, scalar, hinges = position.split([3, 3, 1, self.sizes[2]], -1)
        shift, turn, swing = displacement.split(self.sizes, -1)
        half = 0.5 * turn
        quaternion = torch.cat(
            [
                vector + scalar * half + torch.linalg.cross(half, vector),
                scalar - (half * vector).sum(-1, keepdim=True),
            ],
            -1,
        )
        unit = quaternion * quaternion.square().sum(-1, keepdim=True).rsqrt()
        return torch.cat([place + shift, unit, hinges + swing], -1)

    def bias(self, pose: Pose, spin: Tensor) -> Wrench:
        """In space a hinge's axis turns with its parent, and a spinning link precesses."""
        spin_rate = self.turn(spin @ self.parent, spin) @ self.path
        force = super().bias(pose, spin).force + self.masses * self.swept(pose, spin_rate)
        gyroscopic = self.turn(spin, self.angular_momentum(pose, spin))
        return Wrench(force, self.angular_momentum(pose, spin_rate) + gyroscopic)

    def turn(self, spin: Tensor, arm: Tensor) -> Tensor:
        return self.moment(spin, arm)

    def moment(self, arm: Tensor, force: Tensor) -> Tensor:
        cross: Tensor = torch.linalg.cross(*torch.broadcast_tensors(arm, force), dim=-2)
        return cross

    def angular_momentum(self, pose: Pose, spin: Tensor) -> Tensor:
        in_link = _times(pose.rotation.transpose(1, 2), spin)
        return _times(pose.rotation, _times(self.inertias, in_link))

    def shortened(self, level: Tensor, length: Tensor) -> Tensor:
        # The floor keeps the derivatives finite at rest.
        inverse = level.square().sum(-2, keepdim=True).clamp(min=1e-12).rsqrt()
        return level * (length * inverse).clamp(max=1)


def rotation_matrix(quaternion: Tensor) -> Tensor:
    x, y, z, w = quaternion.unbind(-1)
    halves = [
        *(0.5 - y * y - z * z, x * y - z * w, x * z + y * w),
        *(x * y + z * w, 0.5 - x * x - z * z, y * z - x * w),
        *(x * z - y * w, y * z + x * w, 0.5 - x * x - y * y),
    ]
    return 2 * torch.stack(halves, -1).view(-1, 3, 3)


def _times(matrices: Tensor, vectors: Tensor) -> Tensor:
    """Each link's matrix times its vector."""
    return (matrices * vectors[..., None, :, :]).sum(-2)


def _table(entries: ArrayLike) -> Tensor:
    """From an entry for each link, hinge or point, which becomes the last dimension."""
    return torch.from_numpy(np.moveaxis(np.array(entries, float), 0, -1).copy())
