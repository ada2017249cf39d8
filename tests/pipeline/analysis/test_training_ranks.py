"""Ranking a sweep of trainings by its final return."""

import numpy as np
import pytest
import xarray as xr
from known_results import known_results
from scipy import stats

from gradsweep.pipeline.analysis.sentences import answers
from gradsweep.pipeline.analysis.summary import print_summary
from gradsweep.pipeline.analysis.training import interquartile_mean


def sweep(returns):
    """`returns` has a row of seeds for each of the horizons 8, 16 and 32."""
    axes = {"horizon": [8, 16, 32], "seed": range(len(returns[0])), "iteration": range(3)}
    final = xr.DataArray(np.array(returns, float), dims=["horizon", "seed"])
    results = known_results(axes)
    return results.assign(episode_return=final * results.iteration / 2)


def said(results):
    return " ".join(answers(results)["How did training go?"])


def test_the_interquartile_mean_ignores_a_wild_seed_and_its_interval_covers():
    generator = np.random.default_rng(0)
    values = np.append(generator.normal(size=11), 1e6)
    assert interquartile_mean(values)[0] == pytest.approx(stats.trim_mean(values, 0.25))
    intervals = [interquartile_mean(generator.normal(size=10))[1:] for _ in range(60)]
    assert np.mean([low < 0 < high for low, high in intervals]) > 0.85


def test_settings_are_ranked_and_those_that_overlap_are_named(capsys):
    steps = np.arange(8)
    results = sweep([steps, [*(20 + steps[:7]), 1e4], 21 + steps])
    text = said(results)
    assert text.startswith("The highest final return is 24.5 (")
    assert text.index("horizon=32") < text.index("horizon=16") < text.index("horizon=8")
    assert "The first cannot be told apart from (horizon=16)." in text
    assert "clearly ahead" in said(sweep([steps, 10 + steps, 20 + steps]))
    print_summary(results)
    assert "3.5 (" in (printed := capsys.readouterr().out)
    assert "Use " not in printed


def test_three_seeds_tell_nothing_apart():
    text = said(sweep([[1, 2, 3], [11, 12, 13], [21, 22, 23]]))
    assert "With fewer than 4 seeds no settings can be told apart" in text
    assert "clearly" not in text


def test_seeds_that_diverged_count_against_their_setting():
    results = sweep([[1, 2, 3, 4], [5, 6, 7, 8], [90, 91, 92, 93]])
    failed = (results.horizon == 32) & (results.seed > 0)
    results["status"] = xr.where(failed, "failed", "done")
    results["error"] = xr.where(failed, "NoGradientError: at iteration 2", "")
    assert "is 6.5 (5 to 8) with horizon=16" in said(results)
    assert "then diverged with horizon=32" in said(results)


def test_without_a_whole_episode_there_is_no_ranking():
    assert said(sweep(np.full((3, 2), np.nan))).startswith("There is no final return")


def test_a_setting_whose_episodes_still_run_is_not_beaten_by_those_that_fall():
    text = said(sweep([[1, 2], [3, 4], [np.nan, np.nan]]))
    assert text.startswith("There is no final return in 1 of 3 settings (horizon=32)")
    assert "highest" not in text


def test_runs_of_unequal_length_are_said_to_be():
    results = sweep([[1, 2], [3, 4], [5, 6]])
    results["simulator_steps"] = results.horizon * xr.ones_like(results.episode_return)
    assert "they took 24 to 96 simulator steps" in said(results)
