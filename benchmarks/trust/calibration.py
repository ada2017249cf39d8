"""Whether intervals, bounds, `hybrid` and verdicts hold at the batch sizes that people train with.

    python -m benchmarks.trust.calibration [--batches 768] [--only WORD ...] [--results FILE]

Each case is held against a large independent batch. Its rows are added to FILE, and the tables are
made from all that FILE holds, so that cases can be measured in separate runs.

A batch is simulated once, and judged with the evidence that each entry point would have.
"""

import argparse
import re
import sys
import time
import warnings
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import binom, sem

import gradsweep
from benchmarks.problems import TRUTH_SEED
from benchmarks.problems.calibration import CASES
from gradsweep.tasks.api.analysis import plan_analysis
from gradsweep.tasks.api.source import Passes
from gradsweep.tasks.backends.recording.recorder import RecordingCache
from gradsweep.tasks.spec.settings import Settings
from gradsweep.tasks.stats.pool import Pool

NAMES = ["score", "pathwise", "score_cv", "hybrid"]
SIZES = {32: 1.0, 64: 1.0, 256: 0.5}  # With each one's share of the batches.
POOL, Z = 20, 1.96
OPEN = 1e9  # The width of an interval with no upper end.
OWN = {"estimators": NAMES, "curvature": [], "backend": "native"}
QUANTITIES = ["loss", "variance", "mse", "noise_scale", "true_cosine"]
RECORDINGS = RecordingCache()


def planned(case, n, seed, check=True, pool=None):
    """The stages of `analyze`. The quick checks are taken to have passed."""
    settings = Settings(**case.settings | OWN, trajectories=n, block=n, seed=seed, check=check)
    known = {"value": case.value, "recordings": RECORDINGS, "failures": ()}
    return plan_analysis(
        case.env, case.policy, settings, **known, earlier=pool.updates if pool else ()
    )


def truth_of(case):
    """It takes very many trajectories to measure the bias of falls that nearly cancel."""
    count = 2**15 if case.robot or case.continuous else 2**19
    large = {"trajectories": count, "block": 1024, "check": False}
    settings = case.settings | OWN | large | {"seed": TRUTH_SEED}
    result = gradsweep.analyze(case.env, case.policy, value=case.value, **settings)
    variance, means = result.variance.to_series(), result.gradient.values
    best = variance[NAMES[: 3 if case.continuous else 0] or ["score", "score_cv"]].idxmin()
    gradient, noise = means[NAMES.index(best)], variance[best] / large["trajectories"]
    bias = 0.0 if case.continuous else max(result.bias_squared.item(), 0.0)
    if not case.continuous and variance["pathwise"] < variance[best]:
        # Only part of the gap between the two is bias. The rest is the noisier one's error.
        gap = gradient - means[1]
        gradient, noise = means[1] + gap * np.sqrt(bias / (gap @ gap)), 0.0
    signal = gradient @ gradient - noise
    return {"gradient": gradient, "signal": signal, "bias": bias, "result": result}


def judged_batches(case, n, count):
    """The results of each entry point. A `Window` has all but the search of the code for jumps.

    Where the case has a soft twin, the pooled run begins on that.
    """
    found, pool = defaultdict(list), Pool(POOL)
    for seed in range(POOL if case.soft and n == 32 else 0):
        analysis = planned(replace(case, env=case.soft), n, TRUTH_SEED + 1 + seed, pool=pool)
        pool.add(analysis.estimate(analysis.rollout(range(1)), (), None).result)
    for seed in range(count):
        analysis = planned(case, n, seed)
        stats = analysis.rollout(range(1))
        # The search for a jump that is there costs far more than the batch.
        if (case.continuous and not case.robot) or seed < count / 3:
            found["analyze"].append(analysis.estimate(stats, (), analysis.find_jumps(stats)))
        found["Window"].append(analysis.estimate(stats, (), None))
        if n == 64:
            found["unchecked"].append(planned(case, n, seed, False).estimate(stats, (), None))
        if n == 32:
            found["pooled"].append(planned(case, n, seed, pool=pool).estimate(stats, (), None))
            pool.add(found["pooled"][-1].result)
    return {entry: [x.result.values for x in estimates] for entry, estimates in found.items()}


def update(window, case, seed):
    """Lead a `Window` through the trajectories of an analysis.

    Its rewards have the simulator's values and derivatives, at a fraction of the cost of its code.
    """
    source = planned(case, 32, seed).source
    with source.actor.isolated():
        batch = source.block(0, Passes(backward=True)).batch
    steps, slopes = batch.trajectories, batch.pathwise[0]
    for t in range(steps.horizon):
        action = window.sample(steps.observations[:, t].nan_to_num(), noise=steps.noise[:, t])
        cost = steps.costs[:, t] + ((action - action.detach()) * slopes[:, t]).sum(1)
        window.record(-cost, ~steps.alive[:, min(t + 1, steps.horizon - 1)])
    return {name: x.values for name, x in window.backward("hybrid").items()}


