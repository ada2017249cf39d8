"""The robots in JAX, each written for speed on a CPU, as peers for `robots.py`.

The batch is the last axis, so XLA's loops vectorise over it. Each robot is a pair of functions:
`observe(state)`, and `step(state, action)`, which gives the next state, the reward and the end.
A third may turn the first state [entry, batch] into the form that these two take.
"""

import math
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

GRAVITY = 9.81


def column(x):
    return np.asarray(x, float)[..., None]


def inverse(matrix):
    """Of positive definite matrices [n, n, batch]. LAPACK would take them one at a time."""
    size = len(matrix)
    both = jnp.concatenate([matrix, jnp.broadcast_to(column(np.eye(size)), matrix.shape)], 1)
    for k in range(size):
        row = both[k] / both[k, k]
        both = jnp.where((np.arange(size) == k)[:, None, None], row, both - both[:, k, None] * row)
    return both[:, size:]


def substeps(function, carry, count, recompute):
    function = jax.checkpoint(function) if recompute else function
    return jax.lax.scan(lambda x, _: (function(*x), None), carry, None, count)[0]


def push(env, depth, rising):
    return depth * (env.stiffness + env.dissipation * jax.nn.relu(-rising))


def hinge_torque(links, action, angle, rate):
    low, high, spring, damper = (
        column(x).reshape(*angle.shape[:-1], 1)
        for x in zip(*((*x.limits, x.spring, x.damping + 10) for x in links), strict=True)
    )
    return (
        200 * action + 1e3 * (jnp.clip(angle, low, high) - angle) - spring * angle - damper * rate
    )


def planar(env, recompute):
    """In the links' absolute angles, where all that depends on the shape is a constant matrix."""
    links, dt = env.skeleton.links, env.timestep / env.substeps
    own = np.eye(len(links))

    def arms(k, point):
        """[coordinate, link]: the point is the sum of these vectors, each turned with its link."""
        here = np.outer(np.asarray(point, float)[::2], own[k])
        return here + arms(links[k].parent, links[k].anchor) if k else here

    hinges = np.array([x.axis[1] * (own[k] - own[x.parent]) for k, x in enumerate(links) if k])
    to_joints = np.vstack([own[0], hinges])
    masses, armature = np.array([x.mass for x in links]), env.armature[0]
    cx, cz = np.stack([arms(k, x.centre) for k, x in enumerate(links)], 1)
    ends = [(k, end, c.radius) for k, x in enumerate(links) for c in x.capsules for end in c.ends]
    px, pz = np.stack([arms(k, end) for k, end, _ in ends], 1)
    radius, owner = column([r for *_, r in ends]), own[[k for k, *_ in ends]]
    lowered = radius * owner
    mx, mz = column(masses @ cx), column(masses @ cz)
    dot, skew = (cx.T * masses) @ cx + (cz.T * masses) @ cz, (cx.T * masses) @ cz
    skew = skew - skew.T
    fixed = np.diag([x.inertia[1, 1] for x in links]) + armature * to_joints.T @ to_joints

    def simulate(position, velocity, action):
        q, v = (
            jnp.concatenate([x[:2], np.linalg.inv(to_joints) @ x[2:]]) for x in (position, velocity)
        )
        c, s = jnp.cos(q[2:]), jnp.sin(q[2:])
        couple = jnp.stack([c * mz - s * mx, -c * mx - s * mz])
        turning = column(dot) * (c[:, None] * c + s[:, None] * s) + column(fixed)
        turning += column(skew) * (c[:, None] * s - s[:, None] * c)
        sliding = jnp.broadcast_to(column((masses.sum() + armature) * np.eye(2)), (2, *q[:2].shape))
        rows = [sliding, couple], [couple.swapaxes(0, 1), turning]
        mobility = inverse(jnp.concatenate([jnp.concatenate(x, 1) for x in rows]))

        def substep(q, v):
            c, s, w = jnp.cos(q[2:]), jnp.sin(q[2:]), v[2:]
            cw, sw = c * w, s * w
            depth = jax.nn.relu(radius - q[1] + px @ s - pz @ c)
            forward, rising = v[0] + pz @ cw - px @ sw - lowered @ w, v[1] - px @ cw - pz @ sw
            up, most = push(env, depth, rising), env.friction * env.stiffness * depth
            along = -jnp.clip(env.grip * forward, -most, most)
            cww, sww = cw * w, sw * w
            by_cos = pz.T @ along - px.T @ up + GRAVITY * mx + dot @ sww - skew @ cww
            by_sin = -px.T @ along - pz.T @ up + GRAVITY * mz - dot @ cww - skew @ sww
            joints = hinge_torque(links[1:], action, hinges @ q[2:], hinges @ w)
            torque = c * by_cos + s * by_sin - lowered.T @ along + hinges.T @ joints
            force = [
                (mx * cww + mz * sww).sum(0) + along.sum(0) - 10 * v[0],
                (mz * cww - mx * sww).sum(0) + up.sum(0) - 10 * v[1] - GRAVITY * masses.sum(),
                torque[0] - 10 * w[0],
            ]
            v = v + dt * (mobility * jnp.concatenate([jnp.stack(force), torque[1:]])).sum(1)
            return q + dt * v, v

        q, v = substeps(substep, (q, v), env.substeps, recompute)
        return jnp.concatenate([q[:2], to_joints @ q[2:], v[:2], to_joints @ v[2:]])

    return simulate


