import numpy as np
import pytest
import xarray as xr
from known_results import known_results, stiffness_sweep

from gradsweep.pipeline.analysis.sentences import answers, progress

pytestmark = pytest.mark.filterwarnings("error")

WINS = "Where does pathwise win?"
BIAS = "Is pathwise biased?"
USE = "Which estimator should I use?"
BATCH = "How many trajectories do I need?"
STEP = "How far can I step?"
TRAINING = "How did training go?"
STIFFNESS = {"k": [10, 100, 1000, 10000], "seed": [0, 1, 2]}


def test_one_crossover_is_bracketed():
    said = answers(known_results(STIFFNESS, pathwise=lambda a: a.k / 2))
    assert said[WINS] == [
        "As k rises, pathwise stops beating score between 100 and 1000.",
        "Pathwise has the lower error in 2 of 4 settings (k=10 and 100), "
        "by a factor of about 2 to 20.",
        "Score has the lower error in 2 of 4 settings (k=1000 and 10000), "
        "by a factor of about 5 to 50.",
    ]


def test_each_recommendation_says_where_it_holds():
    assert answers(known_results(STIFFNESS, pathwise=lambda a: a.k / 20))[USE] == [
        "Use pathwise up to k=1000, and score at k=10000."
    ]


def test_each_value_of_another_axis_has_its_own_crossover():
    assert (
        "As env_stiffness rises, pathwise stops beating score between 100 and 1000 "
        "at horizon=8, and between 10 and 100 at horizon=32."
    ) in answers(stiffness_sweep())[WINS]


def test_many_crossovers_are_counted():
    axes = {"k": [1, 10, 100, 1000], "m": [2, 3, 4, 20, 30, 5000]}
    said = answers(known_results(axes, pathwise=lambda a: 100 * a.k / a.m))
    assert (
        "As k rises, pathwise stops beating score somewhere between 1 and 100, in 5 of 6 "
        "combinations of the other axes."
    ) in said[WINS]


def test_pathwise_can_start_winning_and_stop_again():
    variance = xr.DataArray([1e4, 1, 1, 1e4], dims="k")
    said = answers(known_results(STIFFNESS, pathwise=variance))[WINS]
    assert "As k rises, pathwise starts beating score between 10 and 100." in said
    assert "changes hands again" in said[1]


def test_no_crossover():
    assert answers(known_results(STIFFNESS, pathwise=10.0))[WINS] == [
        "Pathwise has the lower error in all 4 settings, by a factor of about 10.",
        "No clear crossover is seen along k in the range swept.",
    ]


def test_a_difference_within_the_standard_errors_is_inconclusive():
    said = answers(known_results(STIFFNESS, pathwise=lambda a: 90 + a.k / 500, relative_se=0.2))
    assert said[WINS] == [
        "The errors of pathwise and score are too uncertain to rank in all 4 settings."
    ]
    assert said[USE] == ["No estimator is clearly the best in all 4 settings."]


def test_seeds_that_disagree_are_inconclusive():
    said = answers(known_results({"seed": [0, 1]}, pathwise=lambda a: 1 + 1e4 * a.seed))
    assert said[WINS] == ["The errors of pathwise and score are too uncertain to rank."]
    assert said[USE] == ["No estimator is clearly the best."]


def test_one_wild_seed_decides_nothing():
    said = answers(known_results({"seed": [0, 1, 2]}, pathwise=lambda a: 1 + 1e12 * (a.seed == 1)))
    assert said[WINS] == ["Pathwise has the lower error, by a factor of about 100."]


def test_a_variance_carried_by_one_trajectory_still_loses():
    results = known_results(pathwise=1e9)
    results["mse_se"].loc["pathwise"] = results["mse"].loc["pathwise"]
    assert answers(results)[WINS] == ["Score has the lower error, by a factor of about 1e7."]


