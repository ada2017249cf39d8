"""A robot in another style than the built-in ones, and its peer in JAX.

It is a seven-link walker as a textbook has it: Jacobians by `einsum`, a new mass matrix and a
`torch.linalg.solve` at every substep, a table of terrain heights, and a dict for a state.
"""

import numpy as np
import torch

# The torso, and then a thigh, a shin and a foot for each leg. Angles are counter-clockwise.
PARENT = [-1, 0, 1, 2, 0, 4, 5]
MASS = [10.0, *[4.0, 2.8, 1.2] * 2]
INERTIA = [0.3, *[0.07, 0.05, 0.01] * 2]
CENTRE = [(0, 0.25), *[(0, -0.2), (0, -0.2), (0.05, -0.03)] * 2]
JOINT = [(0, 0), *[(0, 0), (0, -0.42), (0, -0.42)] * 2]
TOUCHING = [(foot, (x, -0.06)) for foot in (3, 6) for x in (-0.06, 0.16)]
SPACING, CELLS = 0.1, 128
TERRAIN = 0.02 * np.sin(0.7 * np.arange(CELLS + 1)) * np.cos(0.23 * np.arange(CELLS + 1))


def arms(link, point):
    """[link, coordinate]: the point is the sum of these vectors, each turned with its link."""
    here = np.outer(np.eye(7)[link], point)
    return here + arms(PARENT[link], JOINT[link]) if link else here


CENTRES = np.array([arms(k, x) for k, x in enumerate(CENTRE)])
POINTS = np.array([arms(k, x) for k, x in TOUCHING])
HINGES = np.eye(7)[1:] - np.eye(7)[PARENT[1:]]


class Walker:
    """q is the hip's x and height, and the absolute angle of each link."""

    action_size = 6

    def __init__(self, substeps=16):
        self.substeps, self.timestep = substeps, 1 / 60
        tables = MASS, [0, 0, *INERTIA], CENTRES, POINTS, HINGES, TERRAIN
        self.tables = [torch.tensor(x, dtype=torch.float64) for x in tables]

    def init(self, n, generator):
        q, v = 0.05 * torch.randn(2, n, 9, generator=generator, dtype=torch.float64)
        return {"q": q + torch.tensor([3.0, 0.98] + [0] * 7), "v": v}

    def observe(self, state):
        return torch.cat([state["q"][:, 1:], state["v"]], 1)

    def transition(self, state, action):
        q, v, dt = state["q"], state["v"], self.timestep / self.substeps
        mass, inertia, centres, points, hinges, terrain = (x.to(q) for x in self.tables)
        for _ in range(self.substeps):
            offsets, jacobian = kinematics(q, centres)
            matrix = torch.einsum("p,bpci,bpcj->bij", mass, jacobian, jacobian) + inertia.diag()
            pull = torch.einsum("bpkc,bk->bpc", offsets, v[:, 2:] ** 2)
            pull = pull - pull.new_tensor([0, 9.81])
            force = torch.einsum("p,bpci,bpc->bi", mass, jacobian, pull)

            offsets, jacobian = kinematics(q, points)
            x, z = (q[:, None, :2] + offsets.sum(2)).unbind(2)
            sliding, rising = torch.einsum("bpci,bi->bpc", jacobian, v).unbind(2)
            place = (x / SPACING).clamp(0, CELLS - 0.5)
            cell = place.floor().long()
            depth = (torch.lerp(terrain[cell], terrain[cell + 1], place - cell) - z).relu()
            normal = 1e4 * depth * (1 - 0.5 * rising).relu()
            contact = torch.stack([-0.8 * normal * torch.tanh(2 * sliding), normal], 2)
            force = force + torch.einsum("bpci,bpc->bi", jacobian, contact)

            torque = 30 * action - (100 * q[:, 2:] + 2 * v[:, 2:]) @ hinges.T
            force = force + torch.nn.functional.pad(torque @ hinges, (2, 0))
            v = v + dt * torch.linalg.solve(matrix, force)
            q = q + dt * v
        reward = v[:, 0] + 1 - q[:, 2] ** 2 - 0.01 * action.square().sum(1)
        return {"q": q, "v": v}, reward, q[:, 1] < 0.6


