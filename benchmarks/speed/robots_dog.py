"""A quadruped in maximal coordinates, written after the compiler was tuned, and its peer in JAX.

Each of its nine bodies has a position and a quaternion of its own, and stiff springs hold them
together. It is a module with buffers, its state is a named tuple, and it has no matrix at all.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

# The torso, four thighs and four shins. Every hinge turns about y.
PARENT = [0, 0, 0, 0, 1, 2, 3, 4]
MASS, INERTIA = [8.0, *[1.0] * 8], [0.3, *[0.02] * 8]
HALF, PAW = 0.12, 0.03
"""Half of a link's length, and the radius of a paw."""
HIPS = [(x, y, 0) for x in (0.25, -0.25) for y in (0.15, -0.15)]
STANCE = [0.5] * 4 + [-1.0] * 4
SPRING, DAMPER, ALIGNING, TWIST_DAMPER, POSTURE, STRENGTH = 2e4, 50.0, 300.0, 1.0, 40.0, 10.0


class Bodies(NamedTuple):
    """[trajectory, body, coordinate]. A quaternion is (w, x, y, z)."""

    position: torch.Tensor
    quaternion: torch.Tensor
    velocity: torch.Tensor
    spin: torch.Tensor


def multiply(a, b):
    (aw, ax, ay, az), (bw, bx, by, bz) = a.unbind(-1), b.unbind(-1)
    parts = (
        aw * bw - ax * bx - ay * by - az * bz,
        aw * bx + ax * bw + ay * bz - az * by,
        aw * by - ax * bz + ay * bw + az * bx,
        aw * bz + ax * by - ay * bx + az * bw,
    )
    return torch.stack(parts, -1)


def rotate(quaternion, vector):
    w, u = quaternion[..., :1], quaternion[..., 1:]
    twice = 2 * torch.cross(u, vector.expand_as(u), dim=-1)
    return vector + w * twice + torch.cross(u, twice, dim=-1)


class Dog(nn.Module):
    action_size = 8

    def __init__(self, substeps=16):
        super().__init__()
        self.substeps, self.timestep = substeps, 1 / 60
        tables = {
            "mass": np.array(MASS)[:, None],
            "inertia": np.array(INERTIA)[:, None],
            "anchors": HIPS + [(0, 0, -HALF)] * 4,
            "stance": STANCE,
            "axes": np.eye(3),
        }
        for name, table in tables.items():
            self.register_buffer(name, torch.tensor(table, dtype=torch.get_default_dtype()))
        self.register_buffer("parent", torch.tensor(PARENT))

    def init(self, n, generator):
        """Standing, with each body a little in motion."""
        pitch = torch.tensor([0.0] + [0.5] * 4 + [-0.5] * 4).to(self.mass)
        quaternion = torch.stack([(pitch / 2).cos(), 0 * pitch, (pitch / 2).sin(), 0 * pitch], 1)
        position = [0.47 * self.axes[2]]
        for k, parent in enumerate(PARENT):
            hinge = position[parent] + rotate(quaternion[parent], self.anchors[k])
            position.append(hinge - rotate(quaternion[k + 1], HALF * self.axes[2]))
        motion = 0.1 * torch.randn(2, n, 9, 3, generator=generator, dtype=torch.float64)
        poses = (x.repeat(n, 1, 1) for x in (torch.stack(position), quaternion))
        return Bodies(*poses, *motion.to(self.mass))

    def observe(self, state):
        _, angle = self.hinges(state.quaternion)
        torso = [x[:, 0] for x in (state.position[..., 2:], *state[1:])]
        return torch.cat([*torso, angle, 0.1 * state.spin[:, 1:, 1]], 1)

    def hinges(self, quaternion):
        """Each hinge's axis on its parent, and its angle."""
        parent, child = quaternion[:, self.parent], quaternion[:, 1:]
        axis, up = rotate(parent, self.axes[1]), rotate(parent, self.axes[2])
        along = rotate(child, self.axes[2])
        sine = (torch.cross(up, along, dim=-1) * axis).sum(-1)
        return axis, torch.atan2(sine, (up * along).sum(-1))

    def transition(self, state, action):
        position, quaternion, velocity, spin = state
        dt, parent, (_, y, z) = self.timestep / self.substeps, self.parent, self.axes
        for _ in range(self.substeps):
            upper = rotate(quaternion[:, parent], self.anchors)
            lower = rotate(quaternion[:, 1:], HALF * z)
            gap = position[:, parent] + upper - position[:, 1:] - lower
            parting = velocity[:, parent] + torch.cross(spin[:, parent], upper, dim=-1)
            parting = parting - velocity[:, 1:] - torch.cross(spin[:, 1:], lower, dim=-1)
            pull = SPRING * gap + DAMPER * parting

            axis, angle = self.hinges(quaternion)
            motor = STRENGTH * action - POSTURE * (angle - self.stance)
            twist = ALIGNING * torch.cross(rotate(quaternion[:, 1:], y), axis, dim=-1)
            twist += motor.unsqueeze(-1) * axis + TWIST_DAMPER * (spin[:, parent] - spin[:, 1:])

            force, torque = torch.zeros_like(velocity), torch.zeros_like(spin)
            force[:, 1:] = pull
            torque[:, 1:] = twist + torch.cross(lower, pull, dim=-1)
            force.index_add_(1, parent, -pull)
            torque.index_add_(1, parent, -twist - torch.cross(upper, pull, dim=-1))

            arm = -lower[:, 4:]
            speed = velocity[:, 5:] + torch.cross(spin[:, 5:], arm, dim=-1)
            depth = (PAW - position[:, 5:, 2:] - arm[..., 2:]).clamp(min=0)
            normal = 5e3 * depth * (1 - speed[..., 2:]).clamp(min=0)
            sliding = speed[..., :2]
            grip = sliding / (sliding.square().sum(-1, keepdim=True) + 0.25).sqrt()
            contact = normal * torch.cat([-grip, torch.ones_like(normal)], -1)
            force[:, 5:] += contact
            torque[:, 5:] += torch.cross(arm, contact, dim=-1)

            velocity = velocity + dt * (force / self.mass - 9.81 * z)
            spin = spin + dt * torque / self.inertia
            position = position + dt * velocity
            turning = multiply(F.pad(spin, (1, 0)), quaternion)
            quaternion = F.normalize(quaternion + 0.5 * dt * turning, dim=-1)
        height = position[:, 0, 2]
        reward = velocity[:, 0, 0] + height - 0.01 * action.square().sum(1)
        return Bodies(position, quaternion, velocity, spin), reward, height < 0.2