def confirm(case, entries):
    """That a real `Window` gives the same numbers, alone and as it pools."""
    window = gradsweep.Window(case.policy, curvature=[], sigma=case.settings.get("sigma", 0.3))
    for seed, own in enumerate(
        entries["Window"][:1] + entries["pooled"][1 : 1 if case.soft else 4]
    ):
        real = update(window, case, seed)
        for name in ("mse", "mse_high", "variance_high", "alpha", "loss_se"):
            np.testing.assert_allclose(real[name], own[name], rtol=0.01, atol=1e-9, err_msg=name)


def stacked(results):
    return {name: np.array([x[name] for x in results]) for name in results[0]}


def true_errors(found, windows, truth, n):
    """Each estimator's, and the standard error of hybrid's.

    Those of score and pathwise are exact, and that of score_cv is its mean variance. That of hybrid
    is measured in `windows`, with the better of the first two as a control variate. The batches of
    `found` are the first of those, and add what they differ by.
    """
    own, squares = (np.square(x["gradient"] - truth["gradient"]).sum(2).T for x in (found, windows))
    exact = truth["result"].variance.values[:2] / n + [0.0, truth["bias"]]
    control = squares[exact.argmin()] - exact.min()
    slope = np.clip(np.cov(squares[3], control)[0, 1] / control.var(ddof=1), 0, 1)
    parts = squares[3] - slope * control, own[3] - squares[3, : own.shape[1]]
    errors = [*exact, windows["variance"][:, 2].mean() / n, sum(map(np.mean, parts))]
    return np.array(errors), np.hypot(*map(sem, parts))


def error_of(name, errors):
    return errors[NAMES.index(name)] if name in NAMES else np.inf


def judge(found, truth, n, errors):
    """For each quantity, how many numbers there could be, how many there are, and how many hold."""
    large, gradients = truth["result"], found["gradient"]
    cosine = gradients @ truth["gradient"] / np.linalg.norm(gradients, axis=2)
    variance = large.variance.values
    exact = {"variance": variance, "mse": errors, "noise_scale": variance / truth["signal"]}
    symmetric = {"loss": large.loss.item(), "true_cosine": cosine / np.sqrt(truth["signal"])}
    counts = {}
    for name in QUANTITIES:
        if name in exact:
            holds = (found[f"{name}_low"] <= exact[name]) & (exact[name] <= found[f"{name}_high"])
            known = np.isfinite(found[name]) & ~np.isnan(found[f"{name}_high"])
            width = found[f"{name}_high"] / found[name]
        else:
            holds = abs(found[name] - symmetric[name]) <= Z * found[f"{name}_se"]
            known = np.isfinite(width := found[f"{name}_se"])
            width = width * np.sqrt(n) / found["loss_std"] if name == "loss" else width
        if name != "loss":  # The others' variances depend on the batch, so they have no one truth.
            columns = [0, 1] if name in ("variance", "noise_scale") else [0, 1, 3]
            holds, known, width = (x[:, columns] for x in (holds, known, width))
        counts |= {f"{name} of": known.size, f"{name} known": known.sum()}
        counts[f"{name} holds"] = (holds & known).sum()
        counts[f"{name} width"] = np.median(width[known].clip(max=OPEN))

    named = [error_of(x, errors) for x in found["recommended"]]
    bounds = [re.search(r"at most (\S+)\)", verdict) for verdict in found["verdict"]]
    return counts | {
        "batches": len(named),
        "hybrid": errors[3] / errors[:2].min(),
        "bounds": sum(map(bool, bounds)),
        "broken": sum(
            bool(x and error > float(x[1])) for x, error in zip(bounds, named, strict=True)
        ),
        "good": int(np.sum(np.array(named) <= 1.5 * errors.min())),
        "alarms": sum("is biased" in verdict for verdict in found["verdict"]),
    }


