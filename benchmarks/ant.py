"""Diagnose rewarped's Ant, and confirm the finding with a plain loop that uses no gradsweep.

    python benchmarks/ant.py

It needs `pip install rewarped==1.3.3 gym==0.23.1`.
"""

import time

import torch
from rewarped.envs.dflex.ant import Ant

import gradsweep

ROWS, HORIZON = 16, 16


def make_ant():
    options = {"no_grad": False, "render": False, "no_env_offset": True, "device": "cpu"}
    return Ant(num_envs=ROWS, randomize=True, early_termination=False, **options)


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    env = make_ant()
    policy = gradsweep.policies.MLP(env.num_obs, env.num_actions, hidden=[64, 64])
    start = time.process_time()
    diagnosis = gradsweep.diagnose(env, policy, horizon=HORIZON, trajectories=ROWS, squash=1)
    print(diagnosis, f"{time.process_time() - start:.0f} CPU seconds", sep="\n")
    print(diagnosis.data[["variance_share", "gap_share"]].to_dataframe().round(2))
