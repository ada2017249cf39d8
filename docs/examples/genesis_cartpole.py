"""A cart-pole in Genesis as a stateful environment. Its steps are nodes of torch's own graph.

pip install genesis-world==1.4.5
"""

import functools

import genesis as gs
import torch


@functools.cache  # A process may start Genesis only once, and a worker builds several scenes.
def start(device):
    gs.init(backend=gs.cpu if device == "cpu" else gs.gpu, logging_level="warning")


def first_order_only(gradient):
    """Genesis 1.4.5 ends the process in a backward pass with `create_graph`. An error is kinder."""
    if torch.is_grad_enabled():
        raise RuntimeError("Genesis has no second derivative")


class CartPole:
    """The action pushes the cart. The cost is the squared angle, and a little for the rest."""

    num_actions = 1

    def __init__(self, model, num_envs, device="cpu", dt=0.05, substeps=2):
        start(device)
        self.scene = gs.Scene(
            sim_options=gs.options.SimOptions(dt=dt, substeps=substeps, requires_grad=True),
            rigid_options=gs.options.RigidOptions(enable_collision=False, disable_constraint=True),
        )
        self.robot = self.scene.add_entity(gs.morphs.MJCF(file=model, default_armature=None))
        self.scene.build(n_envs=num_envs)
        self.num_envs, self.device = num_envs, device

    def reset(self):
        self.q, self.qd = 0.4 * torch.rand(2, self.num_envs, 2, device=self.device) - 0.2
        self.clear_grad()
        return torch.cat([self.q, self.qd], -1)

    def clear_grad(self):
        """Start a new tape from the present state."""
        self.scene.reset()
        self.robot.set_qpos(self.q.detach())
        self.robot.set_dofs_velocity(self.qd.detach())

    def step(self, action):
        self.robot.control_dofs_force(torch.cat([10 * action, torch.zeros_like(action)], -1))
        self.scene.step()
        # Only a state carries gradients: get_qpos() and its like do not.
        state = self.scene.rigid_solver.get_state()
        self.q, self.qd = state.qpos, state.dofs_vel
        if self.q.requires_grad:
            self.q.register_hook(first_order_only)
            self.qd.register_hook(first_order_only)
        cost = self.q[:, 1] ** 2 + 0.1 * self.q[:, 0] ** 2 + 0.01 * self.qd.square().sum(-1)
        return torch.cat([self.q, self.qd], -1), -cost, torch.zeros_like(cost, dtype=torch.bool), {}