def dog(env, recompute):
    """The same physics, as `robots_jax.py` would have it. Each body's axes are found once."""
    import jax
    import jax.numpy as jnp

    from .robots_jax import GRAVITY, Vector, axes_of, column, cross, substeps

    dt, (ax, ay, az) = env.timestep / env.substeps, column(env.anchors.T.numpy())

    def each(function, *trees):
        return jax.tree.map(function, *trees)

    def sides(tree):
        """Of each hinge: the parent's values and the child's."""
        parents = each(lambda x: jnp.concatenate([jnp.repeat(x[:1], 4, 0), x[1:5]]), tree)
        return parents, each(lambda x: x[1:], tree)

    def collected(on_child, on_parent, on_shin):
        torso, thighs = -on_parent[:4].sum(0, keepdims=True), on_child[:4] - on_parent[4:]
        return jnp.concatenate([torso, thighs, on_child[4:] + on_shin])

    def angles(px, pz, cz):
        return jnp.arctan2(px @ cz, pz @ cz)

    def substep(action, position, quaternion, velocity, spin):
        w, *u = quaternion
        parents, children = sides((*axes_of(*u, w), position, velocity, spin))
        (px, py, pz, p0, v0, w0), (_, cy, cz, p1, v1, w1) = parents, children
        upper, lower = ax * px + ay * py + az * pz, HALF * cz
        sweep = cross(w1, lower)
        pull = SPRING * (p0 + upper - p1 - lower) + DAMPER * (v0 + cross(w0, upper) - v1 - sweep)
        motor = STRENGTH * action - POSTURE * (angles(px, pz, cz) - column(STANCE))
        twist = ALIGNING * cross(cy, py) + motor * py + TWIST_DAMPER * (w0 - w1)

        speed, arm = each(lambda x: x[4:], (v1 - sweep, lower))
        normal = 5e3 * jax.nn.relu(PAW - p1.z[4:] + arm.z) * jax.nn.relu(1 - speed.z)
        grip = -normal * jax.lax.rsqrt(speed.x**2 + speed.y**2 + 0.25)
        contact = Vector(grip * speed.x, grip * speed.y, normal)

        force = each(collected, pull, pull, contact)
        torques = twist + cross(lower, pull), twist + cross(upper, pull), cross(contact, arm)
        velocity = velocity + dt / column(MASS) * force
        velocity.z -= dt * GRAVITY
        spin = spin + dt / column(INERTIA) * each(collected, *torques)
        half, u = dt / 2 * spin, Vector(*u)
        turned = w - half @ u, *(u + w * half + cross(half, u))
        size = jax.lax.rsqrt(sum(x * x for x in turned))
        return position + dt * velocity, [size * x for x in turned], velocity, spin

    def observe(state):
        position, (w, *u), _, spin = state
        (px, _, pz), (*_, cz) = sides(axes_of(*u, w))
        torso = [x[:1] for x in jax.tree.leaves((position.z, state[1:]))]
        return jnp.concatenate([*torso, angles(px, pz, cz), 0.1 * spin.y[1:]])

    def unpacked(flat):
        """From the rows of `Bodies`, end to end."""
        parts = jnp.split(flat, [27, 63, 90])
        p, q, v, w = (list(x.reshape(9, -1, x.shape[1]).swapaxes(0, 1)) for x in parts)
        return Vector(*p), q, Vector(*v), Vector(*w)

    def step(state, action):
        state = substeps(lambda *x: substep(action, *x), state, env.substeps, recompute)
        height = state[0].z[0]
        return state, state[2].x[0] + height - 0.01 * (action**2).sum(0), height < 0.2

    return observe, step, unpacked
