"""mujoco-torch's half-cheetah as a pure environment.

pip install mujoco-torch==0.2.0 mujoco==3.6.0
"""

from importlib.resources import files

import mujoco
import mujoco_torch
import torch


class HalfCheetah:
    """The reward is forward speed less 0.1 times the squared action. It needs float64."""

    action_size = 6

    def __init__(self, substeps: int = 2, solver_iterations: int = 4):
        xml = files("mujoco_torch") / "test_data" / "halfcheetah.xml"
        model = mujoco.MjModel.from_xml_string(xml.read_text())
        model.opt.iterations = model.opt.ls_iterations = solver_iterations
        data = mujoco.MjData(model)
        mujoco.mj_forward(model, data)

        self.substeps, self.duration = substeps, substeps * model.opt.timestep
        self.model, self.rest = mujoco_torch.device_put(model), mujoco_torch.device_put(data)
        # With a fixed number of iterations, no trajectory waits for the others to converge.
        self.substep = torch.vmap(lambda d: mujoco_torch.step(self.model, d, fixed_iterations=True))

    def init(self, n, generator):
        qpos = 0.2 * torch.rand(n, 9, generator=generator, dtype=torch.float64) - 0.1
        qpos[:, 1] = -0.08  # Low enough for the feet to meet the ground within a few steps.
        return qpos, 0.1 * torch.randn(n, 9, generator=generator, dtype=torch.float64)

    def observe(self, state):
        qpos, qvel = state
        return torch.cat([qpos[:, 1:], qvel], dim=-1)

    def transition(self, state, action):
        qpos, qvel = state
        for _ in range(self.substeps):
            # mujoco-torch writes into its data, so each substep starts from a fresh copy.
            data = self.rest.expand(len(qpos)).clone().replace(qpos=qpos, qvel=qvel, ctrl=action)
            data = self.substep(data)
            qpos, qvel = data.qpos, data.qvel
        speed = (qpos[:, 0] - state[0][:, 0]) / self.duration
        reward = speed - 0.1 * action.square().sum(-1)
        return (qpos, qvel), reward, torch.zeros_like(reward, dtype=torch.bool)
