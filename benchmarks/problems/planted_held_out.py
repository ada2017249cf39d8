"""Faults that were planted after the methods of `diagnose` were fixed, in three new simulators.

As in planted.py, a guilty line ends in `# fault`, and `when` is the fault's step.
"""

import torch
import warp as wp

from .planted import Rescaled, at

DT = 0.1


class Puck:
    """A pure simulator: a puck on a plane, pushed along x, with a clock as its last entry."""

    cause = when = None
    action_size, observed = 1, 4

    def init(self, n, generator):
        return torch.cat([torch.rand(n, 4, generator=generator) - 0.5, torch.zeros(n, 1)], 1)

    def observe(self, state):
        return state[:, :4]

    def push(self, place, speed, u, t):
        return torch.cat([u, 0.5 * place[:, :1]], 1) - place - 0.2 * speed

    def move(self, place, speed, u, t):
        speed = speed + DT * self.push(place, speed, u, t)
        return place + DT * speed, speed

    def cost(self, place, speed, t):
        return (place - 0.3).square().sum(1)

    def transition(self, state, action):
        t = state[:, 4]
        place, speed = self.move(state[:, :2], state[:, 2:4], action, t)
        state = torch.cat([place, speed, t[:, None] + 1], 1)
        return state, -self.cost(place, speed, t), torch.zeros_like(t, dtype=torch.bool)


class Motor:
    """A stateful simulator: a motor whose current is never observed."""

    cause = when = None
    num_envs, num_actions = 32, 1

    def reset(self):
        self.angle, self.spin, self.current = torch.rand(3, self.num_envs) - 0.5
        self.t = torch.zeros(self.num_envs)
        return torch.stack([self.angle, self.spin], 1)

    def torque(self):
        return 3 * self.current - self.angle - 0.3 * self.spin

    def cost(self):
        return (self.angle - 0.4).square()

    def step(self, action):
        self.current = 0.6 * self.current + 0.4 * action[:, 0]
        self.spin = self.spin + DT * self.torque()
        self.angle = self.angle + DT * self.spin
        reward, self.t = -self.cost(), self.t + 1
        return torch.stack([self.angle, self.spin], 1), reward, self.t < 0, {}


@wp.func
def _drag(spin: float):
    return 2.0 * spin


@wp.func_grad(_drag)
def _wrong_drag(spin: float, cotangent: float):
    wp.adjoint[spin] += -2.0 * cotangent


@wp.kernel
def _swing(
    before: wp.array2d(dtype=float), constant: wp.array2d(dtype=float), fault: int,
    after: wp.array2d(dtype=float),
):  # fmt: skip
    i = wp.tid()
    angle, spin = before[i, 0], before[i, 1]
    torque = 3.0 * before[i, 2] - 4.0 * wp.sin(angle)
    if fault == 1:
        torque += wp.sqrt(0.0 * angle)
    if fault == 2:
        torque -= _drag(spin)
    if fault == 3:
        torque -= 3.0 * constant[i, 1]
    if fault == 4 and spin > 0.0:
        torque -= 3.0
    if fault == 5:
        torque += 900.0 * wp.sin(angle) - 5.0 * spin
    after[i, 1] = spin + DT * torque
    after[i, 0] = angle + DT * (spin + DT * torque)


class _Launch(torch.autograd.Function):
    @staticmethod
    def forward(ctx, before, fault):
        ctx.before = wp.from_torch(before.detach().clone(), requires_grad=True)
        constant = wp.from_torch(before.detach().clone())
        ctx.after = wp.zeros((len(before), 2), dtype=float, device="cpu", requires_grad=True)
        with wp.Tape() as ctx.tape:
            inputs = [ctx.before, constant, fault]
            wp.launch(_swing, len(before), inputs, [ctx.after], device="cpu")
        return wp.to_torch(ctx.after, requires_grad=False).clone()

    @staticmethod
    def backward(ctx, cotangent):
        ctx.tape.backward(grads={ctx.after: wp.from_torch(cotangent.contiguous())})
        gradient = wp.to_torch(ctx.before.grad).clone()
        ctx.tape.zero()
        return gradient, None