def test_zero_variance_is_not_zero_error():
    said = answers(known_results(pathwise=0.0, bias=4.0, pvalue=1e-9))
    assert said[WINS] == ["Score has the lower error, by a factor of about 4."]
    assert said[BIAS] == ["The test finds pathwise biased, by about 100% of the gradient's length."]


def test_a_lead_that_an_unseen_bias_could_undo_is_conditional():
    results = known_results(STIFFNESS, pathwise=lambda a: a.k / 2)
    results["mse_se"].loc[:100, :, "pathwise"] = 1.0
    results["recommended"].loc[:100] = "inconclusive"
    said = answers(results)
    assert said[WINS][1::2] == [
        "That holds if pathwise has no bias that the test missed.",
        "Pathwise has the lower variance in 2 of 4 settings (k=10 and 100), by a factor of about "
        "2 to 20, but wins there only if it is unbiased: the batch cannot rule out a bias large "
        "enough to make it lose.",
    ]
    assert said[BATCH][1].endswith(
        "unbiased estimator, the noise falls to the size of the gradient at 25 trajectories."
    )
    results["bias_pvalue"][:] = 0.01
    assert "too uncertain to rank in 2 of 4" in answers(results)[WINS][1]


def test_an_error_that_has_only_a_lower_bound_can_still_lose():
    results = known_results(pathwise=1e9)
    results["mse_low"] = results["mse"] / 10
    results["mse"].loc["pathwise"] = np.nan
    assert answers(results)[WINS] == ["Score has the lower error, by a factor of at least 1e6."]


def test_variance_alone_names_no_winner():
    said = answers(known_results().drop_vars(["mse", "mse_se"]))
    assert "variance alone cannot rank them" in said[WINS][0]


def test_a_win_on_fewer_trajectories_says_so():
    results = known_results()
    results["nonfinite"].loc["pathwise"] = 3
    assert "after dropping non-finite trajectories" in answers(results)[WINS][-1]


def test_text_axes_name_the_values_and_have_no_crossover():
    axes = {"env": ["soft", "stiff"], "seed": [0, 1]}
    said = answers(known_results(axes, pathwise=lambda a: xr.where(a.env == "soft", 10, 1000)))
    assert said[WINS] == [
        "Pathwise has the lower error in 1 of 2 settings (env=soft), by a factor of about 10.",
        "Score has the lower error in 1 of 2 settings (env=stiff), by a factor of about 10.",
    ]


def test_a_passed_bias_test_states_what_it_could_have_missed():
    assert answers(known_results(score=4.0))[BIAS] == [
        "Pathwise passes the bias test, which does not prove it unbiased.",
        "A bias below 10% of the gradient's length could have gone unseen.",
    ]
    assert "as large as the gradient" in answers(known_results(score=900.0))[BIAS][1]


def test_false_alarms_among_many_settings_are_not_reported_as_bias():
    uniform = xr.DataArray((np.arange(200) + 0.5) / 200, dims="k")
    said = answers(known_results({"k": range(200)}, pvalue=uniform))[BIAS]
    assert said[0].startswith("Pathwise passes the bias test in all 200 settings")
    assert said[1].endswith("10 of these would fail at the 5% level, as 1 in 20 does by chance.")


def test_weak_evidence_of_bias_adds_up_over_seeds():
    assert (
        "finds pathwise biased"
        in answers(known_results({"seed": range(8)}, pvalue=0.1, bias=1.0))[BIAS][0]
    )


def test_the_batch_is_that_of_the_recommended_estimator():
    # Pathwise has no noise at all here, but it is biased, so score is recommended.
    said = answers(known_results({"k": [1, 3]}, score=lambda a: 400 * a.k, pathwise=0.0, bias=99.0))
    assert said[BATCH] == [
        "With the recommended estimator, the noise falls to the size of the gradient at 100 to "
        "300 trajectories (the most at k=3).",
        "For noise of a tenth of the gradient, take up to 100 times as many.",
    ]


