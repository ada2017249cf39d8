"""The robots against MuJoCo, the conservation of energy, and the published tasks' facts."""

import math

import numpy as np
import pytest
import torch

from gradsweep.envs import Ant, Cheetah, PlanarHopper

ROBOTS = pytest.mark.parametrize("robot", [PlanarHopper, Cheetah, Ant])


def start(env, rows=4):
    return env.init(rows, torch.Generator().manual_seed(0))


def parts(env, state):
    size = len(env.armature)
    edge = size + isinstance(env, Ant)
    return state[:, :edge], state[:, edge : edge + size]


def tumbling(env, height):
    """Far from the start, in every coordinate."""
    position, velocity = parts(env, start(env))
    noise = torch.randn(2, *velocity.shape, generator=torch.Generator().manual_seed(1)).double()
    position = env.skeleton.moved(position, noise[0])
    position[:, env.skeleton.sizes[0] - 1] = height
    return position, 3 * noise[1]


class InMujoco:
    """The same capsules and hinges. MuJoCo works out the masses and all the dynamics itself."""

    def __init__(self, env):
        self.mujoco = mujoco = pytest.importorskip("mujoco")
        self.free, spec, bodies = isinstance(env, Ant), mujoco.MjSpec(), []
        for link in env.skeleton.links:
            body = (bodies[link.parent] if bodies else spec.worldbody).add_body(pos=link.anchor)
            if bodies:
                body.add_joint(axis=link.axis)
            elif self.free:
                body.add_freejoint()
            else:
                for axis in ([1, 0, 0], [0, 0, 1]):
                    body.add_joint(type=mujoco.mjtJoint.mjJNT_SLIDE, axis=axis)
                body.add_joint(axis=[0, 1, 0])
            for first, last, radius in link.capsules:
                shape = {"type": mujoco.mjtGeom.mjGEOM_CAPSULE, "fromto": [*first, *last]}
                body.add_geom(size=[radius, 0, 0], contype=0, **({} if first == last else shape))
            bodies.append(body)
        self.model = spec.compile()
        self.data = mujoco.MjData(self.model)

    def place(self, position, velocity):
        """Gives the matrix from our velocity to MuJoCo's, whose spin is in the torso's axes."""
        data, change = self.data, np.eye(len(velocity))
        data.qpos = position.numpy()
        if self.free:
            data.qpos[3:7] = np.roll(data.qpos[3:7], 1)
            self.mujoco.mj_kinematics(self.model, data)
            change[3:6, 3:6] = data.xmat[1].reshape(3, 3).T
        data.qvel = change @ velocity.numpy()
        self.mujoco.mj_forward(self.model, data)
        return change

    def mass_matrix(self):
        rows = np.eye(self.model.nv)
        for row in rows:
            self.mujoco.mj_mulM(self.model, self.data, row, row.copy())
        return rows

    def ground(self, env):
        """The published contact law, a point at a time."""
        data, total = self.data, np.zeros(self.model.nv)
        for k, link in enumerate(env.skeleton.links, 1):
            for capsule in link.capsules:
                for end in {capsule.start, capsule.end}:
                    point = data.xpos[k] + data.xmat[k].reshape(3, 3) @ end - [0, 0, capsule.radius]
                    jacobian = np.zeros((3, self.model.nv))
                    self.mujoco.mj_jac(self.model, data, jacobian, None, point, k)
                    (*sliding, rising), depth = jacobian @ data.qvel, max(-point[2], 0)
                    speed = np.linalg.norm(sliding)
                    hold = min(env.grip * speed, env.friction * env.stiffness * depth)
                    push = env.stiffness * depth + env.dissipation * depth * max(0, -rising)
                    total += np.append(-hold * np.array(sliding) / speed, push) @ jacobian
        return total


@ROBOTS
def test_mass_matrix_and_bias_forces_are_mujocos(robot):
    env = robot()
    skeleton, twin, (position, velocity) = env.skeleton, InMujoco(env), tumbling(env, 1.0)
    pose = skeleton.pose(position)
    masses = skeleton.mass_matrix(pose)
    biases = skeleton.on_joints(pose, skeleton.bias(pose, skeleton.motion(pose, velocity).spin))
    for *state, mass, bias in zip(position, velocity, masses, biases, strict=True):
        change = twin.place(*state)
        np.testing.assert_allclose(mass, change.T @ twin.mass_matrix() @ change, 0, 1e-6)
        np.testing.assert_allclose(bias, change.T @ twin.data.qfrc_bias, 0, 1e-6)


@pytest.mark.parametrize(
    ("robot", "armature", "drag"), [(PlanarHopper, 1, 10), (Cheetah, 0.1, 10), (Ant, 0.05, 0)]
)
def test_a_substep_on_the_ground_follows_the_published_forces(robot, armature, drag):
    env = robot(substeps=1, timestep=1 / 960)
    twin, (position, velocity), hinges = InMujoco(env), tumbling(env, 0.1), env.skeleton.links[1:]
    action = torch.linspace(-1, 1, len(hinges)).double().expand(len(position), -1)
    found, touched = env.simulate(position, velocity, action)[1], False
    for q, v, a, after in zip(position, velocity, action, found, strict=True):
        change, ground = twin.place(q, v), twin.ground(env)
        force = change.T @ (ground - twin.data.qfrc_bias)
        force[: -len(hinges)] -= drag * v[: -len(hinges)].numpy()
        for k, link in enumerate(hinges, -len(hinges)):
            outside = max(link.limits[0] - q[k], 0) - max(q[k] - link.limits[1], 0)
            force[k] += 200 * a[k] - link.spring * q[k] - (link.damping + 10) * v[k] + 1e3 * outside
        added = armature * (np.arange(len(v)) >= 6 * twin.free)
        mass = change.T @ twin.mass_matrix() @ change + np.diag(added)
        np.testing.assert_allclose(960 * (after - v), np.linalg.solve(mass, force), 1e-6, 1e-4)
        touched |= ground.any()
    assert touched