class Kernel:
    """A pendulum in a Warp kernel. `fault` is switched on at step `when`, or at every step."""

    cause = when = None
    num_envs, num_actions, fault = 32, 1, 0

    def reset(self):
        wp.init()
        self.state, self.t = torch.rand(self.num_envs, 2) - 0.5, 0
        return self.state

    def step(self, action):
        fault = self.fault if self.when in (None, self.t) else 0
        self.state, self.t = _Launch.apply(torch.cat([self.state, action], 1), fault), self.t + 1
        return self.state, self.state[:, 0].cos(), torch.zeros(self.num_envs, dtype=torch.bool), {}


class AngleOfParallels(Puck):
    cause, when = "nonfinite", 9

    def cost(self, place, speed, t):
        cosine = torch.where(at(t, 9, 20), 1 + 0 * place[:, 0], 0.5 * place[:, 0].tanh())
        return super().cost(place, speed, t) + 0.1 * cosine.acos()  # fault


class Overflow(Motor):
    cause, when = "nonfinite", 4

    def torque(self):
        heat = (self.current + 200 * at(self.t, 4, 7)).exp()  # fault
        return super().torque() - 0.01 * heat


class KernelRootAtZero(Kernel):
    cause, when, fault = "nonfinite", 6, 1


class HalvedForce(Puck):
    cause, when = "wrong_derivative", 3

    def push(self, place, speed, u, t):
        return super().push(place, speed, Rescaled.apply(u, 1 - 0.5 * at(t, 3)[:, None]), t)


class CostWithWrongSign(Motor):
    cause, when = "wrong_derivative", 10

    def cost(self):
        return Rescaled.apply(super().cost(), 1 - 2.0 * at(self.t, 10))


class KernelWrongAdjoint(Kernel):
    cause, when, fault = "wrong_derivative", 8, 2


class ThroughAList(Puck):
    cause = "cut"

    def push(self, place, speed, u, t):
        return super().push(place, torch.tensor(speed.tolist(), dtype=speed.dtype) * 4, u, t)


class CurrentOverwritten(Motor):
    cause, when = "cut", 5

    def torque(self):
        if self.t[0] == 5:
            self.current = self.current.data
        return super().torque()


class KernelArrayWithoutGrad(Kernel):
    cause, when, fault = "cut", 7, 3


class RoundedThrust(Puck):
    cause = "jump"

    def push(self, place, speed, u, t):
        notch = (2 * u).round() / 2  # fault
        return super().push(place, speed, u + notch, t)


class LateFine(Motor):
    cause, when = "jump", 12

    def cost(self):
        fast = self.spin > 0.2  # fault
        return super().cost() + 2.0 * (fast & at(self.t, 12))


class KernelBrake(Kernel):
    cause, when, fault = "jump", 5, 4


class StretchAndFold(Puck):
    cause = "explosion"

    def move(self, place, speed, u, t):
        return (4 * place + speed.flip(1)).sin(), 0.3 * place + 0.1 * u


class Cogging(Motor):
    cause, when = "explosion", 6

    def torque(self):
        return super().torque() + 4 * at(self.t, 6) * (2000 * self.angle).cos()


class KernelChaos(Kernel):
    cause, fault = "explosion", 5


class DifferenceOfSquares(Puck):
    cause = "precision"

    def cost(self, place, speed, t):
        far = place + 2000
        return (far.square() - 2 * 2000.3 * far + 2000.3**2).sum(1)


class StoredInHalf(Puck):
    cause = "precision"

    def move(self, place, speed, u, t):
        place, speed = super().move(place, speed, u, t)
        return (place + 100).half().to(place) - 100, speed


class Odometer(Motor):
    cause = "precision"

    def torque(self):
        self.angle = (self.angle + 1e6) - 1e6
        return super().torque()


FAULTY = [
    *(AngleOfParallels, Overflow, KernelRootAtZero),
    *(HalvedForce, CostWithWrongSign, KernelWrongAdjoint),
    *(ThroughAList, CurrentOverwritten, KernelArrayWithoutGrad),
    *(RoundedThrust, LateFine, KernelBrake),
    *(StretchAndFold, Cogging),
    *(DifferenceOfSquares, StoredInHalf, Odometer),
]
USED_IN_DEVELOPMENT = [KernelChaos]
SOUND = [Puck, Motor, Kernel]
