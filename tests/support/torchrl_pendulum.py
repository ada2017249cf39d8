"""TorchRL's pendulum with a record of its inputs, and a plain loop of the same equations."""

import torch
from simulators import plain_loop
from torchrl.envs import PendulumEnv


class RecordedPendulum(PendulumEnv):
    def _step(self, data):
        self.__dict__.setdefault("seen", []).append(data.detach().clone())
        return super()._step(data)


def pendulum_loops(policy, seen, limit=100, **settings):
    """The equations that TorchRL documents, in float64."""

    def wrap(angle):
        return (angle + torch.pi) % (2 * torch.pi) - torch.pi

    def transition(state, action, t):
        (angle, spin), torque = state[0], action[0, 0].clamp(-2, 2)
        cost = wrap(angle) ** 2 + 0.1 * spin**2 + 0.001 * torque**2
        spin = (spin + 0.05 * (15 * angle.sin() + 3 * torque)).clamp(-8, 8)
        return torch.stack([wrap(angle + 0.05 * spin), spin])[None], -cost, False, t + 1 == limit

    def observe(state):
        return {"th": state[:, :1], "thdot": state[:, 1:]}

    starts = torch.stack([seen[0]["th"], seen[0]["thdot"]], -1).double()
    actions = torch.stack([step["action"] for step in seen], 1).double()
    return [
        plain_loop(policy, start[None], played[:, None], observe, transition, **settings)
        for start, played in zip(starts, actions, strict=True)
    ]
