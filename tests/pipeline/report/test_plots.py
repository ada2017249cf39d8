import numpy as np
import pytest
import xarray as xr
from known_results import known_results, stiffness_sweep, with_remedies, with_steps
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure

from gradsweep import plots

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def ax():
    return Figure().subplots()


def lines(ax):
    return {line.get_label(): line for line in ax.get_lines()}


def test_a_line_is_the_median_and_its_band_the_range_over_seeds(ax):
    results = stiffness_sweep(pathwise=lambda a: a.env_stiffness * a.horizon * 10.0**a.seed)
    assert plots.variance(results.sel(horizon=32), ax, estimators="pathwise") is ax
    np.testing.assert_allclose(lines(ax)["pathwise"].get_ydata(), 320 * results["env_stiffness"])
    band = ax.collections[0].get_paths()[0].vertices
    assert set(band[band[:, 0] == 10, 1]) == {320, 32000}
    assert (ax.get_xscale(), ax.get_yscale()) == ("log", "log")
    assert ax.get_title("left") == "horizon=32"


def test_another_axis_is_held_where_there_are_results_and_the_title_says_so(ax):
    plots.error(stiffness_sweep(failed=lambda a: a.horizon == 8), ax, along="env_stiffness")
    assert ax.get_title("left") == "horizon=32"
    np.testing.assert_allclose(lines(ax)["pathwise"].get_ydata(), [0.16, 1.6, 16, 160])


def test_the_default_axis_is_the_one_that_matters(ax):
    assert plots.error(stiffness_sweep(), ax).get_xlabel() == "env_stiffness"


def test_zero_variance_stays_in_sight(ax):
    plots.variance(known_results({"k": [1, 2]}, score=lambda a: 1e4**a.k, pathwise=0.0), ax)
    assert ax.get_yscale() == "symlog"
    assert ax.get_ylim()[0] <= 0


@pytest.mark.parametrize("plot", [plots.variance, plots.error, plots.tail, plots.variance_by_layer])
def test_an_estimator_keeps_its_colour(ax, plot):
    drawn = lines(plot(stiffness_sweep(), ax))
    assert {name: line.get_color() for name, line in drawn.items()} == {
        name: plots.COLORS[name] for name in ("score", "pathwise", "hybrid")
    }


def test_the_map_marks_what_is_inconclusive_failed_or_pending(ax):
    results = known_results(
        {"k": [1, 100, 10000, 20000, 30000], "m": [1, 2]},
        pathwise=lambda a: a.k,
        failed=lambda a: a.k == 20000,
        pending=lambda a: a.k == 30000,
    )
    plots.best_estimator(results, ax, x="k", y="m", between=("pathwise", "score"))
    assert [text.get_text() for text in ax.texts[:5]] == ["100\xd7", "?", "100\xd7", "failed", ""]
    colours = ax.images[0].get_array()[0]
    np.testing.assert_allclose(colours[0], to_rgb(plots.COLORS["pathwise"]))
    np.testing.assert_allclose(colours[2], to_rgb(plots.COLORS["score"]))
    assert len(np.unique(colours, axis=0)) == 5


def test_the_mixing_curve_has_the_covariance_and_the_bias(ax):
    results = known_results(score=23.0, pathwise=4.0, bias=0.5).assign(covariance=6.0)
    alpha, error = lines(plots.mixing(results, ax))["fixed weight"].get_data()
    variance = 4 * alpha**2 + 23 * (1 - alpha) ** 2 + 12 * alpha * (1 - alpha)
    np.testing.assert_allclose(error, variance / 100 + 0.5 * alpha**2)


def test_the_parabola_passes_through_a_quadratic_loss(ax):
    drawn = lines(plots.profile(known_results(curvature=4.0, loss=7.0), ax))
    offset, loss = drawn["from slope and curvature"].get_data()
    np.testing.assert_allclose(loss, 7 + 2 * offset + 2 * offset**2)
    assert drawn["step"].get_xdata()[0] == pytest.approx(offset[loss.argmin()])


