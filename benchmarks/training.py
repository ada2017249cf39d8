"""How well training ends: CurvatureSGD beside tuned SGD and Adam, and hybrid beside its parents.

    python benchmarks/training.py optimizers [PROBLEM ...]
    python benchmarks/training.py estimators [PROBLEM ...]

Every run gets the same number of simulator steps, curvature rollouts included, and is scored by
its final policy on one large batch that training never saw. Nothing is timed.
"""

import argparse
import math

import numpy as np
import torch

from gradsweep.tasks import environments as envs
from gradsweep.tasks.api.analysis import plan_analysis
from gradsweep.tasks.api.training import NoGradientError, Training
from gradsweep.tasks.policies import MLP, OpenLoop
from gradsweep.tasks.spec.settings import Settings
from gradsweep.tasks.spec.stages import run_stages
from gradsweep.tasks.spec.train_settings import TrainSettings

SEEDS = range(100, 105)
TRAJECTORIES = 64
# In batches: one is what an iteration without curvature simulates.
BUDGET = 100
RATES = {"sgd": (1e-3, 3e-3, 1e-2, 3e-2, 1e-1), "adam": (3e-3, 1e-2, 3e-2, 1e-1)}


def mlp(env):
    return MLP(envs.observation_size(env), envs.action_size(env), hidden=(32, 32))


def open_loop(horizon, action):
    return lambda env: OpenLoop(1, horizon, action)


SMOOTH = {
    "lqr": (envs.LQR(), mlp, {}),
    "pendulum": (envs.Pendulum(), mlp, {}),
    "cartpole": (envs.CartPole(), mlp, {}),
}
ROUGH = {
    "heaviside": (envs.Heaviside(), open_loop(1, 0.1), {"horizon": 1, "sigma": 0.2}),
    "ball_wall": (envs.BallWall(), open_loop(1, 0.1), {"horizon": 1, "sigma": 0.1}),
    "pivot": (envs.Pivot(), open_loop(1, 0.1), {"horizon": 1, "sigma": 0.02}),
    "pushing": (envs.Pushing(stiffness=1e5, damping=0.6), open_loop(30, 0.1), {"horizon": 30}),
    "hopper": (envs.Hopper(stiffness=3e4), mlp, {"horizon": 32}),
}


def evaluate(env, policy, settings):
    """A policy that overflows on any trajectory scores inf, not the mean of the others."""
    # One-step problems are cheap, and their rare falls off a cliff need a large batch.
    size = 2**18 if settings.get("horizon") == 1 else 2048
    held_out = Settings(
        **settings, trajectories=size, block=size, estimators="score", curvature=[], check=False
    )
    values = run_stages(plan_analysis(env, policy, held_out)).values
    return math.inf if values["nonfinite"][0] else float(values["loss"])


def run(problem, seed, estimator, optimizer):
    """The loss before and after training."""
    env, make_policy, settings = problem
    torch.manual_seed(seed)
    policy = make_policy(env)
    start = evaluate(env, policy, settings)
    guided = optimizer == "curvature_sgd"
    analysis = Settings(
        **settings,
        trajectories=TRAJECTORIES,
        seed=seed,
        estimators=estimator,
        curvature=None if guided else [],
        check=False,
    )
    training = Training(env, policy, analysis, TrainSettings(optimizer=optimizer))
    left = BUDGET * TRAJECTORIES * analysis.horizon
    try:
        while left > 0:
            saved = training.state()
            left -= training.step().values["simulator_steps"]
    except NoGradientError:
        return start, math.inf
    if left < 0:  # The last iteration was over budget, so it does not count.
        training.restore(saved)
    return start, evaluate(env, policy, settings)


def improvements(problem, optimizer):
    """By seed. It stops at a seed that diverges, which rules the optimizer out."""
    gains = []
    for seed in SEEDS:
        gains.append(np.subtract(*run(problem, seed, "pathwise", optimizer)))
        if gains[-1] == -math.inf:
            break
    return np.array(gains)


def tuned(problem, name):
    """The rate with the best mean improvement on the very seeds that are reported."""
    found = {lr: improvements(problem, {"name": name, "lr": lr}) for lr in RATES[name]}
    best = max(found, key=lambda lr: found[lr].mean())
    edge = ", edge of grid" if best in (RATES[name][0], RATES[name][-1]) else ""
    return found[best].mean(), f"{best:g}{edge}"


def optimizers(name):
    problem = SMOOTH[name]
    ours = improvements(problem, "curvature_sgd")
    (sgd, sgd_note), (adam, adam_note) = tuned(problem, "sgd"), tuned(problem, "adam")
    return (
        f"{sgd:.2f} ({sgd_note}) | {adam:.2f} ({adam_note}) | {ours.mean():.2f} | "
        f"{ours.mean() / sgd:.1%} | {ours.mean() / adam:.1%}"
    )


def estimators(name):
    cells = []
    for estimator in ("score", "pathwise", "hybrid"):
        starts, ends = np.array([run(ROUGH[name], s, estimator, "curvature_sgd") for s in SEEDS]).T
        cells.append(f"{ends.mean():.4g} ± {ends.std(ddof=1):.2g}")
    return " | ".join([f"{starts.mean():.4g}", *cells])


TABLES = {
    "optimizers": (optimizers, SMOOTH, ["SGD", "Adam", "CurvatureSGD", "of SGD", "of Adam"]),
    "estimators": (estimators, ROUGH, ["start", "score", "pathwise", "hybrid"]),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=TABLES)
    parser.add_argument("problems", nargs="*")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    row, problems, headers = TABLES[arguments.table]
    print(f"| problem | {' | '.join(headers)} |\n{'|---' * (1 + len(headers))}|")
    for name in arguments.problems or problems:
        print(f"| `{name}` | {row(name)} |", flush=True)
