"""A cart-pole in Newton as a stateful environment. Warp's tape is the backward pass of a step.

pip install newton==1.9.0
"""

from itertools import pairwise

import newton
import torch
import warp as wp


class Step(torch.autograd.Function):
    """From joint positions, velocities and forces to the next positions and velocities."""

    @staticmethod
    def forward(ctx, env, *tensors):
        # Each substep writes a state of its own, since the tape reads them all again.
        states = [env.model.state() for _ in range(env.substeps + 1)]
        control = env.model.control()
        ctx.inputs = states[0].joint_q, states[0].joint_qd, control.joint_f
        ctx.outputs = states[-1].joint_q, states[-1].joint_qd
        for array, tensor in zip(ctx.inputs, tensors, strict=True):
            view(array).copy_(tensor.flatten())
        with wp.Tape() as ctx.tape:
            for before, after in pairwise(states):
                env.solver.step(before, after, control, None, env.dt / env.substeps)
        ctx.rows = env.num_envs
        return tuple(view(array).clone().view(ctx.rows, -1) for array in ctx.outputs)

    @staticmethod
    def backward(ctx, *cotangents):
        for array, cotangent in zip(ctx.outputs, cotangents, strict=True):
            view(array.grad).copy_(cotangent.flatten())
        ctx.tape.backward()
        gradients = [view(array.grad).clone().view(ctx.rows, -1) for array in ctx.inputs]
        ctx.tape.zero()
        return None, *gradients


def view(array):
    return wp.to_torch(array, requires_grad=False)


class CartPole:
    """The action pushes the cart. The cost is the squared angle, and a little for the rest."""

    num_actions = 1

    def __init__(self, model, num_envs, device="cpu", dt=0.05, substeps=2):
        robot, scene = newton.ModelBuilder(), newton.ModelBuilder()
        robot.add_mjcf(model)
        scene.replicate(robot, num_envs)
        self.model = scene.finalize(device=device, requires_grad=True)
        self.solver = newton.solvers.SolverFeatherstone(self.model, angular_damping=0.0)
        self.num_envs, self.device, self.dt, self.substeps = num_envs, device, dt, substeps

    def reset(self):
        self.q, self.qd = 0.4 * torch.rand(2, self.num_envs, 2, device=self.device) - 0.2
        return torch.cat([self.q, self.qd], -1)

    def clear_grad(self):
        self.q, self.qd = self.q.detach(), self.qd.detach()

    def step(self, action):
        force = torch.cat([10 * action, torch.zeros_like(action)], -1)
        self.q, self.qd = Step.apply(self, self.q, self.qd, force)
        cost = self.q[:, 1] ** 2 + 0.1 * self.q[:, 0] ** 2 + 0.01 * self.qd.square().sum(-1)
        return torch.cat([self.q, self.qd], -1), -cost, torch.zeros_like(cost, dtype=torch.bool), {}
