"""How often `diagnose` finds a planted fault or a false one, and what it costs.

python -m benchmarks.diagnosis.accuracy faults
python -m benchmarks.diagnosis.accuracy sound [--runs 100]
python -m benchmarks.diagnosis.accuracy cost
python -m benchmarks.diagnosis.accuracy jax
python -m benchmarks.diagnosis.accuracy jax-sound [--runs 100]
"""

import argparse
import time
import warnings

import pandas as pd
import torch

import gradsweep
from benchmarks.problems import Drone, Problem, planted, planted_held_out
from gradsweep import envs

SMALL = {"horizon": 14, "trajectories": 32}


def scored(kind):
    """Whether the first finding is right. None where there is nothing to get right."""
    env = kind()
    findings = gradsweep.diagnose(env, planted.policy_for(env), **SMALL).findings
    first, lines = findings[0] if findings else None, planted.guilty_lines(env)
    step = first and first.step
    row = {
        "cause": bool(first) and first.cause == env.cause,
        "step": None if env.when is None else step is not None and abs(step - env.when) <= 1,
        "line": None,
    }
    if lines and env.cause in ("nonfinite", "jump"):
        row["line"] = bool(first) and first.source in lines
    if False in row.values():
        found = ", ".join(f"{x.cause} at {x.place}" for x in findings) or "nothing"
        print(f"{kind.__name__}: planted {env.cause} at step {env.when}, found {found}", flush=True)
    return row


def score(development, held_out):
    for name, kinds in {"development": development, "held out": held_out}.items():
        table = pd.DataFrame(map(scored, kinds))
        counts = (f"{key}: {int(x.sum())} of {x.count()}" for key, x in table.items())
        print(name, *counts, flush=True)


def faults(_):
    score(planted.FAULTY + planted_held_out.USED_IN_DEVELOPMENT, planted_held_out.FAULTY)


def sound(runs):
    smooth = [envs.LQR(), envs.Pendulum(), envs.CartPole(), Drone()]
    problems = [(env, Problem(env, 14).policy) for env in smooth] + [
        (env, lambda seed, env=env: planted.policy_for(env, seed))
        for env in (planted.Pure(), planted.Hidden(), *(kind() for kind in planted_held_out.SOUND))
    ]
    alarms = 0
    for seed in range(runs):
        env, policy_for = problems[seed % len(problems)]
        diagnosis = gradsweep.diagnose(env, policy_for(seed).float(), **SMALL, seed=seed)
        if diagnosis.findings:
            alarms += 1
            print(type(env).__name__, seed, diagnosis, flush=True)
    print(f"{alarms} of {runs} runs have a finding")


def jax_faults(_):
    from benchmarks.problems import planted_jax

    score(planted_jax.FAULTY, planted_jax.HELD_OUT)


def jax_sound(runs):
    """An explosion is a true finding under chaos."""
    from benchmarks.problems import planted_jax

    problems, alarms = [kind() for kind in planted_jax.SOUND + planted_jax.CHAOTIC], 0
    for seed in range(runs):
        env = problems[seed % len(problems)]
        diagnosis = gradsweep.diagnose(env, planted.policy_for(env, seed), **SMALL, seed=seed)
        if any(fault.cause != env.cause for fault in diagnosis.findings):
            alarms += 1
            print(type(env).__name__, seed, diagnosis, flush=True)
    print(f"{alarms} of {runs} runs have a false finding")


def cost(_):
    def seconds(call, env, horizon):
        policy, start = Problem(env, horizon, width=16).policy().float(), time.process_time()
        call(env, policy, horizon=horizon, backend="eager")
        return time.process_time() - start

    env = envs.Hopper()
    seconds(gradsweep.diagnose, env, 2), seconds(gradsweep.analyze, env, 2)
    analysis, diagnosis = (seconds(x, env, 32) for x in (gradsweep.analyze, gradsweep.diagnose))
    print(f"diagnose takes {diagnosis / analysis:.1f} times the {analysis:.1f} CPU s of analyze")


if __name__ == "__main__":
    studies = {
        "faults": faults,
        "sound": sound,
        "cost": cost,
        "jax": jax_faults,
        "jax-sound": jax_sound,
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("study", choices=studies)
    parser.add_argument("--runs", type=int, default=100)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", gradsweep.GradsweepWarning)
    studies[arguments.study](arguments.runs)
