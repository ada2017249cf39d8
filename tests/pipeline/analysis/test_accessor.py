import dask
import numpy as np
import pytest
import xarray as xr
from known_results import known_results, stiffness_sweep

import gradsweep.pipeline.analysis.accessor  # noqa: F401

pytestmark = pytest.mark.filterwarnings("error")


def summary_of(values, **options):
    results = xr.Dataset({"loss": ("seed", np.array(values, float))})
    return results.gradsweep.summary(**options)["loss"].to_series().to_dict()


def test_three_seeds_give_their_range_and_say_what_it_is_worth():
    expected = {"median": 2, "low": 1, "high": 1e30, "confidence": 0.75, "count": 3}
    assert summary_of([1e30, 1, np.nan, 2]) == expected


def test_ten_seeds_leave_out_one_at_each_end():
    expected = {"median": 4.5, "low": 1, "high": 8, "confidence": 1 - 22 / 1024, "count": 10}
    assert summary_of(range(10)) == expected
    assert summary_of(range(10), level=0.85)["low"] == 2


def test_one_seed_gives_no_interval_and_none_gives_no_median():
    np.testing.assert_equal(list(summary_of([0]).values()), [0, np.nan, np.nan, np.nan, 1])
    np.testing.assert_equal(list(summary_of([np.nan]).values()), [np.nan] * 4 + [0])


def test_infinity_is_a_large_value():
    assert summary_of([np.inf, 1, np.inf])["median"] == np.inf


def test_intervals_cover_the_median_of_a_distribution_with_no_mean():
    draws = np.random.default_rng(0).standard_cauchy((4000, 12))
    summary = xr.Dataset({"loss": (("repeat", "seed"), draws)}).gradsweep.summary()["loss"]
    covered = (summary.sel(statistic="low") < 0) & (summary.sel(statistic="high") > 0)
    confidence = float(summary.sel(statistic="confidence")[0])
    assert confidence >= 0.95
    assert float(covered.mean()) == pytest.approx(confidence, abs=0.01)


def test_large_arrays_are_never_read():
    def refuse():
        raise AssertionError("the gradient was read")

    results = stiffness_sweep()
    gradient = results["gradient"]
    lazy = dask.array.from_delayed(dask.delayed(refuse)(), gradient.shape, float)
    results["gradient"] = gradient.copy(data=lazy)
    assert "gradient" not in results.gradsweep.summary()
    assert "gradient" not in results.gradsweep.table()
    assert results.gradsweep.crossover("env_stiffness")["crossings"].values.tolist() == [1, 1]
    assert results.gradsweep.summary("gradient")["gradient"].chunks


def test_a_lazy_summary_equals_an_eager_one():
    results = stiffness_sweep(score=lambda a: 1 + a.seed)
    lazy = results.chunk(seed=1).gradsweep.summary("variance")
    xr.testing.assert_identical(lazy.compute(), results.gradsweep.summary("variance"))


def test_the_crossover_of_a_power_law_is_exact_in_any_order_of_the_axis():
    grown = stiffness_sweep().isel(env_stiffness=[0, 3, 2, 1])
    crossover = grown.gradsweep.crossover("env_stiffness")
    np.testing.assert_allclose(crossover["value"], 2000 / crossover["horizon"])
    assert crossover["low"].values.tolist() == [100, 10]
    assert crossover["high"].values.tolist() == [1000, 100]
    assert crossover["leader"].values.tolist() == ["pathwise", "pathwise"]


def test_an_evenly_spaced_axis_is_interpolated_linearly():
    results = known_results({"t": [0, 10, 20]}, pathwise=lambda a: 100 * np.exp(a.t - 13.0))
    assert float(results.gradsweep.crossover("t")["value"]) == pytest.approx(13)


def test_the_bracket_widens_over_what_is_unclear_or_missing():
    results = known_results(
        {"k": [1, 10, 100, 1000, 10000]},
        pathwise=lambda a: 1.05 * a.k,
        pending=lambda a: a.k == 1000,
    )
    crossover = results.gradsweep.crossover("k")
    assert [float(crossover[n]) for n in ("low", "high")] == [10, 10000]
    assert float(crossover["value"]) == pytest.approx(100 / 1.05)


def test_no_crossover_is_nan_and_names_the_leader():
    crossover = known_results({"k": [1, 10]}, pathwise=1e4).gradsweep.crossover("k")
    assert crossover[["value", "low", "high"]].isnull().to_dataarray().all()
    assert (crossover["crossings"].item(), crossover["leader"].item()) == (0, "score")


def test_variance_can_cross_elsewhere_than_error():
    results = known_results({"k": [1, 10, 1000]}, pathwise=lambda a: a.k, bias=5.0)
    assert results.gradsweep.crossover("k")["crossings"] == 0
    crossover = results.gradsweep.crossover("k", variable="variance")
    assert float(crossover["value"]) == pytest.approx(100)


def test_the_table_has_a_row_per_cell_and_estimator():
    results = stiffness_sweep(failed=lambda a: a.seed == 2, score=lambda a: 7 + a.seed)
    table = results.gradsweep.table()
    keys = ["horizon", "env_stiffness", "seed", "estimator"]
    assert list(table.columns[:4]) == keys
    expected = results[["variance", "loss", "status"]].to_dataframe(keys).reset_index()
    for name in expected:
        np.testing.assert_array_equal(table[name].tolist(), expected[name].tolist())
    assert table["curvature_score"].dropna().eq(5).all()
    assert table.query("seed == 1 and estimator == 'score'")["variance"].eq(8).all()


def test_the_table_of_a_selection_or_a_summary():
    assert set(stiffness_sweep().sel(horizon=8).gradsweep.table()["horizon"]) == {8}
    assert len(known_results().gradsweep.table()) == 3
    table = stiffness_sweep().gradsweep.summary("loss").gradsweep.table()
    assert list(table) == ["horizon", "env_stiffness", "statistic", "loss"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda g: g.crossover("env.stiffness"), "did you mean 'env_stiffness'"),
        (lambda g: g.crossover("seed"), "axis cannot be 'seed'"),
        (lambda g: g.crossover("horizon", variable="loss"), "variable cannot be 'loss'"),
        (lambda g: g.crossover("horizon", between=("score", "hybird")), "did you mean 'hybrid'"),
        (lambda g: g.summary("status"), "cannot be 'status'"),
        (lambda g: g.summary(level=95), "between 0 and 1, found 95"),
        (lambda g: g.summary(over="seeds"), "did you mean 'seed'"),
    ],
)
def test_a_wrong_argument_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(stiffness_sweep().gradsweep)