def kinematics(q, arms):
    """Each point's arms in the world's axes, and its Jacobian [batch, point, coordinate, q]."""
    cos, sin = q[:, 2:].cos(), q[:, 2:].sin()
    rotation = torch.stack([cos, -sin, sin, cos], 2).view(-1, 7, 2, 2)
    offsets = torch.einsum("bkcd,pkd->bpkc", rotation, arms)
    turning = torch.stack([-offsets[..., 1], offsets[..., 0]], 2)
    sliding = torch.eye(2).to(q).expand(len(q), len(arms), 2, 2)
    return offsets, torch.cat([sliding, turning], 3)


def walker(env, recompute):
    """The same physics, as `robots_jax.py` would have it. The hip is eliminated by hand."""
    import jax
    import jax.numpy as jnp

    from .robots_jax import GRAVITY, column, substeps

    mass, dt = np.array(MASS), env.timestep / env.substeps
    centre = np.einsum("p,pkc->kc", mass, CENTRES) / mass.sum()
    (mx, mz), (px, pz) = column(centre.T), POINTS.transpose(2, 0, 1)
    cx, cz = (CENTRES - centre).transpose(2, 0, 1)
    dot, skew = (cx.T * mass) @ cx + (cz.T * mass) @ cz, (cx.T * mass) @ cz
    skew, rx, rz = skew - skew.T, px - mx.T, pz - mz.T

    def eliminate(matrix, side):
        both = jnp.concatenate([matrix, side[:, None]], 1)
        for k in range(7):
            row = both[k] / both[k, k]
            both = jnp.where((np.arange(7) == k)[:, None, None], row, both - both[:, k, None] * row)
        return both[:, 7]

    def step(state, action):
        def substep(q, v):
            c, s, w = jnp.cos(q[2:]), jnp.sin(q[2:]), v[2:]
            cw, sw = c * w, s * w
            cww, sww = cw * w, sw * w
            place = jnp.clip((q[0] + px @ c - pz @ s) / SPACING, 0, CELLS - 0.5)
            cell = place.astype(int)
            left, right = jnp.asarray(TERRAIN)[cell], jnp.asarray(TERRAIN)[cell + 1]
            depth = jax.nn.relu(left + (place - cell) * (right - left) - q[1] - px @ s - pz @ c)
            up = 1e4 * depth * jax.nn.relu(1 - 0.5 * (v[1] + px @ cw - pz @ sw))
            along = -0.8 * up * jnp.tanh(2 * (v[0] - px @ sw - pz @ cw))

            matrix = column(dot) * (c[:, None] * c + s[:, None] * s) + column(np.diag(INERTIA))
            matrix += column(skew) * (s[:, None] * c - c[:, None] * s)
            torque = HINGES.T @ (30 * action - HINGES @ (100 * q[2:] + 2 * w))
            torque += c * (rx.T @ up - rz.T @ along + dot @ sww + skew @ cww)
            torque += s * (skew @ sww - dot @ cww - rx.T @ along - rz.T @ up)
            turning = jax.lax.custom_linear_solve(
                lambda x: (matrix * x).sum(1), torque, lambda _, x: eliminate(matrix, x), None, True
            )
            x, z = c * mx - s * mz, s * mx + c * mz
            hip = [
                along.sum(0) / mass.sum() + (z * turning + x * w * w).sum(0),
                up.sum(0) / mass.sum() - GRAVITY + (z * w * w - x * turning).sum(0),
            ]
            v = v + dt * jnp.concatenate([jnp.stack(hip), turning])
            return q + dt * v, v

        q, v = substeps(substep, (state[:9], state[9:]), env.substeps, recompute)
        reward = v[0] + 1 - q[2] ** 2 - 0.01 * (action**2).sum(0)
        return jnp.concatenate([q, v]), reward, q[1] < 0.6

    return lambda state: state[1:], step