def measure(name, batches):
    """A case without a jump needs fewer batches, since its errors have no rare extremes."""
    case = CASES[name]()
    truth, rows = truth_of(case), []
    for n, share in SIZES.items():
        count = round(share * batches / (8 if case.robot else 4 if case.continuous else 1))
        entries = judged_batches(case, n, count)
        windows = stacked(entries["Window"])
        for entry, results in entries.items():
            pooled = entry == "pooled"
            found = stacked(results[POOL - 1 if pooled else 0 :])
            errors, se = true_errors(found, found if pooled else windows, truth, n)
            row = {"entry": entry, "n": n, "hybrid_se": se / errors[:2].min()}
            rows.append(row | judge(found, truth, n, errors))
            if pooled:
                confirm(case, entries)
                good = [error_of(x["recommended"], errors) <= 1.5 * errors.min() for x in results]
                rows[-1]["lag"] = np.argmax(good) + 1 if case.soft else np.nan
                rows[-1]["answer"] = pd.Series(found["recommended"]).mode()[0]
    return pd.DataFrame(rows).assign(case=name, continuous=case.continuous)


def shares(rows):
    """How often each interval covers the truth, and in brackets how often it is reported."""
    total, cells = rows.sum(numeric_only=True), {}
    for name in QUANTITIES:
        known, of, holds = (total[f"{name} {x}"] for x in ("known", "of", "holds"))
        cells[f"`{name}`"] = f"{holds / known:.0%} ({known / of:.0%})" if known else "(0%)"
    return pd.Series(cells | {"Bounds broken": f"{total.broken:.0f} of {total.bounds:.0f}"})


def show(table):
    table = table.reset_index()
    lines = [map(str, table.columns), ["---"] + ["--:"] * (table.shape[1] - 1)]
    print(*(f"| {' | '.join(map(str, x))} |" for x in [*lines, *table.values]), "", sep="\n")


def by_case(rows):
    """With the highest ratio of `hybrid` from a single batch, and the answer of a run."""
    single, pooled = (rows[(rows.entry == "pooled") == x] for x in (False, True))
    worst, run = single.loc[single.hybrid.idxmax()], pooled.iloc[0]
    ratio = f"{worst.hybrid:.2f} ± {worst.hybrid_se:.2f}".removesuffix(" ± 0.00")
    answer = f"{run.answer}, {run.good / run.batches:.0%}"
    return pd.concat([shares(rows), pd.Series({"`hybrid`": ratio, "Answer": answer})])


def report(rows):
    rows = rows.drop_duplicates(["case", "entry", "n"], keep="last")
    order = [name for name in CASES if name in set(rows.case)]
    rows = rows.assign(batch=rows.entry + ", " + rows.n.astype(str))
    show(rows.groupby("case").apply(by_case).loc[order])
    ways = rows.sort_values(["n", "entry"], key=lambda x: x.replace("analyze", "A")).batch.unique()
    show(rows.groupby("batch").apply(shares).loc[ways])
    widths = rows.groupby("batch")[[f"{name} width" for name in QUANTITIES]].median()
    show(widths.loc[ways].map(lambda x: f"{x:.3g}" if x < OPEN else "open"))
    print("Held out:", shares(rows[rows.case.str.endswith("*")]).to_dict())
    for x in rows[rows.hybrid > 1.5].itertuples():
        print(f"Over 1.5: hybrid, {x.case}, {x.batch}: {x.hybrid:.2f} ± {x.hybrid_se:.2f}")
    pooled = rows[rows.entry == "pooled"].set_index("case")
    print(f"Answers within 1.5 times: {(pooled.good / pooled.batches).mean():.1%}")
    print("Updates to follow a stiffening:", pooled.lag.dropna().to_dict())
    sound = rows[rows.continuous].groupby("batch").sum(numeric_only=True)
    print("False alarms:", (sound.alarms / sound.batches).map("{:.1%}".format).to_dict())
    aims = {x: (rows[f"{x} known"], rows[f"{x} holds"], 0.88) for x in QUANTITIES}
    aims["bounds"] = rows.bounds, rows.bounds - rows.broken, 0.95
    for name, (known, holds, aim) in aims.items():
        for k in rows.index[(known >= 10) & (holds < aim * known)]:
            counts, chance = f"{holds[k]} of {known[k]}", binom.cdf(holds[k], known[k], aim)
            place = f"{name}, {rows.case[k]}, {rows.batch[k]}"
            print(f"Under {aim:.0%}: {place}: {counts}, p = {chance:.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batches", type=int, default=768)
    parser.add_argument(
        "--only", nargs="*", help="words in the cases' names; none measures nothing"
    )
    parser.add_argument("--results", type=Path, default=Path("build/calibration.jsonl"))
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    args.results.parent.mkdir(parents=True, exist_ok=True)
    for name in CASES:
        if args.only is None or any(word in name for word in args.only):
            started, rows = time.process_time(), measure(name, args.batches)
            print(f"{name}: {time.process_time() - started:.0f} s", file=sys.stderr)
            rows.to_json(args.results, orient="records", lines=True, mode="a")
    report(pd.read_json(args.results, lines=True))


if __name__ == "__main__":
    main()
