"""Whether intervals, bounds, `hybrid` and verdicts hold at the batch sizes that people train with.

    python -m benchmarks.trust.calibration [--batches 40] [--only WORD ...] [--results FILE]

Each case is held against a large independent batch. Its rows are added to FILE, and the tables are
made from all that FILE holds, so that cases can be measured in separate runs.
"""

import argparse
import re
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import gradsweep
from benchmarks.problems import TRUTH_SEED
from benchmarks.problems.calibration import CASES

NAMES = ["score", "pathwise", "score_cv", "hybrid"]
SIZES = {32: 1.0, 64: 0.75, 256: 0.5}  # With each one's share of the batches.
LARGE, POOL, Z = 16384, 20, 1.96
OWN = {"estimators": NAMES, "curvature": [], "backend": "native"}
QUANTITIES = ["loss", "variance", "mse", "noise_scale", "true_cosine"]


def analyzer(case, **settings):
    return gradsweep.prepare(
        case.env, case.policy, value=case.value, **case.settings | OWN | settings
    )


def truth_of(case):
    large = {"trajectories": LARGE // (4 if case.robot else 1), "block": 1024, "check": False}
    result = analyzer(case, **large)(seed=TRUTH_SEED)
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


def updates(case, window, env, n, count):
    """Every window starts afresh, so that the large batch is its truth too."""
    for _ in range(count):
        state, over = env.init(n, torch.default_generator).double(), torch.zeros(n, dtype=bool)
        for _ in range(case.settings["horizon"]):
            state, reward, done = env.transition(state, window.sample(env.observe(state)))
            reward, over = reward * ~over, over | done
            window.record(reward, over)
        yield window.backward("hybrid")


def single_windows(case, n, count):
    if case.robot:  # Eager robots are too slow. Unchecked, `analyze` knows what a window does.
        analyze = analyzer(case, trajectories=n, check=False)
        return (analyze(seed=k) for k in range(count))
    window = gradsweep.Window(case.policy, pool=1, curvature=[], **case.settings)
    return updates(case, window, case.env, n, count)


def pooled_windows(case, count):
    """Where the case has a soft twin, that runs first."""
    if case.robot:
        still = torch.optim.SGD(case.policy.parameters(), lr=0.0)
        settings = case.settings | OWN | {"trajectories": 32}
        history = gradsweep.train(
            case.env, case.policy, value=case.value, optimizer=still, iterations=count, **settings
        )
        return [history.isel(iteration=k, drop=True) for k in range(count)]
    window = gradsweep.Window(case.policy, curvature=[], **case.settings)
    list(updates(case, window, case.soft, 32, POOL * bool(case.soft)))
    return list(updates(case, window, case.env, 32, count))


def stacked(results):
    results = list(results)
    names = [name for name in results[0] if all(name in x for x in results)]
    return {name: np.array([x[name].values for x in results]) for name in names}


def true_errors(found, truth, n):
    """Those of score and pathwise are exact. The others' are scaled as the better one's must be."""
    measured = np.square(found["gradient"] - truth["gradient"]).sum(2).mean(0)
    exact = truth["result"].variance.values[:2] / n + [0.0, truth["bias"]]
    better = exact.argmin()
    mix = measured[3] * exact[better] / measured[better]
    return np.array([*exact, found["variance"][:, 2].mean() / n, mix])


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
        else:
            holds = abs(found[name] - symmetric[name]) <= Z * found[f"{name}_se"]
            known = np.isfinite(found[f"{name}_se"])
        if name != "loss":  # The others' variances depend on the batch, so they have no one truth.
            columns = [0, 1] if name in ("variance", "noise_scale") else [0, 1, 3]
            holds, known = holds[:, columns], known[:, columns]
        counts |= {f"{name} of": known.size, f"{name} known": known.sum()}
        counts[f"{name} holds"] = (holds & known).sum()

    named = [errors[NAMES.index(x)] if x in NAMES else np.inf for x in found["recommended"]]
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
    case = CASES[name]()
    truth, rows = truth_of(case), []
    torch.manual_seed(1)
    for n, share in SIZES.items():
        count, analyze = round(share * batches), analyzer(case, trajectories=n)
        entries = {
            "analyze": (analyze(seed=k) for k in range(count)),
            "Window": single_windows(case, n, count),
        }
        for entry, results in entries.items():
            found = stacked(results)
            rows.append(
                {"entry": entry, "n": n} | judge(found, truth, n, true_errors(found, truth, n))
            )

    run = pooled_windows(case, POOL + batches)
    errors, found = true_errors(stacked(run), truth, 32), stacked(run[POOL:])
    answers = (x.recommended.item() for x in run)
    good = [x in NAMES and errors[NAMES.index(x)] <= 1.5 * errors.min() for x in answers]
    lag = np.argmax(good) + 1 if case.soft else np.nan
    answer = pd.Series(found["recommended"]).mode()[0]
    rows.append(
        {"entry": "pooled", "n": 32, "lag": lag, "answer": answer} | judge(found, truth, 32, errors)
    )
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


def report(rows):
    rows = rows.drop_duplicates(["case", "entry", "n"], keep="last")
    order = [name for name in CASES if name in set(rows.case)]
    rows = rows.assign(batch=rows.entry + ", " + rows.n.astype(str))
    show(rows.groupby("case").apply(shares).loc[order])
    show(rows.groupby("batch").apply(shares).loc[rows.batch.unique()])
    ratios = rows.pivot(index="case", columns="batch", values="hybrid")
    show(ratios.loc[order, sorted(rows.batch.unique(), key=lambda x: x[0] == "p")].round(2))
    pooled = rows[rows.entry == "pooled"].set_index("case").loc[order]
    good = (pooled.good / pooled.batches).map("{:.0%}".format)
    lag = pooled.lag.map(lambda x: f"{x:.0f}" if x > 0 else "")
    show(pd.DataFrame({"Answer": pooled.answer, "Within 1.5 times": good, "Lag": lag}))
    sound = rows[rows.continuous].groupby("batch").sum(numeric_only=True)
    print("False alarms:", (sound.alarms / sound.batches).map("{:.1%}".format).to_dict())
    for name in QUANTITIES:
        known, holds = rows[f"{name} known"], rows[f"{name} holds"]
        for k in rows.index[(known >= 10) & (holds < 0.88 * known)]:
            print(f"Under 88%: {name}, {rows.case[k]}, {rows.batch[k]}: {holds[k]} of {known[k]}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batches", type=int, default=40)
    parser.add_argument(
        "--only", nargs="*", help="words in the cases' names; none measures nothing"
    )
    parser.add_argument("--results", type=Path, default=Path("build/calibration.jsonl"))
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    args.results.parent.mkdir(parents=True, exist_ok=True)
    for name in CASES:
        if args.only is None or any(word in name for word in args.only):
            rows = measure(name, args.batches)
            rows.to_json(args.results, orient="records", lines=True, mode="a")
    report(pd.read_json(args.results, lines=True))


if __name__ == "__main__":
    main()
