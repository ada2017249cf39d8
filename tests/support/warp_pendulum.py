"""Pendulums in a Warp kernel behind an `autograd.Function`, and the same physics in torch."""

import torch
import warp as wp


@wp.kernel
def _swing(
    angle: wp.array(dtype=float),
    spin: wp.array(dtype=float),
    torque: wp.array(dtype=float),
    gravity: float,
    next_angle: wp.array(dtype=float),
    next_spin: wp.array(dtype=float),
):
    i = wp.tid()
    faster = spin[i] + 0.1 * (3.0 * wp.tanh(torque[i]) - gravity * wp.sin(angle[i]))
    next_spin[i] = faster
    next_angle[i] = angle[i] + 0.1 * faster


class _Swing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gravity, *tensors):
        ctx.inputs = [wp.from_torch(x.detach().clone(), requires_grad=True) for x in tensors]
        ctx.outputs = [wp.zeros_like(ctx.inputs[0], requires_grad=True) for _ in range(2)]
        with wp.Tape() as ctx.tape:
            wp.launch(_swing, len(tensors[0]), [*ctx.inputs, gravity], ctx.outputs, device="cpu")
        return tuple(wp.to_torch(x, requires_grad=False).clone() for x in ctx.outputs)

    @staticmethod
    def backward(ctx, *cotangents):
        seeds = [wp.from_torch(x.detach().contiguous()) for x in cotangents]
        ctx.tape.backward(grads=dict(zip(ctx.outputs, seeds, strict=True)))
        gradients = [wp.to_torch(x.grad).clone() for x in ctx.inputs]
        ctx.tape.zero()
        return None, *gradients


class TorchPendulums:
    num_actions = 1

    def __init__(self, num_envs, gravity=5.0):
        self.num_envs, self.gravity = num_envs, float(gravity)
        self.seen = []

    def reset(self):
        self.angle, self.spin = 1 + torch.rand(self.num_envs), torch.zeros(self.num_envs)
        return self.observe()

    def observe(self):
        return torch.stack([self.angle, self.spin], -1)

    def swing(self, angle, spin, torque):
        spin = spin + 0.1 * (3 * torque.tanh() - self.gravity * angle.sin())
        return angle + 0.1 * spin, spin

    def step(self, action):
        self.seen.append((self.observe().detach(), action.detach()))
        self.angle, self.spin = self.swing(self.angle, self.spin, action[:, 0])
        done = torch.zeros(self.num_envs, dtype=torch.bool)
        return self.observe(), -self.angle.square(), done, {}


class WarpPendulums(TorchPendulums):
    def __init__(self, num_envs, gravity=5.0):
        super().__init__(num_envs, gravity)
        wp.init()

    def swing(self, angle, spin, torque):
        return _Swing.apply(self.gravity, angle, spin, torque)
