"""The default training against SHAC: two of the four methods in the workflow `shac`.

    python -m benchmarks.training.shac STORE [--seeds 6] [--robots cheetah planar_hopper ant]

It goes on where the store ends, prints the final returns, and draws docs/shac.png.
"""

import argparse
import json
import time
from itertools import product
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from distributed import Client

import gradsweep
from gradsweep.pipeline.analysis.training import with_interval
from gradsweep.pipeline.report.plots.style import COLORS

METHODS = {"SHAC": ("pathwise", False), "default": ("adaptive", True)}
STIFF = {"cheetah": 1e6, "planar_hopper": 1e6, "ant": 4e5}


def train(store, robots, seeds):
    grounds = [x for name in robots for x in (name, {"name": name, "stiffness": STIFF[name]})]
    with Client(processes=False, n_workers=1, threads_per_worker=1, dashboard_address=None) as one:
        for env, (method, (estimator, reuse)) in product(grounds, METHODS.items()):
            axes = {"env": [env], "train.estimator": [estimator], "train.reuse": [reuse]}
            overrides = [f"sweep.{k}={json.dumps(x)}" for k, x in (axes | {"seed": seeds}).items()]
            started = time.process_time()
            gradsweep.run("shac", store, one, overrides=overrides, progress=False)
            print(env, method, f"{time.process_time() - started:.0f} CPU seconds", flush=True)


def show(results):
    count = results.sizes["env"]
    figure, axes = plt.subplots(
        2, -(-count // 2), figsize=(1.9 * count, 5), sharex=True, squeeze=False
    )
    for env, ax in zip(sorted(results.env.values, key=len), axes.flat, strict=False):
        for method, (estimator, reuse) in METHODS.items():
            runs = results.sel(env=env, train_estimator=estimator, train_reuse=reuse)
            returns = runs.episode_return.where(runs.status == "done").transpose("iteration", ...)
            final = returns.values[-1]
            print(env, method, with_interval(final), np.round(final), sep="  ")
            steps = runs.simulator_steps.max("seed").cumsum() / 1000
            color = COLORS[estimator]
            ax.plot(steps, returns, color=color, linewidth=1)[0].set_label(method)
        robot = next(name for name in STIFF if name in env)
        ax.set_title(robot if env == robot else f"{robot} on stiff ground", fontsize=10)
    axes[0, 0].legend(frameon=False)
    figure.supxlabel("thousands of simulator steps")
    figure.supylabel("return, for each seed")
    figure.tight_layout()
    figure.savefig(Path(__file__).parents[2] / "docs" / "shac.png", dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store")
    parser.add_argument("--seeds", type=int, default=6)
    parser.add_argument("--show", action="store_true", help="only show what the store holds")
    parser.add_argument("--robots", nargs="+", choices=STIFF, default=list(STIFF))
    arguments = parser.parse_args()
    seeds = list(range(arguments.seeds))
    if not arguments.show:
        train(arguments.store, arguments.robots, seeds)
    show(gradsweep.open_results(arguments.store).sel(seed=seeds))
