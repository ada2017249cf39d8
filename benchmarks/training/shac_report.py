"""The tables and the figure of `benchmarks.training.shac`, from whatever its folder holds.

python -m benchmarks.training.shac_report FOLDER
"""

import json
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from scipy import stats

from benchmarks.training import shac
from gradsweep.pipeline.report.plots.style import COLORS

NAMES = {"cheetah": "Cheetah", "planar_hopper": "Hopper", "ant": "Ant"}
LOOKS = {
    "adaptive": ("default", COLORS["adaptive"]),
    "pathwise": ("SHAC, tuned on published ground", COLORS["pathwise"]),
    "gae(0.95)": ("score with GAE", COLORS["score"]),
    "ivw_h": ("IVW-H", COLORS["min_variance"]),
}


def line(name, found, ours):
    """The mean with its standard error, and a rank test against the default."""
    ratio, pvalue = ours.mean() / found.mean(), stats.mannwhitneyu(ours, found).pvalue
    error = found.std(ddof=1) / len(found) ** 0.5 if len(found) > 1 else np.nan
    mean = f"{found.mean():6.0f} ± {error:4.0f}"
    return f"  {name:20} {mean}  default / it {ratio:5.2f}  p {pvalue:.3f}"


def tables(folder, robot):
    for stiff in (False, True):
        ours = shac.Runs(folder, robot, shac.DEFAULT, stiff)
        if not ours.store.exists():
            continue
        print(ours.store.parent.name)
        for store in sorted(ours.store.parent.glob("*.zarr")):
            runs = shac.Runs(folder, robot, shac.Method(store.stem, ""), stiff)
            if not (results := runs.results()).status.isin(["done", "failed"]).all():
                continue
            steps = results.simulator_steps.sum("iteration").max().item()
            print(line(store.stem, runs.final(), ours.final()), f"{steps:9,.0f} steps", end="  ")
            print(runs.final().round())
        for rule, found in lengths(folder).get(robot, {}).items() if not stiff else ():
            print(line(rule, np.array(found), ours.final()), np.round(found))


def lengths(folder):
    path = folder / "lengths.json"
    return json.loads(path.read_text()) if path.exists() else {}


def draw(folder):
    figure = Figure(figsize=(9, 5.4), layout="constrained")
    for (robot, name), axes in zip(
        NAMES.items(), figure.subplots(2, 3, sharex=True).T, strict=True
    ):
        rivals = shac.stiff_shac(folder, robot) + shac.stiff(folder, robot)
        grounds = {name: shac.plain_shac(folder, robot) + shac.default(folder, robot)}
        grounds[f"{name} on stiff ground"] = rivals
        for ax, (title, shown) in zip(axes, grounds.items(), strict=True):
            for runs in (x for x in shown if x.store.exists()):
                results, color = runs.results(), LOOKS[runs.method.estimator][1]
                curves = results.episode_return.transpose("seed", ...).values
                steps = results.simulator_steps.max("seed").cumsum() / 1000
                ax.plot(steps, curves.mean(0), color=color)
                ax.fill_between(steps, curves.min(0), curves.max(0), color=color, alpha=0.15, lw=0)
            ax.set_title(title, fontsize=10)
    handles = [Line2D([], [], color=color, label=text) for text, color in LOOKS.values()]
    figure.legend(handles=handles, loc="outside upper center", ncols=4, frameon=False)
    figure.supxlabel("thousands of simulator steps", fontsize=10)
    figure.supylabel("return: the mean and the range of the seeds", fontsize=10)
    figure.savefig(Path(__file__).parents[2] / "docs" / "shac.png", dpi=100)


if __name__ == "__main__":
    for robot in NAMES:
        tables(Path(sys.argv[1]), robot)
    draw(Path(sys.argv[1]))
