"""How often `diagnose` finds a planted fault or a false one, and what it costs.

python -m benchmarks.diagnosis.accuracy faults
python -m benchmarks.diagnosis.accuracy sound [--runs 100]
python -m benchmarks.diagnosis.accuracy cost
python -m benchmarks.diagnosis.accuracy jax [--runs 100]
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


def faults(_):
    development = planted.FAULTY + planted_held_out.USED_IN_DEVELOPMENT
    for name, kinds in {"development": development, "held out": planted_held_out.FAULTY}.items():
        table = pd.DataFrame(map(scored, kinds))
        print(name, *(f"{key}: {int(x.sum())} of {x.count()}" for key, x in table.items()))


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


def in_jax(runs):
    """The same studies on steps in JAX. An explosion is a true finding under chaos."""
    from benchmarks.problems import planted_jax

    table = pd.DataFrame(map(scored, planted_jax.FAULTY))
    print("JAX", *(f"{key}: {int(x.sum())} of {x.count()}" for key, x in table.items()))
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

    seconds(gradsweep.diagnose, envs.Hopper(), 4), seconds(gradsweep.analyze, envs.Hopper(), 4)
    print("| Hopper | Horizon | `analyze`, s | `diagnose`, s | Ratio |\n|---|--:|--:|--:|--:|")
    for name, env in {"default": envs.Hopper(), "stiff": envs.Hopper(3e4)}.items():
        for horizon in (32, 320):
            a, d = (seconds(call, env, horizon) for call in (gradsweep.analyze, gradsweep.diagnose))
            print(f"| {name} | {horizon} | {a:.1f} | {d:.1f} | {d / a:.1f} |", flush=True)


if __name__ == "__main__":
    studies = {"faults": faults, "sound": sound, "cost": cost, "jax": in_jax}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("study", choices=studies)
    parser.add_argument("--runs", type=int, default=100)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", gradsweep.GradsweepWarning)
    studies[arguments.study](arguments.runs)
