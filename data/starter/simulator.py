"""A ball in a box with springy walls, which the policy steers towards a target.

Replace it with your own: any object with these four members will do, and so will a stateful one
with num_envs, num_actions, reset() and step(). Trajectories come first in every tensor.
"""

import torch


class BallInBox:
    action_size = 1

    def __init__(self, stiffness: float = 100.0, target: float = 0.2):
        self.stiffness = stiffness
        self.target = target

    def init(self, n, generator):
        """The first states. Draw from `generator`, so that rollouts repeat."""
        return {
            "position": 0.4 * torch.rand(n, generator=generator) - 0.2,
            "velocity": 2.0 * torch.randn(n, generator=generator),
        }

    def observe(self, state):
        return torch.stack([state["position"], state["velocity"]], dim=-1)

    def transition(self, state, action):
        """The next state, the reward and whether the episode is over, without writing in place."""
        position, force = state["position"], action[:, 0]
        depth = position - position.clamp(-0.25, 0.25)
        velocity = state["velocity"] + 0.02 * (10 * force - self.stiffness * depth)
        position = position + 0.02 * velocity

        reward = -((position - self.target) ** 2) - 0.01 * force**2
        done = position.abs() > 2
        return {"position": position, "velocity": velocity}, reward, done