def planar_hopper(env, recompute):
    simulate = planar(env, recompute)

    def step(state, action):
        state = simulate(state[:6], state[6:], action)
        margin = jnp.clip(state[1] - 0.95, -1, 0.3)
        tall = jnp.where(margin > 0, margin, -200 * margin**2)
        reward = state[6] + tall + 1 - (state[2] / (math.pi / 6)) ** 2 - 0.1 * (action**2).sum(0)
        return state, reward, state[1] < 0.8

    return lambda state: state[1:].at[0].add(-1.25), step


def cheetah(env, recompute):
    simulate = planar(env, recompute)

    def step(state, action):
        state = simulate(state[:9], state[9:], action)
        return state, state[9] - 0.1 * (action**2).sum(0), jnp.zeros(state.shape[1], bool)

    return lambda state: state[1:].at[0].add(-1), step


@jax.tree_util.register_dataclass
@dataclass
class Vector:
    """Three separate arrays, since XLA fuses a `stack` into slow loops."""

    x: object
    y: object
    z: object
    __array_ufunc__ = None

    def __iter__(self):
        return iter((self.x, self.y, self.z))

    def __add__(self, other):
        return Vector(*(a + b for a, b in zip(self, other, strict=True)))

    def __sub__(self, other):
        return Vector(*(a - b for a, b in zip(self, other, strict=True)))

    def __rmul__(self, factor):
        return Vector(*(factor * a for a in self))

    def __matmul__(self, other):
        return self.x * other.x + self.y * other.y + self.z * other.z


def cross(a, b):
    return Vector(a.y * b.z - a.z * b.y, a.z * b.x - a.x * b.z, a.x * b.y - a.y * b.x)


def axes_of(x, y, z, w):
    """The torso's three axes, from its quaternion."""
    return (
        2 * Vector(0.5 - y * y - z * z, x * y + z * w, x * z - y * w),
        2 * Vector(x * y - z * w, 0.5 - x * x - z * z, y * z + x * w),
        2 * Vector(x * z + y * w, y * z - x * w, 0.5 - x * x - y * y),
    )