def test_each_seed_has_its_losses_and_a_ring_at_its_best_step(ax):
    results = with_steps(known_results({"seed": [3, 4]}), xr.DataArray([1, 2], dims="seed"))
    x, change = lines(plots.step(results, ax))["seed=4"].get_data()
    np.testing.assert_allclose([x[:3], change[:3]], [[0.2, 2, 6], [-1.14, -6, 18]])
    rings = [line.get_xydata().tolist() for line in ax.get_lines() if line.get_markersize() == 11]
    assert rings == [[[1, -3]], [[2, -6]]]
    low, high = ax.get_ylim()
    assert low < -6 < 0 < high < 6  # The rise of 18 does not flatten the fall.


def test_remedies_go_from_mild_to_strong_and_the_best_has_a_ring(ax):
    cosines = {"truncate(8)": 0.3, "decay(0.6)": 0.8, "truncate(16)": -0.2, "decay(0.9)": 0.5}
    plots.remedies(with_remedies(known_results(), cosines | {"gae(0.5)": np.nan}), ax)
    names = [text.get_text() for text in ax.get_yticklabels()]
    assert names[3:] == ["decay(0.9)", "decay(0.6)", "truncate(16)", "truncate(8)"]
    assert lines(ax)["best remedy"].get_xydata().tolist() == [[0.8, 4]]
    assert ax.get_xlim()[0] < -0.2


@pytest.mark.parametrize("name", ["gae(0.9)", "my_own"])
def test_the_map_has_a_colour_for_any_recommended_estimator(ax, name):
    results = with_remedies(known_results({"k": [1, 2]}), {name: 1.0})
    plots.best_estimator(results.assign(recommended=("k", [name, "score"])), ax)
    assert ax.images[0].get_array()[0, 0].min() < 0.9
    assert name in ax.get_legend_handles_labels()[1]


def test_an_unresolved_curvature_draws_no_parabola_and_no_ring(ax):
    plots.profile(known_results(curvature=np.nan), ax)
    assert "from slope and curvature" not in lines(ax)
    results = known_results({"k": [1, 2]}, curvature=3.0)
    results["curvature"][1] = np.nan
    drawn = lines(plots.curvature(results, Figure().subplots()))
    np.testing.assert_equal(drawn["trusted"].get_ydata(), [3, np.nan])
    np.testing.assert_equal(drawn["score"].get_ydata(), [4, 4])


def test_training_draws_a_line_for_each_way_of_training(ax):
    axes = {"train_estimator": ["score", "hybrid"], "seed": [0, 1, 2], "iteration": range(3)}
    rate = xr.DataArray([1, 2], dims="train_estimator")
    plots.training(known_results(axes, loss=lambda a: 9 - rate * a.iteration + a.seed), ax)
    hybrid = lines(ax)["train_estimator=hybrid"]
    assert (hybrid.get_ydata().tolist(), hybrid.get_color()) == ([10, 8, 6], plots.COLORS["hybrid"])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda r, ax: plots.error(r, ax, along="stiffness"), "did you mean 'env_stiffness'"),
        (lambda r, ax: plots.tail(r, ax, estimators=["scor"]), "did you mean 'score'"),
        (lambda r, ax: plots.profile(r.drop_vars("profile_loss"), ax), "'profile_loss'"),
        (lambda r, ax: plots.curve(r, ax, variable="status"), "one number per cell"),
        (lambda r, ax: plots.curve(r, ax, variable="gradient"), "one number per cell"),
        (lambda r, ax: plots.training(r, ax), "`iteration` dimension"),
        (lambda r, ax: plots.best_estimator(r, ax, x="horizon", y="horizon"), "different axes"),
    ],
)
def test_a_figure_that_cannot_be_drawn_says_why(ax, call, message):
    with pytest.raises(ValueError, match=message):
        call(stiffness_sweep(), ax)