def energy(env, position, velocity):
    skeleton = env.skeleton
    pose, angle = skeleton.pose(position), position[:, -env.action_size :]
    mass = skeleton.mass_matrix(pose) + torch.tensor(env.armature).diag()
    heights = pose.height + pose.anchors[:, -1] @ skeleton.path + pose.centres[:, -1]
    outside = angle - angle.clamp(skeleton.low, skeleton.high)
    springs = (skeleton.springs * angle**2 + 1000 * outside**2).sum(-1)
    kinetic = torch.einsum("bi,bij,bj->b", velocity, mass, velocity)
    return (kinetic + springs) / 2 + 9.81 * heights @ skeleton.masses


@ROBOTS
def test_without_damping_the_error_in_energy_is_of_first_order(robot):
    errors = []
    for steps in (10, 40):
        env = robot(damping=0, substeps=1, timestep=0.01 / steps)
        state = tumbling(env, 3.0)
        before = energy(env, *state)
        for _ in range(steps):
            state = env.simulate(*state, torch.zeros(4, env.action_size).double())
        errors.append((energy(env, *state) / before - 1).abs().max())
    assert errors[1] < 5e-3
    assert errors[0] / errors[1] == pytest.approx(4, rel=0.1)


@pytest.mark.parametrize(
    ("robot", "masses", "points"),
    [
        (PlanarHopper, [3.665, 4.058, 2.781, 5.316], 8),
        (Cheetah, [9.457, 2.336, 2.402, 1.657, 2.176, 1.817, 1.338], 16),
        (Ant, [96.776, *[7.832, 13.518] * 4], 25),
    ],
)
def test_masses_and_points_of_contact_are_the_published_ones(robot, masses, points):
    assert robot.skeleton.masses.tolist() == pytest.approx(masses, abs=1e-3)
    assert len(robot.skeleton.radii) == points


def frozen_step(robot, state, action):
    """The observation, reward and end of a step too short to move anything."""
    env = robot(timestep=1e-15, substeps=1)
    after, reward, done = env.transition(*(torch.tensor([x]).double() for x in (state, action)))
    return pytest.approx(env.observe(after)[0].tolist(), abs=1e-5), reward.item(), done.item()


@pytest.mark.parametrize(
    ("z", "tall", "ends"),
    [(0.2, 0.3, False), (-0.1, 0.2, False), (-0.4, -2, False), (-0.5, -8, True)],
)
def test_the_hoppers_task(z, tall, ends):
    rest = [math.pi / 3, -0.1, -0.2, 0.3, 2, 3, 4, 5, 6, 7]
    seen, reward, done = frozen_step(PlanarHopper, [9, 1.25 + z, *rest], [3, -0.5, 0])
    assert (seen, done) == ([z, *rest], ends)
    assert reward == pytest.approx(2 + tall + 1 - 4 - 0.125, abs=1e-4)


def test_the_cheetahs_task():
    rest = [k / 10 for k in range(16)]
    seen, reward, done = frozen_step(Cheetah, [9, 0.1, *rest], [3, -0.5, 0, 0, 0, 0])
    assert (seen, done) == ([-0.9, *rest], False)
    assert reward == pytest.approx(0.7 - 0.125)


@pytest.mark.parametrize(("height", "ends"), [(0.28, False), (0.26, True)])
def test_the_ants_task(height, ends):
    pitched, torso = [0, math.sin(0.25), 0, math.cos(0.25)], [2, 3, 4, 5, 6, 7]
    state = [0, 1e4, height, *pitched, *[0.5] * 8, *torso, *[3] * 8, *[0] * 8]
    seen, reward, done = frozen_step(Ant, state, [2] * 8)
    up, heading = math.cos(0.5), math.cos(0.5) / math.sqrt(2)
    assert seen == [height, *pitched, *torso, *[0.5] * 8, *[0.3] * 8, up, heading, *[1] * 8]
    assert (reward, done) == (pytest.approx(2 + 0.1 * up + heading + height - 0.27), ends)


@ROBOTS
def test_a_trajectory_that_is_not_finite_spoils_no_other(robot):
    env = robot(substeps=2)
    state, action = start(env).float(), torch.zeros(4, env.action_size)
    expected = env.transition(state, action)[0]
    state[0] = math.nan
    found = env.transition(state, action)[0]
    assert found[0, :6].isnan().all()
    assert found[1:].equal(expected[1:])


@ROBOTS
def test_a_step_ignores_the_default_device(robot):
    env = robot(substeps=1)
    state, action = start(env).float(), torch.zeros(4, env.action_size)
    with torch.device("meta"):
        found = env.observe(env.transition(state, action)[0])
    assert found.equal(env.observe(env.transition(state, action)[0]))
