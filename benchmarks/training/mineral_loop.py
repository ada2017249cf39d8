"""`Window.update` in mineral's own SHAC, on the built-in planar hopper.

Run `python -m benchmarks.training.mineral_loop` with one of:

    same     how far the change, set to be SHAC, moves the actor from where mineral takes it
    learn    a short training with and without the change

It needs mineral, gym and `patch`. The change is the diff in docs/diffrl.md, applied to a copy of
mineral's source.
"""

import contextlib
import inspect
import io
import re
import subprocess
import sys
import tempfile
import time
import types
import warnings
from pathlib import Path

import hydra
import mineral
import torch
import wandb
from gym import spaces
from mineral.agents.diffrl import shac
from torch.nn.utils import parameters_to_vector

import gradsweep

MANUAL = Path(__file__).parents[2] / "docs" / "diffrl.md"
CALL = "update(self.actor_optim, max_norm=self.shac_config.max_grad_norm"
AS_SHAC = {
    "update": [(CALL, f"{CALL}, estimator='pathwise', reuse=False")],
    "backward": [
        (CALL, "backward('pathwise', scale=1 / self.horizon_len"),
        ("+        actor_closure()", "+        self.actor_optim.step(actor_closure)"),
    ],
}


class Running:
    """A pure simulator with the interface of DiffRL's and rewarped's."""

    def __init__(self, env, rows, length):
        self.env, self.num_envs, self.max_episode_length = env, rows, length
        self.generator = torch.Generator().manual_seed(0)
        self.num_obs, self.num_actions = self.reset().shape[1], env.action_size
        self.observation_space = spaces.Box(-1e9, 1e9, (self.num_obs,))
        self.action_space = spaces.Box(-1, 1, (self.num_actions,))

    def _fresh(self):
        return self.env.init(self.num_envs, self.generator).float()

    def reset(self):
        self.state = self._fresh()
        self.age, self.rewards, self.ends = torch.zeros(self.num_envs), [], [0, 0]
        return self.env.observe(self.state)

    def clear_grad(self):
        self.state = self.state.detach()

    def initialize_trajectory(self):
        self.clear_grad()
        return self.env.observe(self.state)

    def step(self, action):
        reached, reward, fell = self.env.transition(self.state, action)
        done = fell | (self.age + 1 >= self.max_episode_length)
        self.state = self._fresh().where(done[:, None], reached)
        self.age = (self.age + 1) * ~done
        self.rewards.append(reward.mean().item())
        self.ends = [self.ends[0] + int(fell.sum()), self.ends[1] + int((done & ~fell).sum())]
        info = {"obs_before_reset": self.env.observe(reached)}
        return self.env.observe(self.state), reward, done, info


def changed_shac(folder, replacements=()):
    """`replacements` change the diff first."""
    diff = re.search(r"```diff\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1]
    copy = Path(folder, "shac.py")
    copy.write_text(inspect.getsource(shac))
    for old, new in replacements:
        assert old in diff
        diff = diff.replace(old, new)
    subprocess.run(["patch", "--quiet", copy], input=diff, text=True, check=True)
    module = types.ModuleType("changed")
    module.__package__ = shac.__package__
    exec(compile(copy.read_text(), copy, "exec"), vars(module))
    return module.SHAC


def trained(kind, folder, env, updates, horizon, name="DFlexAntSHAC"):
    """How mineral's own `train` moves its actor."""
    own = {"max_epochs": updates + 1, "horizon_len": horizon, "critic_iterations": 4}
    overrides = [f"agent.shac.{key}={x}" for key, x in own.items()]
    overrides += ["++agent.shac.share_encoder=False", f"task.env.numEnvs={env.num_envs}"]
    overrides += ["task=Rewarped", f"agent={name}", "sim_device=cpu", "rl_device=cpu"]
    with hydra.initialize_config_dir(
        str(Path(mineral.__file__).parent / "cfgs"), version_base="1.1"
    ):
        config = hydra.compose("config", overrides)
    torch.manual_seed(0)
    with wandb.init(mode="disabled"), contextlib.redirect_stdout(io.StringIO()):
        agent = kind(config, logdir=tempfile.mkdtemp(dir=folder), env=env)
        agent.epoch, first = 0, parameters_to_vector(agent.actor.parameters()).detach()
        agent.train()
    return parameters_to_vector(agent.actor.parameters()).detach() - first


def same(folder):
    """With `pathwise` and no reuse, the change should change nothing."""
    for name in ("DFlexAntSHAC", "DFlexAntSAPO"):
        kinds = {call: changed_shac(folder, x) for call, x in AS_SHAC.items()}
        for call, kind in ({"own": shac.SHAC} | kinds).items():
            env = Running(Brittle(substeps=4, timestep=1 / 240), 16, 10)
            move = trained(kind, folder, env, 4, 8, name)
            if call == "own":
                own = move
            error = (move - own).norm() / own.norm()
            print(f"{name}, {call}: falls and time-outs {env.ends}, difference {error:.1e}")


def learn(folder, updates=20, horizon=16):
    for label, kind in {"mineral": shac.SHAC, "with update": changed_shac(folder)}.items():
        env, start = Running(gradsweep.envs.PlanarHopper(), 64, 1000), time.process_time()
        trained(kind, folder, env, updates, horizon)
        quarters = torch.tensor(env.rewards).view(4, -1).mean(1).numpy().round(2)
        seconds = (time.process_time() - start) / updates
        print(f"{label}: rewards a step, by quarter, {quarters}; {seconds:.2f} CPU s an update")


class Brittle(gradsweep.envs.PlanarHopper):
    """It falls at a slight tilt, so that a few steps show episodes that end in both ways."""

    def transition(self, state, action):
        state, reward, _ = super().transition(state, action)
        return state, reward, state[:, 2].abs() > 0.045


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch:
        {"same": same, "learn": learn}[sys.argv[1]](scratch)
