"""Diagnose rewarped's Ant, and confirm the finding with a plain loop that uses no gradsweep.

    python -m benchmarks.diagnosis.ant

It needs `pip install rewarped==1.3.3 gym==0.23.1`.
"""

import time

import torch
from rewarped.envs.dflex.ant import Ant

import gradsweep

ROWS, HORIZON = 16, 16


def make_ant(lift=0.0):
    """`lift` raises its start, so that it never reaches the ground."""

    class Lifted(Ant):
        def create_articulation(self, builder):
            super().create_articulation(builder)
            builder.joint_q[1] += lift

    options = {"no_grad": False, "render": False, "no_env_offset": True, "device": "cpu"}
    env = Lifted(num_envs=ROWS, randomize=True, early_termination=False, **options)
    env.reset()
    return env


def ratios(env, step, entry):
    """Autograd over finite differences, for `entry` one step after the action of `step`.

    Only the robots count in which differences of two sizes agree to 3%.
    """
    torch.manual_seed(1)
    actions, direction = 0.3 * torch.randn(2, step + 2, ROWS, env.num_actions)

    def seen(shift):
        torch.manual_seed(2)
        env.clear_grad()
        env.reset()
        for t, action in enumerate(actions):
            observation = env.step((action + (t == step) * shift * direction[t]).tanh())[0]
        return observation[:, entry]

    shift = torch.zeros(ROWS, 1, requires_grad=True)
    slope = torch.autograd.grad(seen(shift).sum(), shift)[0][:, 0]
    wide, narrow = ((seen(h) - seen(-h)).detach() / (2 * h) for h in (0.02, 0.005))
    return (slope / narrow)[(wide - narrow).abs() < 0.03 * narrow.abs()]


def confirm(entry):
    print("| Ant | Action of step | Robots compared | Off by over 5% | Ratios |")
    for name, env in {"as it is": make_ant(), "in the air": make_ant(lift=2.0)}.items():
        for step in (0, 5, 10):
            found = ratios(env, step, entry)
            wrong, span = int(((found - 1).abs() > 0.05).sum()), found.aminmax()
            row = f"{len(found)} | {wrong} | {span.min:.2f} to {span.max:.2f}"
            print(f"| {name} | {step} | {row} |", flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    env = make_ant()
    policy = gradsweep.policies.MLP(env.num_obs, env.num_actions, hidden=[64, 64])
    start = time.process_time()
    diagnosis = gradsweep.diagnose(env, policy, horizon=HORIZON, trajectories=ROWS, squash=1)
    print(diagnosis, f"{time.process_time() - start:.0f} CPU seconds", sep="\n")
    confirm(diagnosis.findings[0].entry)