def ant(env, recompute):
    """A leg's numbers are [leg, batch]. Its links are rods, known by their direction. The legs are
    eliminated from the mass matrix, which leaves one of 6 by 6."""
    links, dt, length = env.skeleton.links, env.timestep / env.substeps, 0.2 * math.sqrt(2)
    torso, upper, lower = links[:3]
    bearing, sign = column(np.radians([45, 135, 225, 315])), column([1, -1, -1, 1])
    gravity = Vector(0, 0, GRAVITY)

    def momentum(link, axis, spin):
        """Each body has one axis of symmetry."""
        across = link.inertia[0, 0] if link is torso else link.inertia[2, 2]
        along = np.trace(link.inertia) - 2 * across
        return across * spin + (along - across) * (axis @ spin) * axis

    def frames(quaternion, hips, ankles):
        x, y, z = axes_of(*quaternion)
        c, s = jnp.cos(bearing + hips), jnp.sin(bearing + hips)
        thigh, ankle = c * x + s * y, sign * (c * y - s * x)
        shin = jnp.cos(ankles) * thigh - sign * jnp.sin(ankles) * z
        return z, length * (np.cos(bearing) * x + np.sin(bearing) * y), thigh, ankle, shin

    def on_joints(z, hip, thigh, ankle, first, second):
        """From the force and the torque about its hinge on each link of a leg."""
        force = first[0] + second[0]
        torque = first[1] + second[1] + length * cross(thigh, second[0])
        return force, torque + cross(hip, force), z @ torque, ankle @ second[1]

    def eliminated(*pose):
        """A leading axis holds 8 unit velocities: the torso's, and one leg's."""
        z, hip, thigh, ankle, shin = frames(*pose)
        unit = np.eye(8)[..., None, None]
        linear, spin = Vector(*unit[:3]), Vector(*unit[3:6])
        spin1 = spin + unit[6] * z
        spin2 = spin1 + unit[7] * ankle
        at_hip, sweep = linear + cross(spin, hip), length * cross(spin1, thigh)
        p1 = upper.mass * (at_hip + 0.5 * sweep)
        p2 = lower.mass * (at_hip + sweep + length * cross(spin2, shin))
        first = p1, momentum(upper, thigh, spin1) + length / 2 * cross(thigh, p1)
        second = p2, momentum(lower, shin, spin2) + length * cross(shin, p2)
        force, torque, by_hip, by_ankle = on_joints(z, hip, thigh, ankle, first, second)
        a, b, d = by_hip[6] + 0.05, by_hip[7], by_ankle[7] + 0.05
        own = [x / (a * d - b * b) for x in (d, -b, a)]
        couples = [own[k] * by_hip[:6] + own[k + 1] * by_ankle[:6] for k in range(2)]
        alone = *(torso.mass * linear), *momentum(torso, z, spin)
        rows = [
            y[:6, 0] + (x[:6] - x[6] * couples[0] - x[7] * couples[1]).sum(1)
            for x, y in zip((*force, *torque), alone, strict=True)
        ]
        return inverse(jnp.stack(rows)), couples, own

    def ground(height, velocity, spin, radius=0.08):
        """The force on a capsule's end, and its torque about that end."""
        depth = jax.nn.relu(radius - height)
        x, y = velocity.x - radius * spin.y, velocity.y + radius * spin.x
        most = env.friction * env.stiffness * depth
        grip = jnp.minimum(env.grip, most * jax.lax.rsqrt(jnp.maximum(x * x + y * y, 1e-18)))
        x, y = -grip * x, -grip * y
        return Vector(x, y, push(env, depth, velocity.z)), Vector(radius * y, -radius * x, 0)

    def simulate(q, v, action):
        mobility, couples, own = eliminated(q[3:7], q[7::2], q[8::2])

        def substep(place, quaternion, angles, root, rates):
            z, hip, thigh, ankle, shin = frames(quaternion, *angles)
            linear, spin = Vector(*root[:3]), Vector(*root[3:])
            spin1 = spin + rates[0] * z
            spin2 = spin1 + rates[1] * ankle
            rate1 = cross(spin, spin1)
            rate2 = rate1 + cross(spin1, spin2)
            knee, foot = length * thigh, 2 * length * shin
            sweeps = cross(spin, hip), cross(spin1, knee), cross(spin2, foot)
            at_hip = cross(spin, sweeps[0]) + gravity
            swing1 = cross(spin1, sweeps[1]) + cross(rate1, knee)
            swing2 = cross(spin2, sweeps[2]) + cross(rate2, foot)
            f1 = -upper.mass * (at_hip + 0.5 * swing1)
            f2 = -lower.mass * (at_hip + swing1 + 0.5 * swing2)
            t1 = momentum(upper, thigh, rate1) + cross(spin1, momentum(upper, thigh, spin1))
            t2 = momentum(lower, shin, rate2) + cross(spin2, momentum(lower, shin, spin2))

            # Both ends of the three capsules from the torso's centre to the foot.
            height, speed, f, t = place.z, linear, [], []
            for bone, sweep, turning in zip(
                (hip, knee, foot), sweeps, (spin, spin1, spin2), strict=True
            ):
                near = ground(height, speed, turning)
                far = ground(height := height + bone.z, speed := speed + sweep, turning)
                f.append(near[0] + far[0])
                t.append(near[1] + far[1] + cross(bone, far[0]))
            ball = ground(place.z, linear, spin, 0.25)

            first = f1 + f[1], t[1] - t1 + 0.5 * cross(knee, f1)
            second = f2 + f[2], t[2] - t2 + 0.5 * cross(foot, f2)
            force, torque, *leg = on_joints(z, hip, thigh, ankle, first, second)
            leg = [
                leg[k] + hinge_torque(links[1 + k :: 2], action[k::2], angles[k], rates[k])
                for k in range(2)
            ]
            gyroscopic = cross(spin, momentum(torso, z, spin))
            alone = *(ball[0] - torso.mass * gravity), *(ball[1] - gyroscopic)
            net = [
                alone[k] + (x - couples[0][k] * leg[0] - couples[1][k] * leg[1]).sum(0)
                for k, x in enumerate((*(force + f[0]), *(torque + t[0])))
            ]
            gain = sum(mobility[k] * x for k, x in enumerate(net))
            rates = [
                x
                + dt * (own[k] * leg[0] + own[k + 1] * leg[1] - (couples[k] * gain[:, None]).sum(0))
                for k, x in enumerate(rates)
            ]
            root = root + dt * gain
            half, vector, scalar = (
                dt / 2 * Vector(*root[3:]),
                Vector(*quaternion[:3]),
                quaternion[3],
            )
            turned = *(vector + scalar * half + cross(half, vector)), scalar - half @ vector
            size = jax.lax.rsqrt(sum(x * x for x in turned))
            angles = [x + dt * y for x, y in zip(angles, rates, strict=True)]
            return place + dt * Vector(*root[:3]), [size * x for x in turned], angles, root, rates

        carry = Vector(*q[:3]), list(q[3:7]), [q[7::2], q[8::2]], v[:6], [v[6::2], v[7::2]]
        place, quaternion, angles, root, rates = substeps(substep, carry, env.substeps, recompute)
        angles, rates = (jnp.stack(x, 1).reshape(8, -1) for x in (angles, rates))
        return jnp.concatenate([jnp.stack([*place, *quaternion]), angles, root, rates])

    def facing(state):
        front, _, top = axes_of(*state[3:7])
        x, y = 1e4 - state[0], -state[1]
        return top.z, (front.x * x + front.y * y) * jax.lax.rsqrt(x * x + y * y)

    def observe(s):
        return jnp.concatenate(
            [s[2:7], s[15:21], s[7:15], 0.1 * s[21:29], jnp.stack(facing(s)), s[29:]]
        )

    def step(state, action):
        state = jnp.concatenate([simulate(state[:15], state[15:29], action), action])
        upright, heading = facing(state)
        return state, state[15] + 0.1 * upright + heading + state[2] - 0.27, state[2] < 0.27

    return observe, step


