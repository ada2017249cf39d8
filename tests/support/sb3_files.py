"""Files in the layout of Stable-Baselines3."""

import base64
import io
import json
import pickle
import zipfile

import numpy as np
import torch
from gymnasium.spaces import Box

OBSERVATIONS, ACTIONS = Box(-9, 9, (3,)), Box(-0.5, 1.5, (1,))


class RunningMeanStd:
    def __init__(self):
        self.mean, self.var = np.array([0.5, -1.0, 0.0]), np.array([4.0, 0.01, 1.0])


class VecNormalize:
    def __init__(self, norm_obs=True):
        self.obs_rms, self.norm_obs = RunningMeanStd(), norm_obs
        self.epsilon, self.clip_obs = 0.02, 3.0

    def normalize_obs(self, x):
        x = (x.numpy() - self.obs_rms.mean) / np.sqrt(self.obs_rms.var + self.epsilon)
        return torch.tensor(x.clip(-3, 3)).float()


def serialized(content):
    content = content if isinstance(content, bytes) else pickle.dumps(content, 5)
    return {":serialized:": base64.b64encode(content).decode()}


def write_zip(path, weights, module="common", actions=ACTIONS, observations=OBSERVATIONS, **data):
    by_name = f"cstable_baselines3.{module}.policies\nPolicy\n.".encode()
    entries = {"policy_class": by_name, "action_space": actions, "observation_space": observations}
    entries = {name: serialized(value) for name, value in entries.items()}
    torch.save(weights, file := io.BytesIO())
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(
            "data", json.dumps({"num_timesteps": 64, "policy_kwargs": {}} | entries | data)
        )
        archive.writestr("policy.pth", file.getvalue())