def test_an_unresolved_gradient_needs_more_than_any_batch():
    results = known_results({"seed": [0, 1, 2]})
    results["noise_scale"][:2] = np.nan
    (sentence,) = answers(results)[BATCH]
    assert sentence.startswith("The gradient cannot be told from zero")


def test_each_missing_step_has_its_reason():
    curvature = xr.DataArray([2, 4, -1, np.nan], dims="k")
    assert answers(known_results(STIFFNESS, curvature=curvature))[STEP] == [
        "The curvature and the noise allow a step of length 0.5 to 1 against the gradient in 2 "
        "of 4 settings (k=10 and 100), predicted to lower the loss by 0.5 to 1.",
        "The measured loss falls by 100% of that prediction.",
        "The curvature is not positive in 1 of 4 settings (k=1000), so it sets no step length.",
        "The curvature is unresolved in 1 of 4 settings (k=10000), so there is no step.",
        "The commonest reason: “the methods disagree”.",
    ]


def test_a_step_that_the_profile_contradicts_is_withdrawn():
    results = known_results({"k": [1, 2]}, curvature=lambda a: 4 * a.k**2)
    results["profile_loss"][0] += 9 * results["profile_offset"][0] ** 4
    assert answers(results)[STEP][1:] == [
        "The shortest is at k=2.",
        "Step less far in 1 of 2 settings (k=1): the measured loss falls by under half of that "
        "prediction, or rises.",
    ]
    assert "prediction is local" in answers(results.drop_dims("profile_point"))[STEP][-1]


def test_a_step_found_by_a_minority_of_seeds_is_not_given():
    results = known_results({"seed": [0, 1, 2]}, curvature=lambda a: (1 + a.seed).where(a.seed < 1))
    assert answers(results)[STEP][0].startswith("The curvature is unresolved")


def test_unfinished_cells_count_for_nothing():
    results = stiffness_sweep(
        failed=lambda a: a.env_stiffness == 1000, pending=lambda a: a.env_stiffness == 10000
    )
    assert progress(results) == "24 cells: 12 done, 6 failed, 6 pending."
    said = answers(results)[WINS]
    assert said[2].startswith("Pathwise has the lower error in 3 of 4 settings")
    assert "horizon=8" not in " ".join(said)
    assert answers(stiffness_sweep(pending=True)) == {}


def test_a_score_only_result_gives_the_reason():
    results = known_results(pathwise=np.nan, pvalue=np.nan)
    results["estimator_note"] = "estimator", ["", "the simulator is not differentiable", ""]
    said = answers(results)
    assert said[WINS] == [
        "There is no pathwise gradient to compare: the simulator is not differentiable."
    ]
    assert BIAS not in said


def training_sweep(spread):
    axes = {"train_estimator": ["score", "hybrid"], "seed": [0, 1, 2], "iteration": range(5)}

    def loss(a):
        return 10 - a.iteration * xr.where(a.train_estimator == "hybrid", 2, 1) + spread * a.seed

    return known_results(axes, loss=loss)


def test_a_diverged_run_ranks_last():
    results = training_sweep(0)
    results["loss"].loc["hybrid", 1:, 3:] = np.nan
    said = answers(results)[TRAINING]
    assert said[0].endswith("in 1 of 2 settings (train_estimator=score).")
    assert said[1] == "The loss ends non-finite in 2 of 6 runs."
    assert "then diverged with train_estimator=hybrid" in said[2]


def test_the_step_after_training_is_the_last_that_was_measured():
    results = known_results({"iteration": range(4)}, curvature=lambda a: 2.0 + a.iteration)
    for name, missing in [("step_size", np.nan), ("curvature", np.nan), ("curvature_method", "")]:
        results[name][3] = missing
    assert "a step of length 0.5 against" in answers(results)[STEP][0]


def test_each_run_ends_at_its_own_last_iteration():
    results = training_sweep(0)
    for name in ("loss", "trajectory_count"):
        results[name].loc["hybrid", :, 2:] = np.nan
    assert "is 6 with train_estimator=score; then 8" in answers(results)[TRAINING][1]