def pathwise_gradients(robot, sigma, fuses):
    """From a tanh perceptron's weights, the starts and the noise, to each trajectory's gradient.

    One backward pass gives the actions' cotangents, and one product over time each gradient.
    Where XLA `fuses`, it computes a shared value again for each reader, which in a long step takes
    several times as long as running the operations one by one.
    """
    observe, step, unpacked = (*robot, lambda state: state)[:3]

    def policy(w, x):
        return jnp.tanh(jnp.tanh(x @ w[0].T + w[1]) @ w[2].T + w[3]) @ w[4].T + w[5]

    def loss(noise, w, state):
        def advance(carry, noise):
            state, alive = carry
            seen = observe(state).T
            state, reward, done = step(state, jnp.tanh(policy(w, seen) + noise).T)
            return (state, alive & ~done), (jnp.where(alive, reward, 0), seen)

        first = unpacked(state), jnp.ones(state.shape[1], bool)
        _, (rewards, seen) = jax.lax.scan(advance, first, noise)
        return -rewards.sum(), seen

    @partial(jax.jit, compiler_options={} if fuses else {"xla_disable_hlo_passes": "fusion"})
    def job(w, state, noise):
        cotangent, seen = jax.grad(loss, has_aux=True)(sigma * noise, w, state.T)
        pull_back = jax.grad(lambda w, x, g: (policy(w, x) * g).sum())
        gradients = jax.vmap(pull_back, (None, 1, 1))(w, seen, cotangent)
        return jnp.concatenate([x.reshape(len(x), -1) for x in gradients], 1)

    return job
