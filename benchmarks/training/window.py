"""`Window` in mineral's own loop on rewarped, and its memory over many updates.

Run `python -m benchmarks.training.window` with one of:

    gradient RUN    mineral's gradient, with and without the change
    cost RUN        an update's CPU time, with 2 x 256 units
    figure RUN      a short training, drawn into docs/mineral.png
    memory          1,000 updates on a simulator in plain torch

RUN is a folder that mineral's SHAC or SAPO wrote. All but `memory` need mineral, rewarped and
`patch`. The change is the diff in docs/diffrl.md, applied to a copy of mineral's source.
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

import numpy as np
import psutil
import torch

import gradsweep

DOCS = Path(__file__).parents[2] / "docs"


def changed_class(folder, *replacements):
    from mineral.agents.diffrl import shac

    diff = re.search(r"```diff\n(.*?)```", (DOCS / "diffrl.md").read_text(), re.DOTALL)[1]
    for old, new in replacements:
        assert old in diff
        diff = diff.replace(old, new)
    copy = Path(folder, "shac.py")
    copy.write_text(inspect.getsource(shac))
    subprocess.run(["patch", "--quiet", copy], input=diff, text=True, check=True)
    module = types.ModuleType("changed")
    module.__package__ = shac.__package__
    exec(compile(copy.read_text(), copy, "exec"), vars(module))
    return module.SHAC


def make_agent(kind, run, folder, changes):
    from mineral import envs
    from omegaconf import OmegaConf

    config = OmegaConf.load(Path(run, "resolved_config.yaml"))
    for key, value in changes.items():
        OmegaConf.update(config, key, value, force_add=True)
    torch.manual_seed(0)
    agent = kind(config, logdir=tempfile.mkdtemp(dir=folder), env=envs.rewarped.make_envs(config))
    agent.initialize_env()
    return agent


def sized(envs, horizon):
    return {
        **{"task.env.numEnvs": envs, "agent.shac.num_actors": envs},
        "agent.shac.horizon_len": horizon,
    }


def gradient(run, folder):
    from mineral.agents import SHAC

    changes = {"agent.shac.truncate_grads": False, "agent.shac.actor_optim_kwargs.lr": 0.0}
    changes |= sized(16, 12) | {"task.env.episode_length": 20}
    found, ends = [], {"terminations": 0, "time-outs": 0}
    for kind in SHAC, changed_class(folder):
        agent, gradients = make_agent(kind, run, folder, changes), []
        agent.load(str(Path(run, "ckpt/final.pth")), ckpt_keys="actor|critic|obs_rms")
        # Staggered clocks and a high floor make episodes end in both ways, at different steps.
        agent.env.progress_buf += torch.arange(16, dtype=torch.int)
        agent.episode_lengths += torch.arange(16)
        agent.env.termination_height = 0.62
        for update in range(4):
            torch.manual_seed(update)
            agent.update_actor()
            gradients.append(torch.cat([p.grad.flatten() for p in agent.actor.parameters()]))
        found.append(torch.stack(gradients))
    for length in agent.episode_lengths_hist:
        ends["time-outs" if length >= 20 else "terminations"] += 1
    errors = (found[1] - found[0]).norm(dim=1) / found[0].norm(dim=1)
    return f"largest relative difference over 4 updates: {errors.max():.1e}, with {ends}"


def cost(run, folder):
    from mineral.agents import SHAC

    changes = sized(64, 16) | {"agent.network.actor_kwargs.mlp_kwargs.units": [256, 256]}
    kinds = SHAC, changed_class(folder, ("'pathwise'", "'hybrid'"))
    agents, seconds = [make_agent(kind, run, folder, changes) for kind in kinds], []
    for _ in range(6):
        for agent in agents:
            start = time.process_time()
            agent.update_actor()
            seconds.append(time.process_time() - start)
    plain, hybrid = np.median(np.reshape(seconds, (-1, 2))[1:], 0)
    return f"plain {plain:.2f} s, hybrid with variances {hybrid:.2f} s: {hybrid / plain:.2f} times"


def figure(run, folder, epochs=40, every=5):
    """The window gives the variances. The curvature takes rollouts, from where training is."""
    import wandb
    from matplotlib.figure import Figure

    wandb.init(mode="disabled")  # mineral's training always logs to it.
    changes = sized(32, 16) | {"agent.shac.max_epochs": 2}
    changes |= {"agent.shac.lr_schedule": "constant"}
    agent, windows, curvatures = make_agent(changed_class(folder), run, folder, changes), [], {}
    agent.initialize_env = lambda: None  # So that each call of `train` goes on from the last.
    for epoch in range(epochs):
        agent.epoch = 0
        for name in ("rewards", "lengths", "discounted_rewards"):  # `train` ends them as arrays.
            setattr(agent, f"episode_{name}_hist", [])
        agent.train()
        windows.append(agent.result)
        if epoch % every == 0:
            live = gradsweep.load_agent(agent)
            settings = live.settings | {"trajectories": 32, "start": "current", "check": False}
            curvatures[epoch] = gradsweep.analyze(
                agent.env, live.policy, value=live.value, **settings
            )

    drawing = Figure(figsize=(7, 6), layout="constrained")
    top, middle, bottom = drawing.subplots(3, sharex=True, height_ratios=[3, 3, 2])
    for name in ("score", "pathwise", "hybrid"):
        top.semilogy([x.variance.sel(estimator=name) for x in windows], label=name)
    for name in ("curvature", "secant_curvature"):
        value, se = np.array([(x[name], x[f"{name}_se"]) for x in curvatures.values()]).T
        middle.errorbar(list(curvatures), value, 2 * se, fmt="o", label=f"{name} ± 2 se")
    bottom.plot([x.recommended.item() for x in windows], "k.")
    top.set(ylabel="variance"), middle.set(ylabel="curvature")
    bottom.set(ylabel="recommended", xlabel="epoch"), bottom.margins(y=0.3)
    top.legend(), middle.legend()
    drawing.savefig(DOCS / "mineral.png", dpi=110)
    return f"drew {DOCS / 'mineral.png'}"


def memory():
    sys.path.insert(0, str(Path(__file__).parents[2] / "tests/support"))
    from shac import Actor, Swings, fill, make_critic

    torch.manual_seed(0)
    actor, critic, env, process = Actor(), make_critic(), Swings(64), psutil.Process()
    window, optimizer = gradsweep.Window(actor), torch.optim.Adam(actor.parameters())
    with tempfile.TemporaryDirectory() as folder, gradsweep.Log(Path(folder, "log.zarr")) as log:
        for update in range(1, 1001):
            optimizer.zero_grad()
            log.append(fill(window, env, critic, 8).backward("hybrid"))
            optimizer.step()
            if update in (100, 250, 500, 1000):
                print(f"after {update} updates: {process.memory_info().rss / 2**20:.1f} MiB")


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    if sys.argv[1] == "memory":
        memory()
    else:
        with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
            line = globals()[sys.argv[1]](sys.argv[2], scratch)
        print(line)
