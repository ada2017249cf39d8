"""Each built-in against mechanics that is derived another way."""

import math

import numpy as np
import pytest
import torch
from scipy.integrate import quad, solve_ivp
from torch.func import grad, hessian

from gradsweep.tasks.environments import (
    BallWall,
    CartPole,
    DoublePendulum,
    Heaviside,
    Hopper,
    Pendulum,
    Pivot,
    Pushing,
)

G = 9.81


def tensor(*values):
    return torch.tensor(values, dtype=torch.float64)


def simulate(env, state, action, steps):
    states = [tensor(*state)[None]]
    for _ in range(steps):
        states.append(env.transition(states[-1], tensor(*action)[None])[0])
    return torch.cat(states)


def euler_lagrange(lagrangian, state, force):
    """Accelerations from L(q, v) by automatic differentiation alone."""
    n = len(state) // 2
    second = hessian(lagrangian)(state)
    right = force + grad(lagrangian)(state)[:n] - second[n:, :n] @ state[n:]
    return torch.linalg.solve(second[n:, n:], right)


def rod(state):
    angle, spin = state
    return spin**2 / 6 - G * angle.cos() / 2


def cart_and_rod(state, mass=0.4, length=1.3):
    _, angle, velocity, spin = state
    across = velocity + length / 2 * spin * angle.cos()
    up = length / 2 * spin * angle.sin()
    kinetic = velocity**2 + mass * (across**2 + up**2 + (length * spin) ** 2 / 12)
    return kinetic / 2 - mass * G * length / 2 * angle.cos()


def two_bobs(state):
    angles, spins = state[:2], state[2:]
    across, up = (spins * angles.cos()).cumsum(0), (spins * angles.sin()).cumsum(0)
    return (across**2 + up**2).sum() / 2 + G * angles.cos().cumsum(0).sum()


@pytest.mark.parametrize(
    ("env", "lagrangian", "state", "action", "force"),
    [
        (Pendulum(timestep=1e-7), rod, (0.8, -1.1), (0.7,), (0.7,)),
        (
            CartPole(0.4, 1.3, timestep=1e-7),
            cart_and_rod,
            (0.2, 0.9, -0.5, 2.0),
            (0.3,),
            (3.0, 0.0),
        ),
        (DoublePendulum(timestep=1e-7), two_bobs, (2.0, -0.7, 1.5, -3.0), (0.4, -1.0), (0.4, -1.0)),
    ],
    ids=["pendulum", "cartpole", "double_pendulum"],
)
def test_rates_follow_from_the_lagrangian(env, lagrangian, state, action, force):
    before, after = simulate(env, state, action, 1)
    accelerations = euler_lagrange(lagrangian, before, tensor(*force))
    expected = torch.cat([before[len(force) :], accelerations])
    torch.testing.assert_close((after - before) / 1e-7, expected, rtol=1e-5, atol=1e-5)


def test_the_double_pendulum_keeps_its_energy_and_is_chaotic():
    env = DoublePendulum()
    path = simulate(env, (2.0, 2.0, 0.0, 0.0), (0.0, 0.0), 256)
    twin = simulate(env, (2.0 + 1e-9, 2.0, 0.0, 0.0), (0.0, 0.0), 256)
    potential = -G * (2 * path[:, 0].cos() + path[:, 1].cos())
    energy = torch.vmap(two_bobs)(path) + 2 * potential
    above_rest = energy[0] + 3 * G
    assert (energy - energy[0]).abs().max() < 0.05 * above_rest
    assert (path - twin)[-1].norm() > 1e3 * 1e-9


@pytest.mark.parametrize("stiffness", [10, 1e5])
def test_pushing_follows_the_published_equations(stiffness):
    env = Pushing(stiffness=stiffness, damping=0.6)
    state = env.init(1, torch.Generator())
    x, v = np.array([0.0, 1.0]), np.zeros(2)
    for push in np.random.default_rng(0).normal(0.1, 0.3, 30):
        spring = stiffness * max(1 - (x[1] - x[0]), 0)
        v = 0.6 * v + 0.005 * np.array([push - spring, spring]) / 0.1
        x = x + 0.005 * v
        cost = np.dot([0.1, 10, 0.1, 0.1], np.r_[x - [1, 2], v] ** 2) + push**2
        state, reward, _ = env.transition(state, tensor(push)[None])
        assert state[0].numpy() == pytest.approx(np.r_[x - [0, 1], v], rel=1e-6, abs=1e-9)
        assert -reward.item() == pytest.approx(cost)


def test_masses_that_just_touch_exert_no_force_and_pass_no_gradient():
    state = torch.zeros(1, 4, requires_grad=True)
    after, _, _ = Pushing().transition(state, torch.zeros(1, 1))
    assert torch.autograd.grad(after[0, 3], state)[0][0, 0] == 0


def test_the_hopper_matches_an_adaptive_integrator_through_a_bounce():
    def rates(_, state):
        height, velocity, leg = state
        leg_velocity = 20 * (0.1 * math.tanh(0.5) - leg)
        force = 1000 * max(leg - height, 0) * max(1 + 0.1 * (leg_velocity - velocity), 0)
        return velocity, force - G, leg_velocity

    expected = solve_ivp(rates, (0, 0.3), (0.1, 0.0, 0.0), rtol=1e-9, atol=1e-12).y[:, -1]
    path = simulate(Hopper(timestep=1e-3), (0.1, 0.0, 0.0), (0.5,), 300)
    assert path[:, 1].max() > 0.5
    assert path[-1].numpy() == pytest.approx(expected, abs=5e-3)


def test_the_hopper_rests_where_the_ground_carries_its_weight():
    path = simulate(Hopper(stiffness=500, dissipation=5), (0.0, 0.0, 0.0), (0.0,), 100)
    assert path[-1, 0].item() == pytest.approx(-G / 500, rel=1e-4)


def test_the_ball_stops_when_its_flight_meets_the_wall():
    angles = np.linspace(-0.3, 1.55, 200)
    expected = []
    for angle in angles:
        flight, to_wall = 2 * math.sin(angle) / G, 0.06 / math.cos(angle)
        height = math.sin(angle) * to_wall - G / 2 * to_wall**2
        expected.append(0.06 if to_wall < flight and height <= 0.02 else math.cos(angle) * flight)
    assert 0.06 in expected
    assert BallWall().loss(torch.tensor(angles)).numpy() == pytest.approx(-np.square(expected))


def test_the_pivot_has_a_cliff_on_each_side():
    losses = Pivot().loss(tensor(-0.79, -math.pi / 6, math.pi / 4, 0.79))
    assert losses.tolist() == pytest.approx([0, -0.25, -0.5, 0])


def test_the_step_has_a_gradient_of_zero_and_the_ramp_carries_the_whole_rise():
    def slope(action, width):
        return grad(Heaviside(width).loss)(tensor(action)[0]).item()

    assert Heaviside().loss(tensor(-1e-9, 0.0, 1.0)).tolist() == [0, 1, 1]
    assert [slope(action, 0) for action in (-1.0, 0.0, 1.0)] == [0, 0, 0]
    assert Heaviside(0.2).loss(tensor(-0.2, -0.05, 0.2)).tolist() == pytest.approx([0, 0.25, 1])
    assert quad(slope, -1, 1, args=(0.2,), points=(-0.1, 0.1))[0] == pytest.approx(1)
