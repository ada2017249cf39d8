"""What `best_step` gains on fresh noise, and whether the reported curvature covers the truth.

python -m benchmarks.trust.step steps [--stateful] [--batches 20] [--only WORD ...]
python -m benchmarks.trust.step robots [--batches 4]
python -m benchmarks.trust.step curvature [--batches 100]
python -m benchmarks.trust.step window [--batches 40]
"""

import argparse
import warnings
from dataclasses import replace

import numpy as np
import torch
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from benchmarks.problems import HELD_OUT, PROBLEMS, TRUTH_SEED, Problem
from benchmarks.problems.small_batches import Chain
from gradsweep import Window, envs, policies, prepare
from gradsweep.tasks.environments import observation_size

TRAJECTORIES, FRESH = 256, 4096
# The best fall is sought on a wide grid, and then on a fine one around that grid's best.
WIDE, FINE = np.geomspace(0.003, 30, 17), np.geomspace(0.6, 1.7, 7)


class Stateful:
    """A pure simulator behind `reset` and `step`, which counts its steps."""

    def __init__(self, env, num_envs):
        self.env, self.num_envs, self.num_actions, self.steps = env, num_envs, env.action_size, 0

    def reset(self):
        self.state = self.env.init(self.num_envs, torch.default_generator)
        return self.env.observe(self.state)

    def step(self, action):
        self.steps += 1
        self.state, reward, done = self.env.transition(self.state, action)
        return self.env.observe(self.state), reward, done, {}


@torch.no_grad()
def falls(problem, policy, direction, distances, n, seed):
    """Each trajectory's fall in the loss at each distance, by a plain loop on shared noise."""
    env, generator = problem.env, torch.Generator().manual_seed(TRUTH_SEED + seed)
    flat = parameters_to_vector(policy.parameters())
    flat = flat - torch.tensor([0.0, *distances])[:, None] * torch.as_tensor(direction)
    parts = flat.float().split([p.numel() for p in policy.parameters()], 1)
    first, bias, last, offset = (
        x.reshape(len(flat), len(p), -1).mT for x, p in zip(parts, policy.parameters(), strict=True)
    )
    state, loss = env.init(n, generator).float().repeat(len(flat), 1), 0.0
    for _ in range(problem.horizon):
        observation = env.observe(state).reshape(len(flat), n, -1)
        mean = offset.baddbmm(bias.baddbmm(observation, first).tanh_(), last)
        action = mean + problem.sigma * torch.randn(n, env.action_size, generator=generator)
        state, reward, _ = env.transition(state, action.flatten(0, 1))
        loss = loss - reward.reshape(len(flat), n).double()
    return (loss[0] - loss[1:]).numpy()


def one_batch(problem, seed, stateful):
    """The seed sets the policy as well as the noise."""
    policy, env = problem.policy(seed), Stateful(problem.env, TRAJECTORIES)
    result = replace(problem, env=env if stateful else problem.env).analyze(
        policy, trajectories=TRAJECTORIES, block=TRAJECTORIES, seed=seed, check=True
    )
    line, step = (problem, policy, result.direction.values), result.best_step.item()
    around = WIDE[np.nanargmax(falls(*line, WIDE, FRESH // 8, 2 * seed).mean(1))]
    distances = [np.nan_to_num(result.step_size.item()), step, *(around * FINE)]
    at_parabola, *means = falls(*line, distances, FRESH, 2 * seed + 1).mean(1)
    return {
        "step": step > 0,
        "share": means[0] / max(np.nanmax(means), 1e-300),
        "covered": abs(means[0] - result.best_gain.item()) <= 3 * result.best_gain_se.item(),
        "parabola": at_parabola / result.step_gain.item() if result.step_gain > 0 else np.nan,
        "rollouts": env.steps / problem.horizon,
    }


def steps(batches, stateful, only):
    print("| Problem | Has a step | Share of the best fall | Lowest tenth | Within 3 se | ", end="")
    print("Has `step_gain` | Real over `step_gain` |" + " Rollouts |" * stateful)
    cartpole = {"cartpole": Problem(envs.CartPole(), 32, width=16)}
    for name, problem in (PROBLEMS | HELD_OUT | cartpole).items():
        if only and not any(word in name for word in only):
            continue
        rows = [one_batch(problem, seed, stateful) for seed in range(batches)]
        found = {key: np.array([row[key] for row in rows]) for key in rows[0]}
        ratios = found["parabola"][np.isfinite(found["parabola"])]
        cells = [
            name,
            f"{found['step'].mean():.0%}",
            *(f"{x:.0%}" for x in np.quantile(found["share"], [0.5, 0.1])),
            f"{found['covered'].mean():.0%}",
            f"{len(ratios) / batches:.0%}",
            f"{ratios.min():.2f} to {ratios.max():.2f}" if len(ratios) else "",
            *[f"{found['rollouts'].mean():.1f}"] * stateful,
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


def robots(batches):
    """As `steps`, with 64 rows. A plain loop is too slow, so analyses give the fresh losses."""
    print("| Robot | Has a step | Share of the best fall | Lowest | Within 3 se |")
    settings = {"horizon": 32, "discount": 0.99, "squash": 1, "backend": "native"}
    only_losses = {"estimators": "score", "curvature": [], "check": False, "seed": TRUTH_SEED}
    for env in (envs.PlanarHopper(), envs.Cheetah(), envs.Ant()):
        policy, found = policies.MLP(observation_size(env), env.action_size), []
        analyze = prepare(env, policy, trajectories=64, **settings)
        fresh = prepare(env, policy, trajectories=256, **settings, **only_losses)
        for seed in range(batches):
            torch.manual_seed(seed)
            start = policies.MLP(observation_size(env), env.action_size).parameters()
            start = parameters_to_vector(start).detach()
            vector_to_parameters(start, policy.parameters())
            result, losses = analyze(seed=seed), []
            step, direction = result.best_step.item(), torch.tensor(result.direction.values).float()
            for distance in (step or 1.0) * np.array([0, step > 0, 0.1, 0.3, 0.6, 1.5, 2.5, 5]):
                vector_to_parameters(start - distance * direction, policy.parameters())
                losses.append(fresh().loss.item())
            fall, best = losses[0] - losses[1], losses[0] - np.nanmin(losses)
            covered = abs(fall - result.best_gain.item()) <= 3 * result.best_gain_se.item()
            found.append([step > 0, fall / max(best, 1e-300), covered])
        has, shares, covered = np.array(found, float).T
        cells = has.mean(), np.median(shares), shares.min(), covered.mean()
        print(f"| {type(env).__name__} |", *(f"{x:.0%} |" for x in cells), flush=True)


def curvature(batches, only):
    """Along the true gradient. The truth is the curvature of a batch 512 times as large."""
    print("| Problem | Truth | Reported | Median | Within 1.96 se | Largest miss, in se |")
    for name in only or ("friction block", "bonus pendulum"):
        problem = PROBLEMS[name]
        settings = {"direction": problem.truth()[0], "estimators": "score"}
        large = {"trajectories": 512 * TRAJECTORIES, "block": 4096, "seed": TRUTH_SEED + 1}
        truth = problem.analyze(**settings, **large, step_search=False)
        results = [
            problem.analyze(**settings, trajectories=TRAJECTORIES, seed=k) for k in range(batches)
        ]
        value, se = np.array([(r.curvature, r.curvature_se) for r in results]).T
        misses = (abs(value - truth.curvature.item()) / se)[np.isfinite(value)]
        print(
            f"| {name} | {truth.curvature:.3g} ± {truth.curvature_se:.2g} | "
            f"{len(misses) / batches:.0%} | {np.nanmedian(value):.3g} | "
            f"{np.mean(misses <= 1.96):.0%} | {misses.max(initial=0):.1f} |",
            flush=True,
        )


def window(batches):
    """A window's own curvature and slope, against those of a large batch along its direction."""
    print("| Problem | Curvature over the truth | Covered | Slope covered |")
    problems = {
        "chain": Problem(Chain(6, 6), 12, width=64, depth=2),
        "drone": HELD_OUT["smooth drone"],
    }
    for name, problem in problems.items():
        env, policy, found = problem.env, problem.policy(), []
        large = problem.prepare(
            policy, trajectories=1024, estimators="pathwise", curvature="pathwise", seed=TRUTH_SEED
        )
        torch.manual_seed(0)
        for _ in range(batches):
            own, state = Window(policy), env.init(32, torch.default_generator).double()
            for _ in range(problem.horizon):
                state, reward, _ = env.transition(state, own.sample(env.observe(state)))
                own.record(reward)
            result = own.backward()
            truth = large(direction=result.direction.values)
            held = [
                abs(result[x] - truth[x]) <= 1.96 * result[f"{x}_se"]
                for x in ("curvature", "slope")
            ]
            found.append([result.curvature, truth.curvature, *held])
        value, true, *held = np.nanmean(np.array(found, float), 0)
        print(f"| {name} | {value / true:.2f} |", *(f"{x:.0%} |" for x in held), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("study", choices=["steps", "robots", "curvature", "window"])
    parser.add_argument("--batches", type=int)
    parser.add_argument("--stateful", action="store_true", help="hide each simulator's state")
    parser.add_argument("--only", nargs="+", default=[], help="words in the problems' names")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    if args.study == "steps":
        steps(args.batches or 20, args.stateful, args.only)
    elif args.study == "robots":
        robots(args.batches or 4)
    elif args.study == "window":
        window(args.batches or 40)
    else:
        curvature(args.batches or 100, args.only)


if __name__ == "__main__":
    main()
